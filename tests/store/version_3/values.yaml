input: {paths: values.jsonl}
tokenizer: {vocab: inputs/vocab.txt}
fields:
  text: {kind: text}
  score: {kind: value}
  topic: {kind: value, classes: auto}
  url: {kind: value}
  point: {kind: value}
layout: {mode: pad, length: 32}
output: {path: values}
