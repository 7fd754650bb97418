"""Measures a run, and keeps its records: the console, metrics.jsonl, dashboards and profiles."""
