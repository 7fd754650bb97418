"""The mixture of experts against transformers, and its balancing against values worked out by hand."""

import dataclasses
import json

import pytest
import torch
import transformers
from flags import case
from harness import tiny
from test_parity import counterparts

from titanlite.config import Shape, model_shape
from titanlite.config.model import Model
from titanlite.config.roles import count_model, stock_inventory
from titanlite.errors import ConfigError
from titanlite.models import IGNORE, Decoder, create_model
from titanlite.models.balancing import LOAD, Balancing, TokenSlice
from titanlite.models.declarations import read_inventory
from titanlite.models.fusion import split

SPARSE = "--model.n_experts 12 --model.experts_per_token 3 --model.expert_dim 24"
THEIRS = {
    "feed_forward.router.weight": "mlp.gate.weight",
    "feed_forward.experts.gate_up": "mlp.experts.gate_up_proj",
    "feed_forward.experts.down": "mlp.experts.down_proj",
}


def pairs_of(theirs, name, tensor, shape):
    """Each of their parameters with our piece of `tensor` for it."""
    for ours, other in THEIRS.items():
        if name.endswith(ours):
            return [(theirs.model.get_parameter(name.replace(ours, other)), tensor)]
    return zip(counterparts(theirs, name), split(name, tensor, shape), strict=True)


@pytest.mark.parametrize(
    ("renormalize", "dense", "length"), [(True, [], 32), (False, [0], 32), (True, [], 2)]
)
def test_logits_and_gradients_equal_transformers(renormalize, dense, length):
    shape = model_shape(tiny("--model.name qwen3", SPARSE).model)
    shape = dataclasses.replace(shape, renormalize_top_k=renormalize, dense_layers=dense)
    config = transformers.Qwen3MoeConfig(
        hidden_size=64, num_attention_heads=8, num_key_value_heads=4, head_dim=16, num_hidden_layers=2,
        intermediate_size=128, vocab_size=320, rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        rms_norm_eps=1e-6, tie_word_embeddings=True, num_experts=12, num_experts_per_tok=3,
        moe_intermediate_size=24, norm_topk_prob=renormalize, mlp_only_layers=dense,
    )  # fmt: skip
    theirs = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    ours = Decoder(shape)
    torch.manual_seed(0)
    with torch.no_grad():
        for name, weight in ours.named_parameters():
            weight.normal_(std=0.15).add_("norm" in name)
            for their, piece in pairs_of(theirs, name, weight, shape):
                their.copy_(piece)
    assert theirs.num_parameters() == shape.parameters

    ids, labels = torch.randint(320, (2, 2, length))
    positions, expected = torch.arange(length).expand(2, -1), theirs(ids).logits.flatten(0, 1)
    with torch.no_grad():
        torch.testing.assert_close(ours(ids, positions), expected, atol=2e-5, rtol=1e-5)
    torch.nn.functional.cross_entropy(expected, labels.flatten(), reduction="sum").backward()
    ours(ids, positions, labels).backward()
    for name, weight in ours.named_parameters():
        for their, piece in pairs_of(theirs, name, weight.grad, shape):
            assert (piece - their.grad).norm() <= 1e-5 * their.grad.norm(), name
    idle = ours.expert_loads[1] == 0
    assert idle.any() == (length == 2)
    for stack in ours.layers["1"].feed_forward.experts.parameters():
        assert stack.grad.flatten(1).any(1).tolist() == (~idle).tolist()


def balance(probabilities, chosen, labels, weight=1.0):
    labels = torch.tensor(labels)
    balancing = Balancing(torch.zeros_like(labels), labels, weight, TokenSlice())
    losses = balancing.losses(torch.tensor(probabilities), torch.tensor(chosen))
    return losses["balance_loss"].sum().item(), losses[LOAD].tolist()


def test_the_balancing_loss_by_hand():
    # The first sequence has the shares (1, 0) and the mean probabilities (0.8, 0.2), so its loss is
    # 2 * 0.8. The second has (0.5, 0.5) and (0.45, 0.55), so its loss is 1. Each has 2 tokens.
    probabilities, chosen = [[0.9, 0.1], [0.7, 0.3], [0.6, 0.4], [0.3, 0.7]], [[0], [0], [0], [1]]
    total, load = balance(probabilities, chosen, [[5, 5], [5, 5]], weight=0.1)
    assert (total, load) == (pytest.approx(0.1 * (2 * 1.6 + 2 * 1)), [3, 1])
    # An even load gives 1 for each token, however many experts a token has.
    even = balance([[0.25] * 4] * 2, [[0, 1], [2, 3]], [[5, 5]])
    assert even == (pytest.approx(2), [1, 1, 1, 1])


def test_prompts_are_balanced_padding_is_not_and_the_weight_follows_the_counted_tokens():
    probabilities, chosen = [[0.9, 0.1], [0.7, 0.3], [0.1, 0.9], [0.1, 0.9]], [[0], [0], [1], [1]]
    one_answer_token = balance(probabilities, chosen, [[IGNORE, 5, IGNORE, IGNORE]])
    assert one_answer_token == (pytest.approx(1.6), [2, 0])
    assert balance(probabilities, chosen, [[IGNORE] * 4]) == (0, [0, 0])


@pytest.mark.parametrize(
    ("flavor", "total", "active"),
    [("30B-A3B", 30_532_122_624, 3_353_032_704), ("235B-A22B", 235_093_634_560, 22_190_763_520)],
)
def test_the_flavors_have_the_published_sizes(flavor, total, active):
    shape = model_shape(Model(name="qwen3", flavor=flavor))
    assert (shape.parameters, shape.active_parameters) == (total, active)
    counts = count_model(stock_inventory(shape), shape, 4096)
    attention = 12 * shape.n_layers * shape.n_heads * 128 * 4096
    flops = 6 * (active - shape.vocab_size * shape.dim) + attention
    assert (counts.parameters, counts.flops_per_token) == (total, flops)
    assert shape.flops_per_token(4096) == flops


def test_the_planners_table_is_what_the_layers_declare():
    settings = case("moe qwen3", "--model.dense_layers 1").model
    shape = model_shape(settings)
    built, listed = read_inventory(create_model(settings, shape)), stock_inventory(shape)
    assert (built.weights, built.extra_losses) == (listed.weights, listed.extra_losses)
    assert listed.count() == shape.parameters
    assert Shape(**json.loads(json.dumps(dataclasses.asdict(shape)))) == shape


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.experts_per_token 2", "experts_per_token is for a model with experts"),
        ("--model.expert_dim 8", "expert_dim is for a model with experts"),
        ("--model.balance_loss 0.01", "balance_loss is for a model with experts"),
        ("--model.dense_layers 0", "dense_layers is for a model with experts"),
        ("--model.no-renormalize_top_k", "renormalize_top_k is for a model with experts"),
        ("--debug.moe_force_load_balance", "load_balance is for a model with experts"),
        ("--model.n_experts 4", "needs model.experts_per_token(.|\n)*needs model.expert_dim"),
        (f"{SPARSE} --model.experts_per_token 13", "13 is more than model.n_experts = 12"),
        (f"{SPARSE} --model.dense_layers 0,2", "has 2, and the model's layers are 0 to 1"),
        (f"{SPARSE} --model.dense_layers 0,1", "has every layer"),
        (f"{SPARSE} --model.n_experts 40000", "too large"),
        (f"{SPARSE} --quantize.grouped_mm.float8.fqns experts", "with float8.experts"),
    ],
)
def test_keys_that_describe_no_mixture_are_refused(flags, message):
    with pytest.raises(ConfigError, match=message):
        tiny(flags)
