"""The proof that a layout trains the same model as one process: for users' configs, and for the tests."""
