# Masked-LM for BERT. Each epoch masks other tokens.
input:
  paths: configs/data/corpus.jsonl
tokenizer:
  name: google-bert/bert-base-uncased
fields:
  text: {objective: masked}
layout:
  length: 64
output:
  path: out/masked
