"""Holds what surrounds the training loop: set-up, callbacks, outputs, and the ways a run ends."""
