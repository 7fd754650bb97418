import logging
import os

import pytest

from titanlite.log import logger
from titanlite.shims.noise import silence_libraries

silence_libraries()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the slow suite too")
    parser.addoption("--gpu", action="store_true", help="run the tests marked gpu, and only those")


def pytest_configure(config):
    if config.getoption("--gpu"):
        config.option.markexpr = "gpu"
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the other tests are written for the CPU


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))
        if item.get_closest_marker("gpu") and not config.getoption("--gpu"):
            item.add_marker(pytest.mark.skip(reason="needs --gpu"))


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Token caches go to a temporary folder. Hub downloads stay where they were."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("HF_HOME", os.path.join(home, "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def log(caplog):
    """What titanlite logs in this process, as `log.text`."""
    logger.handlers, logger.propagate = [], True
    caplog.set_level(logging.INFO, logger.name)
    return caplog
