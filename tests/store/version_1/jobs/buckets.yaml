input: {paths: /tmp/raypack-version-1/texts.jsonl}
tokenizer: {vocab: /tmp/raypack-version-1/vocab.txt}
bucket: {max_tokens: 48}
layout: {mode: pad, length: 16}
transform: {dropout: 0.3, shift: true}
chunk_mb: 0.001
output: {path: /tmp/raypack-version-1/buckets}
