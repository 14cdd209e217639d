# Documents packed into full rows for a causal language model.
input:
  paths: configs/data/corpus.jsonl
tokenizer:
  name: openai-community/gpt2
# GPT-2 adds <|endoftext|> only at a document's end, so nothing is trained to follow it. To sample from it, add:
# fields: {text: {bos: true}}
layout:
  length: 128
output:
  path: out/pretrain

# For jobs/train.py.
train:
  workers: 2
  global_batch_size: 4
  epochs: 2
  learning_rate: 3e-3
  checkpoint_every: 10
  model: {hidden_size: 32, intermediate_size: 64, num_hidden_layers: 2, num_attention_heads: 2}
