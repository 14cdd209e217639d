input: {paths: /tmp/raypack-version-1/chats.jsonl}
tokenizer: {vocab: /tmp/raypack-version-1/vocab.txt, chat_template: /tmp/raypack-version-1/template.jinja}
fields:
  messages: {kind: chat}
  score: {kind: value}
layout: {length: 24}
chunk_mb: 0.001
output: {path: /tmp/raypack-version-1/chats}
