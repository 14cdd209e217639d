input: {paths: inputs/texts.jsonl}
tokenizer: {vocab: inputs/vocab.txt}
bucket: {max_tokens: 48}
layout: {mode: pad, length: 16}
transform: {dropout: 0.3, shift: true}
chunk_mb: 0.002
output: {path: buckets}
