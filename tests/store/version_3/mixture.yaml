sources: {split: split, fanned: fanned}
weights: {split: 1, fanned: 3}
tokens: 500
