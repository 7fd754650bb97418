"""Turns a task's texts into queries of token ids, by the conventions of lm-evaluation-harness.

Scores are comparable with published ones only if the text is cut into tokens in the same way.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from titanlite.data import Tokenizer
from titanlite.evaluation.packing import Query


@dataclass
class Task:
    """One entry of validation.tasks, ready to be scored."""

    name: str
    summary: str  # for the start-up log
    names: list[str]  # that its metrics are logged under; a group has several
    queries: list[Query]
    origins: list[str]  # where each query comes from, for messages
    metrics: Callable[[np.ndarray, np.ndarray], dict[str, float]]
    """Takes each query's log-probability, and whether greedy decoding gives its tokens."""


def opening_id(tokenizer: Tokenizer) -> int:
    """Return the id that a text follows if it has no context."""
    return tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id


def encode_texts(tokenizer: Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    """Encode each text as the start of a document."""
    distinct, start = list(dict.fromkeys(texts)), tokenizer.start_ids
    ids = {}
    for text, encoded in zip(distinct, tokenizer.encode_batch(distinct), strict=True):
        own = np.asarray(encoded).tolist()
        ids[text] = own if own[: len(start)] == start else start + own
    return [ids[text] for text in texts]


def encode_pairs(tokenizer: Tokenizer, pairs: Sequence[tuple[str, str]]) -> list[Query]:
    """Return the query for each context and its continuation.

    The two are encoded together, and cut after as many tokens as the context has alone. Space at
    the end of a context belongs to the next word, and so to the continuation.
    """
    queries = []
    for first in range(0, len(pairs), 4096):  # few-shot prompts would take much memory at once
        some = pairs[first : first + 4096]
        contexts = encode_texts(tokenizer, [context.rstrip() for context, _ in some])
        wholes = encode_texts(tokenizer, [context + rest for context, rest in some])
        for context, whole in zip(contexts, wholes, strict=True):
            if not context:  # the continuation may bring the opening id itself
                context = [opening_id(tokenizer)]
                whole = whole if whole[:1] == context else context + whole
            scored = whole[len(context) :]
            queries.append(Query(np.array(context + scored, np.int32), len(scored)))
    return queries
