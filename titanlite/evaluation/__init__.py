"""Uses a model without training it: to sample text, and to score held-out data."""
