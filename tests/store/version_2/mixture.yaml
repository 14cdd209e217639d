sources: {texts: texts, more: more}
weights: {texts: 3, more: 1}
tokens: 900
stages:
  - {from_tokens: 500, weights: {texts: 1, more: 1}}
