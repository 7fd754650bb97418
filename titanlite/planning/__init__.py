"""Estimates of memory and speed, and the search for a layout. Only dry_run.py imports torch."""
