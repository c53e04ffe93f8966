"""Convolution with one bit for each weight: `reference` is the definition, and `cpu` is fast."""
