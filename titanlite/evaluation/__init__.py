"""Using a model without training it: sampling text, and scoring held-out data."""
