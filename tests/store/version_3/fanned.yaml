input: {paths: inputs/texts.jsonl, map: "fanning:double_some"}
tokenizer: {vocab: inputs/vocab.txt}
layout: {length: 16}
chunk_mb: 0.0006
output: {path: fanned}
