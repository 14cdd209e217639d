# T5's span corruption. `length` bounds the corrupted input, so a row holds a little more text than that.
input:
  paths: configs/data/corpus.jsonl
tokenizer:
  name: google-t5/t5-small
fields:
  text:
    objective: {name: spans, anywhere: true}   # by T5's own rule, a short text's one span is always its end
layout:
  mode: pad
  length: 64
output:
  path: out/spans
