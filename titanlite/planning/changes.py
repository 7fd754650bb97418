"""Tries other settings on a config, and gives the flags that would make them."""

from collections import defaultdict
from operator import attrgetter

from titanlite.config import Config

Changes = dict[str, object]  # new values, by section.key


def vary(config: Config, changes: Changes) -> Config:
    """Do as Config.replace does, without the checks that a search has no time for."""
    sections: dict[str, Changes] = defaultdict(dict)
    for dotted, value in changes.items():
        section, key = dotted.split(".")
        sections[section][key] = value
    varied = {name: getattr(config, name).model_copy(update=new) for name, new in sections.items()}
    return config.model_copy(update=varied)


def as_flags(config: Config, changes: Changes) -> list[str]:
    """Return the flags that make these changes to this config."""

    def word(value: object) -> str:
        text = ",".join(value) if isinstance(value, list) else str(value)
        return text.lower() if isinstance(value, bool) else text

    news = {key: value for key, value in changes.items() if value != attrgetter(key)(config)}
    return [each for key, value in news.items() for each in (f"--{key}", word(value))]
