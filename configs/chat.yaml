# Chats in the tokenizer's template. The loss falls on the assistant's turns.
input:
  paths: configs/data/chats.jsonl
tokenizer:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
fields:
  messages: {kind: chat}
layout:
  length: 256
output:
  path: out/chat
