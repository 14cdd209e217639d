# Sentence pairs packed side by side, for a model that masks attention by segment ids.
input:
  aligned: {en: configs/data/sentences.en, de: configs/data/sentences.de}
tokenizer:
  name: google-t5/t5-small
fields:
  source: {role: encoder, column: en}
  target: {role: decoder, column: de}
layout:
  length: 128
output:
  path: out/translation_packed
  form: tensors
