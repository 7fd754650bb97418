"""Estimates of memory and speed, and the search for a layout. Only startup.py imports torch."""
