input: {paths: /tmp/raypack-version-1/texts.jsonl}
tokenizer: {vocab: /tmp/raypack-version-1/vocab.txt}
layout: {length: 16}
output: {validation: 0.2, path: /tmp/raypack-version-1/split}
chunk_mb: 0.001
