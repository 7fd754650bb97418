"""This package estimates a run's memory and speed, and searches for the best layout.

Only dry_run.py imports torch, so that a plan is printed at once.
"""
