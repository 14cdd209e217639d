input:
- {paths: inputs/texts.jsonl, name: plain}
- {name: packed, paths: inputs/more.jsonl.gz}
tokenizer: {vocab: inputs/vocab.txt}
layout: {length: 16}
transform: {dropout: 0.3}
chunk_mb: 0.0005
seed: 3
output: {path: raw}
