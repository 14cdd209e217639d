input: {paths: inputs/texts.jsonl}
tokenizer: {vocab: inputs/vocab.txt}
layout: {length: 16}
chunk_mb: 0.001
output: {path: split, validation: 0.2}
