"""Reads and writes models in the format of Hugging Face transformers."""
