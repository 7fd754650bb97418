"""How experts are spread over ranks, and what is refused. test_layouts.py compares the gradients."""

import itertools

import pytest
import torch
from flags import case, spreads_experts
from harness import policy_of
from torch import nn

from titanlite.build import external_optimizer
from titanlite.config import model_shape
from titanlite.errors import ConfigError
from titanlite.models import Role
from titanlite.parallel.layout import resolve_layout


def layout_of(names, ranks, *flags):
    config = case(names, *flags)
    return resolve_layout(config, model_shape(config.model), ranks)


@pytest.mark.parametrize(
    ("names", "ranks", "expected"),
    [
        ("moe", 4, (1, 4, 1)),
        ("moe tp", 4, (1, 4, 1)),  # tensor-parallel ranks share the experts' storage too
        ("moe ep", 8, (1, 4, 2)),
        ("moe ddp ep", 8, (2, 2, 2)),
        ("moe ddp ep4", 4, (1, 1, 4)),  # the degree borrows the replicas' ranks
        ("moe pp ep", 8, (1, 2, 2)),
        ("moe ep", 32, (4, 4, 2)),  # ranks beyond the 8 experts hold copies
        ("moe ep", 6, (1, 3, 2)),
    ],
)
def test_copies_shards_and_degree(names, ranks, expected):
    layout = layout_of(names, ranks)
    assert (layout.expert_replicate, layout.expert_shard, layout.expert) == expected


def test_every_degree_that_divides_uses_all_ranks_and_stores_whole_experts():
    for ranks, experts, degree in itertools.product((1, 6, 7, 12, 64), (2, 6, 16), (1, 2, 3, 4)):
        flags = f"--model.n_experts {experts} --parallelism.expert_parallel_degree {degree}"
        if ranks % degree or experts % degree:
            with pytest.raises(ConfigError, match="does not divide"):
                layout_of("moe", ranks, flags)
            continue
        layout = layout_of("moe", ranks, flags)
        assert layout.expert_replicate * layout.expert_shard * degree == ranks
        assert layout.expert_shard * degree <= experts


def with_bias(role):
    def convert(model):
        for block in model.layers.values():
            experts = block.feed_forward.experts
            experts.bias = nn.Parameter(torch.zeros(8, 64))
            experts.roles = experts.roles | {"bias": role}

    return convert


undeclared_bias = with_bias(Role(split="replicated"))
split_bias = with_bias(Role(split="rows", experts=True))


def stray_stack(model):
    model.layers["0"].stack = nn.Parameter(torch.zeros(8, 64))
    model.layers["0"].roles = {"stack": Role(split="replicated", experts=True)}


@pytest.mark.parametrize(
    ("names", "flags", "ranks", "message"),
    [
        ("ep", "", 2, "needs a mixture of experts, and this model is dense"),
        ("moe ep", "", 1, "does not divide the 1 rank. For 8 experts on 1 rank, use 1."),
        ("moe ep4 pp", "", 4, "the 2 ranks of a pipeline stage. For 8 experts"),
        (
            "moe",
            "--parallelism.expert_parallel_degree 3",
            12,
            "= 3 does not divide the model's 8 experts. For 8 experts on 12 ranks, use 1, 2 or 4.",
        ),
        ("moe ep tp", "", 3, "parallelism.tensor_parallel_degree = 2 needs a multiple of 2 ranks"),
        ("moe ep", f"--model.converters {__name__}:undeclared_bias", 2, "with experts = True"),
        ("moe ep", f"--model.converters {__name__}:stray_stack", 2, "belong to an Experts layer"),
        ("moe tp", f"--model.converters {__name__}:split_bias", 2, "keeps experts whole"),
        ("moe", "--parallelism.expert_tensor_parallel_degree 2", 2, "holds whole experts"),
    ],
)
def test_refused_before_launch(names, flags, ranks, message):
    with pytest.raises(ConfigError) as error:
        policy_of(case(names, flags), ranks)
    assert message in str(error.value)


@spreads_experts
def test_the_tensor_degree_must_divide_the_dense_width_only_if_a_layer_has_it():
    policy_of(case("moe tp", "--model.ffn_dim 129"), 2)
    with pytest.raises(ConfigError, match=r"model\.ffn_dim = 130"):
        policy_of(case("moe tp mixed", "--model.ffn_dim 129"), 2)


def test_an_older_torch_is_refused_only_where_the_experts_need_their_own_mesh(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.11.0+cu130"))
    for names, ranks in [("moe", 1), ("moe", 8), ("moe ddp cp", 16), ("moe pp", 4), ("tp", 2)]:
        policy_of(case(names), ranks)
    for names, ranks, what in [
        ("moe ep", 2, "expert_parallel_degree = 2"),
        ("moe tp", 2, "tensor_parallel_degree = 2 with experts"),
        ("moe", 16, "Sharding 8 experts over 16 ranks"),
    ]:
        with pytest.raises(ConfigError, match=rf"{what} needs torch 2\.13 or newer"):
            policy_of(case(names), ranks)


@spreads_experts
def test_an_optimizer_that_needs_whole_weights_is_refused_where_only_the_experts_are_split():
    whole, split = (
        case(names, "--optimizer.name torch.optim:Adafactor --optimizer.eps 1e-8")
        for names in ("moe ddp", "moe ddp ep")
    )
    assert external_optimizer(whole, policy_of(whole, 2))
    with pytest.raises(ConfigError, match="Adafactor"):
        external_optimizer(split, policy_of(split, 2))
