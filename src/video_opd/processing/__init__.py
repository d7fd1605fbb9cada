"""This package turns frames and queries into a model's inputs, and its logits into tokens."""
