"""Reads a multiple-choice task from a JSONL file of `context`, `choices` and `answer`.

Its two metrics are those of lm-evaluation-harness, which it does not need.
"""

import json
import os
from typing import Any, NamedTuple

import numpy as np

from titanlite.data import Tokenizer, formats
from titanlite.data.files import local_file
from titanlite.data.records import json_records, spellings
from titanlite.errors import ConfigError
from titanlite.evaluation.queries import Task, encode_pairs

_EXAMPLE = '{"context": "Snow is", "choices": ["cold", "hot"], "answer": 0}'


class Item(NamedTuple):
    context: str
    choices: list[str]
    answer: int


def is_task_file(entry: str) -> bool:
    return formats.kind_of(entry) in (".jsonl", ".json")


def is_yaml_file(entry: str) -> bool:
    return entry.lower().endswith((".yaml", ".yml"))


def read_task_file(path: str, tokenizer: Tokenizer, limit: int | None) -> Task:
    """Check the whole file, and return the task of its first `limit` items."""
    name = os.path.basename(path)
    for _ in range(2 if name.lower().endswith(tuple(formats.DECOMPRESSORS)) else 1):
        name = os.path.splitext(name)[0]
    items = list(_read(path).items())[:limit]
    pairs = [(item.context, f" {choice}") for _, item in items for choice in item.choices]
    origins = [f"{path}, {place}" for place, item in items for _ in item.choices]

    def metrics(log_probabilities: np.ndarray, greedy: np.ndarray) -> dict[str, float]:
        right, start = [], 0
        for _, (_, choices, answer) in items:
            scores = log_probabilities[start : (start := start + len(choices))]
            by_character = scores / [len(choice) for choice in choices]
            right.append([scores.argmax() == answer, by_character.argmax() == answer])
        acc, acc_norm = np.mean(right, axis=0).tolist()
        return {f"task/{name}/acc": acc, f"task/{name}/acc_norm": acc_norm}

    queries = encode_pairs(tokenizer, pairs)
    return Task(name, f"{len(items):,} items", [name], queries, origins, metrics)


def _read(path: str) -> dict[str, Item]:
    """Return the items by their places in the file."""
    unit, items = "line" if formats.kind_of(path) == ".jsonl" else "record", {}
    with formats.opened(local_file(path)) as stream:
        for number, (_, record) in enumerate(json_records(stream), 1):
            try:
                if record is not None:
                    items[f"{unit} {number}"] = _item(record)
            except ValueError as fault:
                raise ConfigError(
                    f"{unit} {number} {fault}. A row looks like {_EXAMPLE}."
                ) from None
    if not items:
        raise ConfigError(f"{path} has no rows. A row looks like {_EXAMPLE}.")
    return items


def _item(record: Any) -> Item:
    """Return a row's item, or raise a ValueError that says what is wrong with it."""
    if not isinstance(record, dict):
        raise ValueError("is not an object")
    values = []
    for key in Item._fields:
        if len(found := spellings(key, record)) != 1:
            raise ValueError(f'has {"more than one" if found else "no"} "{key}"')
        values.append(record[found[0]])
    context, choices, answer = values
    if not isinstance(context, str):
        raise ValueError(f"has the context {_shown(context)}, which is not text")
    if not isinstance(choices, list) or len(choices) < 2:
        raise ValueError(f"has the choices {_shown(choices)}, and needs a list of two or more")
    for choice in choices:
        if not isinstance(choice, str) or not choice:
            raise ValueError(f"has the choice {_shown(choice)}, and needs some text in quotes")
    # pandas writes 1.0 for 1. A string such as "1" could as well be one of the choices.
    if isinstance(answer, bool) or answer not in range(len(choices)):
        raise ValueError(
            f"has the answer {_shown(answer)}, and needs the index of a choice: a number from 0 "
            f"to {len(choices) - 1}"
        )
    if any(text.encode(errors="replace").decode() != text for text in (context, *choices)):
        raise ValueError("has half of a \\u surrogate pair")
    return Item(context, choices, int(answer))


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:60]}..."
