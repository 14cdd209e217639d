input: {paths: inputs/texts.jsonl}
tokenizer: {vocab: inputs/vocab.txt}
layout: {length: 16}
transform: {dropout: 0.3}
output: {path: tensors, form: tensors}
