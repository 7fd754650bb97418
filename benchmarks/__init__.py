"""These are the project's benchmarks and experiments. They are not part of the wheel.

Each has a command in scripts/, and docs/performance.md describes the main ones.
"""
