"""Writes out one sequence of a batch for a person to check.

Boundaries, padding and the trained tokens are all read from the batch's positions and labels, so
what is shown is what the model gets.
"""

import itertools
import re
from collections.abc import Iterator

import numpy as np

from titanlite.config.shapes import IGNORE
from titanlite.data.batch import Batch
from titanlite.data.tokenizer import Tokenizer

OPEN, CLOSE = "⟦", "⟧"
# A terminal would act on control characters, and the marks must not come from the data.
_ESCAPED = re.compile(rf"[\x00-\x08\x0b-\x1f\x7f-\x9f{OPEN}{CLOSE}]")
_CONTEXT = 8  # tokens


class View:
    """Shows the first row of a batch. Without a tokenizer, the ids stand for the text."""

    def __init__(self, batch: Batch, tokenizer: Tokenizer | None, *, packed: bool) -> None:
        self._ids, self._labels, self._positions = (field[0] for field in batch)
        self._tokenizer, self._packed = tokenizer, packed
        # A conversation has at least two tokens, and each token of padding has position 0.
        self._length = int(np.flatnonzero(self._positions)[-1]) + 1 if packed else len(self._ids)

    def text(self, colour: bool) -> Iterator[str]:
        """Yield each piece's heading and its text, in which trained tokens stand between marks."""
        yield f"The model is trained to predict the tokens between {OPEN} and {CLOSE}."
        for heading, span in self._pieces():
            yield heading
            if span.start < self._length:
                yield "".join(self._runs(span, colour))

    def table(self) -> Iterator[str]:
        """Yield each piece's heading, and a line for each of its tokens."""
        yield "A token's label is the id that it is trained to predict, or - if it has no loss."
        yield f"{'index':>7} {'position':>8} {'id':>7} {'label':>7}  text"
        for heading, span in self._pieces():
            yield heading
            for at in range(span.start, min(span.stop, self._length)):
                label = "-" if self._labels[at] == IGNORE else self._labels[at]
                ids = self._ids[max(span.start, at - _CONTEXT) : at + 1].tolist()
                text = self._decode(ids, len(ids) - 1)
                yield f"{at:>7} {self._positions[at]:>8} {self._ids[at]:>7} {label:>7}  {text!r}"

    def _pieces(self) -> Iterator[tuple[str, slice]]:
        """Yield the spans that attention stays within, and then the padding, each with a title."""
        starts = np.flatnonzero(self._positions[: self._length] == 0).tolist()
        kind = "conversation" if self._packed else "document" if starts[1:] else "text"
        for number, (start, stop) in enumerate(itertools.pairwise([*starts, self._length]), 1):
            trained = np.count_nonzero(self._labels[start:stop] != IGNORE)
            title = kind if kind == "text" else f"{kind} {number}"
            yield (
                f"── {title}: tokens {start} to {stop - 1}, {trained} trained ──",
                slice(start, stop),
            )
        if (end := len(self._ids)) > self._length:
            yield f"── padding: tokens {self._length} to {end - 1} ──", slice(self._length, end)

    def _runs(self, span: slice, colour: bool) -> Iterator[str]:
        ids, labels = self._ids[span].tolist(), self._labels[span].tolist()
        if labels[-1] != IGNORE:  # the last label of text is a token that is no input
            ids.append(labels[-1])
        trained, at = [False, *(label != IGNORE for label in labels)][: len(ids)], 0
        for is_trained, run in itertools.groupby(trained):
            start, at = at, at + len(list(run))
            text = self._decode(ids[:at], start)
            text = _ESCAPED.sub(lambda found: ascii(found[0])[1:-1], text)
            marked = f"\033[32m{OPEN}{text}{CLOSE}\033[0m" if colour else f"{OPEN}{text}{CLOSE}"
            yield marked if is_trained else text

    def _decode(self, ids: list[int], start: int) -> str:
        """Return the text of the ids from `start` on."""
        if self._tokenizer is None:
            return "".join(f" {each}" for each in ids[start:])
        tokenizer, texts = self._tokenizer, []
        for is_end, run in itertools.groupby(ids[start:], lambda each: each == tokenizer.eos_id):
            own = list(run)
            # A tokenizer may drop the space that a text begins with, so some context goes first.
            context = ids[max(0, start - _CONTEXT) : start]
            before, both = tokenizer.decode(context), tokenizer.decode(context + own)
            text = both[len(before) :] if both.startswith(before) else tokenizer.decode(own)
            texts.append(text or "".join("<eos>" if is_end else f"<{each}>" for each in own))
            start += len(own)
        return "".join(texts)
