"""Loading a config from text, as a user's file."""

import pytest
from harness import words

from titanlite.config import load_config
from titanlite.errors import ConfigError


def load(folder, text="", flags=""):
    path = folder / "job.toml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(words("--job.config_file", path, flags))


def refusal(folder, text="", flags=""):
    with pytest.raises(ConfigError) as caught:
        load(folder, text, flags)
    return str(caught.value)


def value(config, key):
    section, name = key.split(".")
    return getattr(getattr(config, section), name)
