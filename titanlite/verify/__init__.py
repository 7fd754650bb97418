"""Checks that a layout trains the same model as one process. Users and the tests both run it."""
