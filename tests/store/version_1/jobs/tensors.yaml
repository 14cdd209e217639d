input: {paths: /tmp/raypack-version-1/texts.jsonl}
tokenizer: {vocab: /tmp/raypack-version-1/vocab.txt}
layout: {length: 12, algorithm: concat, too_long: truncate}
transform: {dropout: 0.3}
output: {form: tensors, path: /tmp/raypack-version-1/tensors}
chunk_mb: 0.001
