"""Yields the training batches of one rank.

Row `r` of step `n` is the same on any number of ranks, and a rank reads only its own rows. Which
tokens a row holds is worked out by the pure functions of order.py, so the reads of the coming steps
are known in advance, and slow ones run in threads.
"""

import collections
import copy
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np

from titanlite.config import Config
from titanlite.data.batch import Batch, make_batch
from titanlite.data.conversations import Packed
from titanlite.data.opening import OpenedSource
from titanlite.data.order import Mixture, mix, visit
from titanlite.data.prefetch import THREADS, Prefetcher, in_threads
from titanlite.data.state import FORMAT, State, resume
from titanlite.data.stream import Lane, Place, Stream
from titanlite.data.tokens import Tokens
from titanlite.errors import ConfigError

Places = list[dict[str, Place]]  # of each source's lanes
Step = tuple[Batch, Places]
# Rows of text, their documents' ends, the rows that hold conversations instead, and places.
Unshifted = tuple[np.ndarray, np.ndarray | None, dict[int, Batch], Places]


class Loader:
    """Yields batches without end. Its position can be saved, and loaded before the first batch."""

    def __init__(
        self,
        parts: Sequence[OpenedSource],
        config: Config,
        global_batch_size: int,
        dp_rank: int,
        dp_size: int,
    ):
        if global_batch_size % dp_size:
            raise ConfigError(
                f"training.global_batch_size = {global_batch_size} is not a multiple of the "
                f"{dp_size} data-parallel ranks. Make it one."
            )
        self.global_batch, self._parts, self._settings = global_batch_size, parts, config.data
        self._masking = config.model.document_masking
        self._packed = [part.packed(config) for part in parts]
        self._mixture = Mixture([part.weight for part in parts])
        local_batch = global_batch_size // dp_size
        self._rows = range(dp_rank * local_batch, (dp_rank + 1) * local_batch)
        self._steps: Generator[Step, None, None] | Prefetcher[Step] | None = None
        self._state: State = {
            "format": FORMAT,
            "samples": 0,
            "training.seq_len": config.training.seq_len,
            "debug.seed": config.debug.seed,
            "data.shuffle": config.data.shuffle,
            "tokenizer": next((part.tokenizer for part in parts if part.tokenizer), None),
            "sources": [
                _first_position(part, config.data.lanes, global_batch_size) for part in parts
            ],
        }

    def __iter__(self) -> "Loader":
        return self

    def __next__(self) -> Batch:
        if self._steps is None:
            steps, depth = self._read_steps(self.state_dict()), self._settings.prefetch
            self._steps = Prefetcher(steps, depth) if depth else steps
        batch, places = next(self._steps)  # type: ignore[arg-type]
        self._state["samples"] += self.global_batch
        for source, lanes in zip(self._state["sources"], places, strict=True):
            source["places"] = {lane: list(place) for lane, place in lanes.items()}
        return batch

    def state_dict(self) -> State:
        """Return the position after the last batch returned, whatever has been prefetched."""
        return copy.deepcopy(self._state)

    def load_state_dict(self, state: State) -> None:
        if self._steps is not None:
            raise RuntimeError("A position must be loaded before the first batch.")
        self._state = resume(state, self._state, self.global_batch, self._settings.allow_changes)

    def samples_after(self, steps: int) -> list[int]:
        """Return how many samples each source will have given in all, after so many more steps."""
        counts = self._mixture.counts(self._state["samples"] + steps * self.global_batch)
        return [each["start"] + n for each, n in zip(self._state["sources"], counts, strict=True)]

    def skip(self, steps: int) -> None:
        """Pass over some batches. A stream has to be read for that, and files need not be."""
        if self._steps is None and not any(each["lanes"] for each in self._state["sources"]):
            self._state["samples"] += steps * self.global_batch
        else:
            collections.deque(itertools.islice(self, steps), maxlen=0)

    def source_of(self, row: int) -> OpenedSource:
        """Return the source that fills a row of the next global batch."""
        first = self._state["samples"]
        number = first + (row + self._turn(first)) % self.global_batch
        return self._parts[self._mixture.locate(number)[0]]

    def close(self) -> None:
        if self._steps is not None:
            self._steps.close()
        self._steps = (step for step in list[Step]())

    def _read_steps(self, state: State) -> Generator[Step, None, None]:
        contents = [part.content for part in self._parts]
        slow = any(not isinstance(each, Stream) and each.is_slow for each in contents)
        for done in in_threads(self._tasks(state), THREADS if slow else 0):
            if done is not None:
                rows, ends, conversations, places = done
                batch = make_batch(rows, ends=ends)
                for at, sequence in conversations.items():
                    for field, values in zip(batch, sequence, strict=True):
                        field[at] = values[0]
                yield batch, places

    def _tasks(self, state: State) -> Iterator[Callable[[], Unshifted | None]]:
        """Yield a task for each row of each step, and after them one that returns the step."""
        size, seq_len, sources = self.global_batch, state["training.seq_len"], state["sources"]
        # A source's order follows its content, so it survives a change to its path or to the rest.
        keys = [
            mix(mix(0, state["debug.seed"]), int(each["order"], 16))
            if state["data.shuffle"]
            else None
            for each in sources
        ]
        lanes, visited_rows = self._open_lanes(sources, keys)
        other_row = np.empty(seq_len + 1, np.int64)
        for first in itertools.count(state["samples"], size):
            rows = np.empty((len(self._rows), seq_len + 1), np.int64)
            ends = np.zeros(rows.shape, bool) if self._masking else None
            conversations: dict[int, Batch] = {}
            turn = self._turn(first)
            for row in visited_rows:
                index, number = self._mixture.locate(first + (row + turn) % size)
                part, source = self._parts[index], sources[index]
                at, is_own, start = row - self._rows.start, row in self._rows, 0
                if packed := self._packed[index]:
                    if is_own:
                        chosen = visit(source["start"] + number, len(packed), keys[index])
                        yield functools.partial(_read_packed, packed, chosen, conversations, at)
                    continue
                if isinstance(part.content, Tokens):
                    windows = (len(part.content) - 1) // seq_len
                    start = visit(source["start"] + number, windows, keys[index]) * seq_len
                elif lane := lanes[index].get(row * source["lanes"] // size):
                    lane.read(rows[at] if is_own else other_row)
                if is_own:
                    own_ends = None if ends is None else ends[at]
                    yield functools.partial(part.fill, start, rows[at], own_ends)
            places = [{str(number): lane.place for number, lane in own.items()} for own in lanes]
            yield functools.partial(tuple, (rows, ends, conversations, places))  # type: ignore[misc]

    def _turn(self, first: int) -> int:
        """Return how far the rows are rotated in the step that begins with this sample.

        A mixture repeats with a short period. If every step began at the same point of it, a
        stream could get the same rows each time, and some of its lanes none.
        """
        return mix(0, first) if any(isinstance(x.content, Stream) for x in self._parts) else 0

    def _open_lanes(
        self, sources: list[State], keys: list[int | None]
    ) -> tuple[list[dict[int, Lane]], range]:
        """Return the lanes of each source that fill this rank's rows, and all of those lanes' rows.

        A lane that spans several ranks is read in full by each of them.
        """
        lanes: list[dict[int, Lane]] = [{} for _ in sources]
        low, high = self._rows.start, self._rows.stop
        for part, source, key, own in zip(self._parts, sources, keys, lanes, strict=True):
            if isinstance(part.content, Stream):
                width = self.global_batch // source["lanes"]
                for lane in range(self._rows.start // width, -(-self._rows.stop // width)):
                    place = source["places"][str(lane)]
                    own[lane] = Lane(part.content, lane, source["lanes"], key, place)
                    low, high = min(low, lane * width), max(high, (lane + 1) * width)
        return lanes, range(low, high)


def _read_packed(packed: Packed, number: int, rows: dict[int, Batch], at: int) -> None:
    rows[at] = packed.sequence(number)


def _first_position(part: OpenedSource, most_lanes: int, global_batch_size: int) -> State:
    content, lanes = part.content, 0
    if isinstance(content, Stream):
        # More lanes than documents would fill a batch with copies. Lanes with unequal numbers of
        # rows would not end an epoch together.
        documents = itertools.islice(content.documents(), min(most_lanes, global_batch_size))
        most_lanes = sum(1 for _ in documents)
        lanes = max(n for n in range(1, most_lanes + 1) if global_batch_size % n == 0)
    return {
        "name": part.name,
        "fingerprint": content.fingerprint,
        "storage": content.storage if isinstance(content, Tokens) else None,
        "ids": part.ids_digest,
        "order": part.ids_digest,
        "weight": part.weight,
        "start": 0,
        "lanes": lanes,
        "places": {str(lane): [0, 0, 0] for lane in range(lanes)},
    }
