"""The noise that a model is trained under."""
