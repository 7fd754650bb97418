"""The benchmark's work, and one timed run of it in each trainer."""
