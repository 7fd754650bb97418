"""The training batches. Row `r` of step `n` is the same on any number of ranks, and a rank reads only its own rows."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from titanlite.config import Config
from titanlite.data.batch import Batch, make_batch
from titanlite.data.cache import Counts
from titanlite.data.order import Mixture, mix, visit
from titanlite.data.prefetch import Prefetcher
from titanlite.data.state import FORMAT, State, resume
from titanlite.data.stream import Lane, Place, Stream
from titanlite.data.tokens import Tokens
from titanlite.errors import ConfigError

Step = tuple[Batch, list[dict[str, Place]]]  # a batch, and each source's lanes after it


@dataclasses.dataclass(frozen=True)
class OpenedSource:
    """A source that is ready to be read."""

    name: str
    weight: float
    content: Tokens | Stream
    tokenizer: str | None
    """The fingerprint of the one that made its ids; unknown for .npy files."""
    separator: int | None
    counts: Counts | None = None


class Loader:
    def __init__(
        self,
        parts: Sequence[OpenedSource],
        config: Config,
        global_batch_size: int,
        dp_rank: int,
        dp_size: int,
        separator: int | None,
    ):
        if global_batch_size % dp_size:
            raise ConfigError(
                f"training.global_batch_size = {global_batch_size} is not a multiple of the {dp_size} data-parallel "
                "ranks. Make it one."
            )
        self._parts, self._config, self.global_batch = parts, config, global_batch_size
        self._boundary = separator if config.model.document_masking else None
        self._rows = range(
            dp_rank * global_batch_size // dp_size, (dp_rank + 1) * global_batch_size // dp_size
        )
        self._steps: Iterator[Step] | Prefetcher[Step] | None = None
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
            steps, depth = self._read_steps(self.state_dict()), self._config.data.prefetch
            self._steps = Prefetcher(steps, depth) if depth else steps
        batch, places = next(self._steps)  # type: ignore[arg-type]
        self._state["samples"] += self.global_batch
        for source, lanes in zip(self._state["sources"], places, strict=True):
            source["places"] = {lane: list(place) for lane, place in lanes.items()}
        return batch

    def state_dict(self) -> State:
        """The position after the last batch returned, whatever has been prefetched."""
        return copy.deepcopy(self._state)

    def load_state_dict(self, state: State) -> None:
        if self._steps is not None:
            raise RuntimeError("A position must be loaded before the first batch.")
        self._state = resume(state, self._state, self.global_batch, self._config.data.allow_changes)

    def close(self) -> None:
        if isinstance(self._steps, Prefetcher):
            self._steps.close()
        self._steps = iter(())

    def _read_steps(self, state: State) -> Iterator[Step]:
        size, seq_len, seed = (
            self.global_batch,
            self._config.training.seq_len,
            self._config.debug.seed,
        )
        mixture, sources = Mixture([part.weight for part in self._parts]), state["sources"]
        # A source's order follows its content, so it survives a change to the other sources or to its path.
        keys = [
            mix(mix(0, seed), int(each["fingerprint"], 16)) if state["data.shuffle"] else None
            for each in sources
        ]
        lanes: list[dict[int, Lane]] = [{} for _ in sources]
        low, high = self._rows.start, self._rows.stop
        for part, source, key, own in zip(self._parts, sources, keys, lanes, strict=True):
            if isinstance(part.content, Stream):
                width = size // source["lanes"]
                for lane in range(self._rows.start // width, -(-self._rows.stop // width)):
                    own[lane] = Lane(
                        part.content, lane, source["lanes"], key, source["places"][str(lane)]
                    )
                    low, high = min(low, lane * width), max(high, (lane + 1) * width)
        first, others = state["samples"], np.empty(seq_len + 1, np.int64)
        while True:
            batch = np.empty((len(self._rows), seq_len + 1), np.int64)
            # A mixture is periodic. Unturned, it could give a stream the same rows at every step, and starve a lane.
            turn = mix(0, first) if any(lanes) else 0
            for row in range(low, high):
                index, number = mixture.locate(first + (row + turn) % size)
                content = self._parts[index].content
                out = batch[row - self._rows.start] if row in self._rows else others
                if isinstance(content, Stream):
                    # A lane that spans several ranks is read in full by each of them.
                    if reader := lanes[index].get(row * sources[index]["lanes"] // size):
                        reader.read(out)
                elif row in self._rows:
                    window = visit(
                        sources[index]["start"] + number, (len(content) - 1) // seq_len, keys[index]
                    )
                    content.read(window * seq_len, out)
            yield (
                make_batch(batch, self._boundary),
                [{str(lane): reader.place for lane, reader in own.items()} for own in lanes],
            )
            first += size


def _first_position(part: OpenedSource, most_lanes: int, global_batch_size: int) -> State:
    lanes = 0
    if isinstance(part.content, Stream):
        # More lanes than documents would fill a batch with copies. Unequal numbers of rows would split the epochs.
        most_lanes = sum(
            1
            for _ in itertools.islice(part.content.documents(), min(most_lanes, global_batch_size))
        )
        lanes = max(n for n in range(1, most_lanes + 1) if global_batch_size % n == 0)
    source = {"name": part.name, "fingerprint": part.content.fingerprint, "weight": part.weight}
    return source | {
        "start": 0,
        "lanes": lanes,
        "places": {str(lane): [0, 0, 0] for lane in range(lanes)},
    }
