import gc

import pytest


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture(autouse=True)
def quick_collections():
    """Each launch collects garbage once, which with torch loaded would be most of a small run."""
    gc.freeze()
    yield
    gc.unfreeze()
