"""This package holds every use of a private torch or torchao API, and every workaround.

Each gives its reason. An attribute is replaced only through patching.py, and tests/shims/ has tests
that fail when a workaround is no longer needed.
"""
