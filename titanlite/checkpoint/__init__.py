"""Checkpoints: the stored format, saving, resuming, and Hugging Face models."""
