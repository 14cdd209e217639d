# Prompts with their answers, in the same rows as pretrain.yaml's. The loss falls on the answers.
input:
  aligned: {en: configs/data/sentences.en, de: configs/data/sentences.de}
tokenizer:
  name: openai-community/gpt2
fields:
  answer: {template: " {de}", prompt: {template: "English: {en}\nGerman:"}}
layout:
  length: 128
output:
  path: out/instructions
