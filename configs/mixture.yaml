# Two written datasets, weighted by tokens. Write them first:
#   raypack run configs/pretrain.yaml
#   raypack run configs/instructions.yaml
sources: {prose: out/pretrain, instructions: out/instructions}
weights: {prose: 4, instructions: 1}
tokens: 10_000
max_passes: 4
stages:
  - {from_tokens: 8_000, weights: {prose: 1, instructions: 1}}

# For jobs/train.py.
train:
  workers: 2
  global_batch_size: {0: 2, 10: 4}
  storage_path: out/mixture-runs
  model: {hidden_size: 32, intermediate_size: 64, num_hidden_layers: 2, num_attention_heads: 2}
