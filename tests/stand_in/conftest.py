"""These tests run only on the stand-in CUDA driver: ./scripts/test_stand_in.sh starts them there."""

import os

from benchmarks.stand_in.counters import is_loaded

if not is_loaded():
    collect_ignore_glob = ["test_*.py"]


def pytest_runtest_setup():
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"  # tests/conftest.py hides it from the other tests
