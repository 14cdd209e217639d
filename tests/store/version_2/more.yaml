input: {paths: inputs/more.jsonl.gz}
tokenizer: {vocab: inputs/vocab.txt}
layout: {length: 16}
transform: {dropout: 0.3}
chunk_mb: 0.002
output: {path: more}
