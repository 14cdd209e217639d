input: {paths: /tmp/raypack-version-1/texts.jsonl}
tokenizer: {vocab: /tmp/raypack-version-1/vocab.txt}
layout: {length: 16}
chunk_mb: 0.0005
output: {path: /tmp/raypack-version-1/unfinished}
