"""This package runs the CUDA path without a GPU, on a stand-in for NVIDIA's libraries.

driver/ is the stand-in itself, and environment.py builds it and starts Python on it. The other
modules are for the process that runs on it. docs/performance.md says what it can and cannot show.
"""
