"""Refuses absurd sizes and nesting in a config, before they can use up time or memory.

The limits are far above any real job. The reference in docs/configuration.md shows them.
"""

from collections.abc import Iterator
from typing import Any

import tomli

from titanlite.errors import ConfigError, show

MOST_FILE_BYTES = 4 * 2**20
MOST_NESTING = 16
LARGEST_INTEGER = 2**63 - 1  # TOML's own limit

_MAXIMA = {
    10**4: "model.n_layers model.n_experts model.experts_per_token "
    "data.prefetch validation.generate_samples",
    10**5: "model.n_heads model.n_kv_heads model.head_dim data.lanes",
    10**6: "model.dim training.local_batch_size validation.local_batch_size "
    "parallelism.data_parallel_replicate_degree parallelism.data_parallel_shard_degree "
    "parallelism.tensor_parallel_degree parallelism.context_parallel_degree "
    "parallelism.expert_parallel_degree "
    "parallelism.pipeline_parallel_degree parallelism.pipeline_parallel_microbatch_size",
    10**7: "model.ffn_dim model.expert_dim training.global_batch_size",
    10**8: "model.vocab_size training.seq_len validation.seq_len",
    10**9: "comm.init_timeout_seconds comm.train_timeout_seconds",
    2**64 - 1: "debug.seed",
}
LIMITS = {key: most for most, keys in _MAXIMA.items() for key in keys.split()}


def parse_toml(text: str, origin: str) -> dict[str, Any]:
    """Parse TOML that is not nested too deeply. A fault of syntax raises tomli's own error."""
    too_deep = ConfigError(f"{origin} nests lists or tables more than {MOST_NESTING} deep.")
    try:
        table = tomli.loads(text)
    except RecursionError:
        raise too_deep from None
    except tomli.TOMLDecodeError:
        raise
    except ValueError:  # Python converts no more than some thousand digits
        raise ConfigError(f"{origin} has a number above {LARGEST_INTEGER:,}.") from None
    level: list[Any] = [table]
    for _ in range(MOST_NESTING + 1):
        level = [inner for each in level for inner in _contents(each)]
        if any(isinstance(each, int) and each.bit_length() > 256 for each in level):
            raise ConfigError(f"{origin} has a number above {LARGEST_INTEGER:,}.")
    if level:
        raise too_deep
    return table


def value_problems(key: str, value: Any) -> Iterator[str]:
    """Name what is too large, or cannot be text, in a value that has the right type."""
    if isinstance(value, int) and value > (most := LIMITS.get(key, LARGEST_INTEGER)):
        yield f"{key} = {value} is too large. The limit is {most:,}."
    if key == "validation.prompt":
        if value.encode(errors="replace").decode() != value:
            yield f"{key} is not UTF-8 text. Convert it, for example with iconv."
    elif isinstance(value, str) and "\0" in value:
        yield f"{key} = {show(value)} has a NUL character. Remove it."
    for each in _contents(value):
        yield from value_problems(key, each)


def _contents(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []
