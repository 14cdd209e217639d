input: {paths: inputs/texts.jsonl}
tokenizer: tokenizer.json
fields:
  text: {objective: infill}
layout: {length: 24}
output: {path: infill}
