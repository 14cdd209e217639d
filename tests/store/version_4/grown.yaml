input: {paths: days}
tokenizer: {vocab: inputs/vocab.txt}
layout: {length: 16}
dedup: true
output: {path: grown}
