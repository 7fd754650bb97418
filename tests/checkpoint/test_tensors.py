"""Every kind of tensor that a block or an optimizer may hold survives the host copy and the files."""

import random

import pytest
import torch

from titanlite.checkpoint import staging
from titanlite.checkpoint.format import SHARD_SUFFIX, Saved
from titanlite.checkpoint.location import locate
from titanlite.checkpoint.ranks import Ranks
from titanlite.checkpoint.shards import ShardPlan

DTYPES = [
    torch.float32,
    torch.float64,
    torch.bfloat16,
    torch.int64,
    torch.int32,
    torch.uint8,
    torch.bool,
]


def random_tensors(seed):
    choose, generator, tensors = random.Random(seed), torch.Generator().manual_seed(seed), {}
    for number in range(40):
        shape = [choose.choice([0, 1, 3, 7, 33, 33]) for _ in range(choose.randrange(4))]
        values = (torch.rand(shape, generator=generator) * 100).floor() % 7
        values = values.to(choose.choice(DTYPES))
        tensors[f"t{number}"] = values.transpose(0, -1) if number % 2 else values
    return tensors


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("narrow", [None, torch.float16])
def test_any_tensor_comes_back(tmp_path, monkeypatch, seed, narrow):
    monkeypatch.setattr(staging, "LARGEST_BLOCK", 4096)
    tensors = random_tensors(seed)
    plan = ShardPlan(tensors, Ranks(1), narrow)
    copy = staging.HostCopy(plan.pieces(tensors), pinned=False)
    copy.fill(plan.pieces(tensors))
    for each in tensors.values():
        each.fill_(1)
    shards = plan.write(locate(tmp_path), lambda *_: f"all{SHARD_SUFFIX}", copy.read)
    saved = Saved(
        locate(tmp_path),
        2,
        {"state.json": b"{}", "config.toml": b"", ".metadata": plan.describe(shards)},
    )
    saved.load(tensors)
    torch.testing.assert_close(tensors, random_tensors(seed), rtol=0, atol=0)
    for name, each in tensors.items():
        wanted = narrow if narrow and each.is_floating_point() else each.dtype
        assert saved.metadata.state_dict_metadata[name].properties.dtype == wanted


@pytest.mark.parametrize("total", [0, 1, 4096, 4097, 311_000_000, 12 * 10**9 + 1])
def test_pinning_rounds_no_block_up(total):
    sizes = staging.block_sizes(total)
    assert all(size.bit_count() == 1 for size in sizes) and 0 <= sum(sizes) - total < 4096
