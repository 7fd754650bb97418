"""What surrounds the training loop: set-up, what it reports, and the ways in which a run ends."""
