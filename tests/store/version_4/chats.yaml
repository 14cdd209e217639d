input: {paths: inputs/chats.jsonl}
tokenizer: {vocab: inputs/vocab.txt, chat_template: inputs/template.jinja}
fields:
  messages: {kind: chat}
  score: {kind: value}
layout: {length: 24}
chunk_mb: 0.002
output: {path: chats}
