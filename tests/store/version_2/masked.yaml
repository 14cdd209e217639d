input: {paths: inputs/texts.jsonl}
tokenizer: tokenizer.json
fields:
  text: {objective: masked}
layout: {length: 24}
output: {path: masked, form: tensors}
