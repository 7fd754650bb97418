"""Sharding, checkpointing and compiling a model from outside, one file for each technique."""
