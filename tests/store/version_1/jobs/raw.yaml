input:
- {paths: /tmp/raypack-version-1/texts.jsonl, name: plain}
- {name: packed, paths: /tmp/raypack-version-1/more.jsonl.gz}
tokenizer: {vocab: /tmp/raypack-version-1/vocab.txt}
layout: {length: 16}
transform: {dropout: 0.3}
chunk_mb: 0.0005
seed: 3
output: {path: /tmp/raypack-version-1/raw}
