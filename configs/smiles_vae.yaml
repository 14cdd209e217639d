# Molecules for a sequence VAE. The encoder reads input_ids; the decoder reads noised_input_ids and predicts
# shift_labels. Build the vocabulary first: raypack vocab configs/smiles_vae.yaml
input:
  paths: configs/data/molecules.csv
tokenizer:
  vocab: out/smiles_vocab.txt
  split: smiles
fields:
  smiles: {}
bucket:
  batch_size: 8
  longest_first: true
layout:
  mode: pad
  length: 128
transform:
  shift: true
  dropout: 0.25
output:
  path: out/smiles_vae

# For jobs/train_vae.py.
train:
  workers: 2
  epochs: 10
