# Fill-in-the-middle on some of raypack's own source. A code model's tokenizer has the three markers already.
input:
  paths: raypack/core/*.py
  format: documents
tokenizer:
  name: openai-community/gpt2
  add_special_tokens: [<fim_prefix>, <fim_suffix>, <fim_middle>]
fields:
  text: {objective: infill}
layout:
  length: 256
output:
  path: out/infill
