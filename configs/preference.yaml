# Preference pairs for DPO. Both answers of a pair share a row and a segment number.
input:
  paths: configs/data/preferences.jsonl
tokenizer:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
fields:
  chosen: {kind: chat, prompt: prompt}
  rejected: {kind: chat, prompt: prompt}
layout:
  length: 256
output:
  path: out/preference
