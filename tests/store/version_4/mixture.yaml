sources: {split: split, grown: grown}
weights: {split: 1, grown: 3}
tokens: 500
