import shutil

import pytest
from runs import losses, run


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """An unbroken run, with checkpoints of steps 2, 4 and 6."""
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    run(folder)
    return folder


@pytest.fixture(scope="session")
def unbroken(finished):
    return losses(finished)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def copy(finished, tmp_path):
    """That run, to resume or to damage. Its data has moved, which is no change of course but is logged as one."""
    return shutil.copytree(finished, tmp_path / "copy")
