"""This package is the process that runs one trainer, with a gauge around each of its steps."""
