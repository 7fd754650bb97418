"""Initial weights: the draw against plain Python, and the values that a user's code sets."""

import hashlib
import math
import random
from statistics import NormalDist

import pytest
import torch
from flags import case
from harness import build, tiny
from torch import nn

from titanlite.config import load_config, model_shape
from titanlite.config.roles import Role, Weight, stock_inventory
from titanlite.errors import ConfigError
from titanlite.models import Block, Linear
from titanlite.models.draw import draw

SHAPE = model_shape(load_config(["--model.flavor", "70B"]).model)


def drawn(name, size, ranges=None, seed=0, start="normal"):
    ranges = ranges or [range(n) for n in size]
    out = torch.empty([len(each) for each in ranges])
    return draw(out, ranges, name, Weight(size, Role(start=start)), SHAPE, seed)


def by_hand(name, index, seed):
    """The whole of SplitMix64, on Python's own integers."""
    key = int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:7])
    z = (key + index * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    share, normal = (((z ^ z >> 31) >> 48) + 0.5) / 2**16, NormalDist()
    return 0.02 * normal.inv_cdf(normal.cdf(-3) + share * (1 - 2 * normal.cdf(-3)))


def test_a_value_depends_on_the_seed_the_name_and_the_index_alone():
    """The slices are of a weight far too large to make whole."""
    choose, size = random.Random(0).randrange, (2**20, 3, 2**20 + 1)
    for seed in range(5):
        ranges = [range(start := choose(n - 2), start + 2) for n in size]
        indices = [
            (a * 3 + b) * size[2] + c for a in ranges[0] for b in ranges[1] for c in ranges[2]
        ]
        expected = [by_hand("w", index, seed) for index in indices]
        assert drawn("w", size, ranges, seed).flatten().tolist() == pytest.approx(
            expected, rel=2e-7
        )


def test_the_values_are_a_truncated_normal_with_no_structure():
    weight = drawn("a", (512, 512))
    assert weight.std().item() == pytest.approx(0.02 * 0.9866, rel=0.01)  # cut at three deviations
    assert 0.059 < weight.abs().max() <= 0.06 and weight.mean().abs() < 2e-4
    # A random matrix's largest singular value is about twice the deviation times the root of its size.
    assert torch.linalg.matrix_norm(weight, 2).item() == pytest.approx(
        2 * 0.01973 * 512**0.5, rel=0.03
    )
    for other in (drawn("b", (512, 512)), drawn("a", (512, 512), seed=1), weight.roll(1), weight.T):
        assert torch.cosine_similarity(weight.flatten(), other.flatten(), 0).abs() < 0.01


def test_the_stock_roles_scale_the_draw():
    weights = stock_inventory(SHAPE).weights
    for name, deviation in {
        "embedding.weight": 0.02,
        "layers.3.attention.qkv.weight": 0.02,
        "layers.3.attention.out.weight": 0.02 / math.sqrt(160),
        "layers.3.feed_forward.down.weight": 0.02 / math.sqrt(160),
        "head.weight": 8192**-0.5,
    }.items():
        values = drawn(name, (256, 256), start=weights[name].role.start)
        assert values.std().item() == pytest.approx(0.9866 * deviation, rel=0.02), name


class Setting(Block):
    def __init__(self, shape):
        super().__init__(shape)
        self.layer_scale = nn.Parameter(1e-4 * torch.ones(shape.dim))
        self.blank, self.blank_matrix = (
            nn.Parameter(torch.empty(8)),
            nn.Parameter(torch.empty(64, 64)),
        )
        self.zero = Linear(4, 4)
        self.zero.weight.data.zero_()
        self.torchs = nn.LayerNorm(4)
        self.derived = Linear(64, 64)
        self.derived.weight = nn.Parameter(10 * self.derived.weight.detach())
        self.wide = Linear(64, 64)
        nn.init.trunc_normal_(self.wide.weight, std=0.5)  # it does nothing on the meta device
        self.fixed = nn.Parameter(torch.arange(3.0), requires_grad=False)
        with torch.no_grad():
            self.attention.out.weight *= 2
            self.feed_forward.down.weight[:5] = 0


def zero_head(model):
    nn.init.zeros_(model.head.weight)


def test_a_constructors_and_a_converters_values_are_kept():
    stock = build(tiny()).weights()
    found = build(
        tiny(f"--model.block {__name__}:Setting --model.converters {__name__}:zero_head")
    ).weights()
    block = {name.removeprefix("layers.1."): each for name, each in found.items()}
    assert block["layer_scale"].tolist() == pytest.approx([1e-4] * 64)
    assert block["fixed"].tolist() == [0, 1, 2] and block["blank"].tolist() == [1] * 8
    assert block["derived.weight"].std().item() == pytest.approx(0.2, rel=0.05)
    assert block["wide.weight"].std().item() == pytest.approx(0.5, rel=0.05)
    assert block["blank_matrix"].std().item() == pytest.approx(0.02, rel=0.05)
    assert block["torchs.weight"].tolist() == [1] * 4
    assert not any(
        block[name].any() for name in ("zero.weight", "zero.bias", "torchs.bias", "head.weight")
    )
    assert torch.equal(block["attention.out.weight"], 2 * stock["layers.1.attention.out.weight"])
    down, usual = block["feed_forward.down.weight"], stock["layers.1.feed_forward.down.weight"]
    assert not down[:5].any() and torch.equal(down[5:], usual[5:])
    assert torch.equal(block["attention.qkv.weight"], stock["layers.1.attention.qkv.weight"])


def test_random_values_of_a_users_code_follow_the_seed_alone():
    runs = []
    for seed in (0, 0, 1):
        torch.manual_seed(len(runs))
        before = torch.get_rng_state()
        runs.append(build(case("lab", f"--debug.seed {seed}")).weights())
        assert torch.equal(torch.get_rng_state(), before)
    assert runs[0]["layers.0.gain"].tolist() == [1]
    for name in (
        "layers.0.mixers",
        "layers.0.ffn_norm.weight",
    ):  # a constructor's, and initial_value's
        assert torch.equal(runs[0][name], runs[1][name]) and not torch.equal(
            runs[0][name], runs[2][name]
        )
        assert not torch.equal(runs[0][name], runs[0][name.replace("0", "1")])


class Forgetful(Block):
    def initial_value(self, name, default):
        default.zero_()


def test_an_initial_value_that_is_no_tensor_is_refused():
    with pytest.raises(
        ConfigError, match=r"initial_value returned None for layers\.0\.attention_norm"
    ):
        build(tiny(f"--model.block {__name__}:Forgetful"))
