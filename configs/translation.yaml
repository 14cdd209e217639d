# Sentence pairs in batches of similar length, for T5 and other encoder-decoder models.
input:
  aligned: {en: configs/data/sentences.en, de: configs/data/sentences.de}
tokenizer:
  name: google-t5/t5-small
fields:
  source: {role: encoder, template: "translate English to German: {en}"}
  target: {role: decoder, column: de}
bucket:
  max_tokens: 256
layout:
  mode: pad
  length: 128
output:
  path: out/translation
