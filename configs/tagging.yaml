# Words and their tags, for a token classifier.
input:
  paths: configs/data/places.jsonl
tokenizer:
  name: google-bert/bert-base-uncased
fields:
  words: {kind: words}
  tags: {kind: words, role: tags, classes: [O, B-PLACE, I-PLACE, B-DATE, I-DATE]}
layout:
  mode: pad
  length: 32
output:
  path: out/tagging
