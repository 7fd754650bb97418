"""A user's own block: what it may declare, what it is told, and what is refused."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from flags import case, shape_of
from harness import build, policy_of, random_batch, step, tiny
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from titanlite.config import model_shape
from titanlite.config.roles import stock_inventory
from titanlite.errors import ConfigError, RunError
from titanlite.float8.convert import is_float8
from titanlite.models import IGNORE, Block, Context, Linear, RMSNorm, Role, create_model
from titanlite.models.declarations import read_inventory
from titanlite.models.head import Head


def block(name, *flags):
    return tiny(f"--model.block {__name__}:{name}", *flags)


@pytest.mark.parametrize("name", ["", "qwen2", "qwen3", "published"])
def test_the_planners_table_is_what_the_layers_declare(name):
    built, table = (
        read_inventory(create_model(case(name).model, shape_of(name))),
        stock_inventory(shape_of(name)),
    )
    assert dataclasses.astuple(built) == dataclasses.astuple(table)
    assert table.count() == shape_of(name).parameters


def test_counts_are_those_of_the_model_as_built():
    engine, stock = build(case("lab groups")), model_shape(tiny().model)
    added = 2 * (65 * 128 + 8 + 1 + 64 + 3 * 64 * 64 + 64 * 64)
    frozen = 256 * 64  # the first qkv; the frozen embedding costs no FLOPs anyway
    assert engine.counts == (
        stock.parameters + added,
        stock.parameters + added - frozen - 320 * 64,
        stock.flops_per_token(32) + 6 * added - 2 * frozen,
    )


def test_extra_losses_train_and_stay_out_of_the_loss():
    engine = build(case("lab", "--training.global_batch_size 4"))
    model, batch = engine.parts[0], random_batch(engine)
    ids, labels, positions = map(torch.from_numpy, batch)
    x, energy = model.embedding(ids.flatten()), 0
    for layer in model.layers.values():
        x = layer(x, Context(model.shape, positions))
        if layer.reports:
            x, energy = x[0], energy + x[1]["energy"].mean()
    logits = model.norm(x) @ model.head.weight.T
    loss, z_loss = (
        F.cross_entropy(logits, labels.flatten()),
        0.01 * logits.logsumexp(1).square().mean(),
    )
    expected = torch.autograd.grad(loss + energy + z_loss, list(model.parameters()))
    assert (engine.runner.evaluate(batch) / 128).tolist() == pytest.approx([loss.item(), 1])
    share = engine.runner.train(batch)
    for (name, parameter), wanted in zip(model.named_parameters(), expected, strict=True):
        assert (parameter.grad / 128 - wanted).norm() <= 1e-5 * wanted.norm(), name
    result = engine.update(1, 0, share)
    assert result.loss.item() == pytest.approx(loss.item())
    assert {name: each.item() for name, each in result.extras.items()} == pytest.approx(
        {"z_loss": z_loss.item(), "energy": energy.item()}
    )


@pytest.mark.parametrize("vocab", [50, 64])
def test_the_head_gives_each_tokens_log_probability(vocab):
    head, hidden, labels = Head(8, vocab), torch.randn(40, 8), torch.randint(vocab, (40,))
    nn.init.normal_(head.weight)
    labels[3], head.chunk_tokens = IGNORE, 16
    expected = -F.cross_entropy(
        hidden @ head.weight.T, labels, ignore_index=IGNORE, reduction="none"
    )
    torch.testing.assert_close(head(hidden, labels, per_token=True), expected)


@pytest.mark.parametrize("documents", [False, True])
def test_a_window_is_attention_over_the_last_tokens_alone(documents):
    from titanlite.models.context import reach_mask

    positions = (
        torch.cat([torch.arange(7), torch.arange(9)])[None] if documents else torch.arange(16)[None]
    )
    mask = reach_mask(positions, sparse=False) if documents else None
    q, k, v = torch.randn(3, 1, 2, 16, 16)
    found = Context(shape_of(""), positions, mask).attend(q, k, v, window=4)
    for token in range(16):
        seen = slice(token - min(3, positions[0, token]), token + 1)
        alone = F.scaled_dot_product_attention(q[:, :, token, None], k[:, :, seen], v[:, :, seen])
        torch.testing.assert_close(found[:, :, token, None], alone)


class OneMore(Block):
    """Its extra matmul comes first, which shifts the order of all the others."""

    def __init__(self, shape):
        super().__init__(shape)
        self.first = Linear(shape.dim, 48)

    def forward(self, x, context):
        return super().forward(x * self.first(x).mean(1, keepdim=True).exp(), context)


@pytest.mark.parametrize(("option", "recomputed"), [("op", []), ("lean", [256] * 2)])
def test_checkpointing_keeps_by_role_and_not_by_order(option, recomputed):
    def widths(*flags):
        seen = []

        class Matmuls(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                if op is torch.ops.aten.mm.default:
                    seen.append(args[1].shape[1])
                return op(*args, **(kwargs or {}))

        engine = build(block("OneMore", *flags))
        with Matmuls():
            engine.runner.train(random_batch(engine))
        return sorted(seen)

    selective = f"--activation_checkpoint.mode selective --activation_checkpoint.selective_ac_option {option}"
    assert widths(selective) == sorted(widths("--activation_checkpoint.mode none") + recomputed)


class LoRA(Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Replacing(Block):
    def __init__(self, shape):
        super().__init__(shape)
        self.feed_forward.down = nn.Linear(shape.ffn_dim, shape.dim, bias=False)
        self.attention.out = LoRA(128, shape.dim, bias=False)
        self.calls = []
        self.attention.qkv.register_forward_hook(lambda *_: self.calls.append("qkv"))


def test_layers_with_stock_names_take_their_roles_and_float8_loses_no_code(log):
    weights = policy_of(
        block("Replacing", "--parallelism.tensor_parallel_degree 2"), 2
    ).inventory.weights
    assert weights["layers.0.feed_forward.down.weight"].role.split == "rows"
    engine = build(block("Replacing", "--float8.enable"))
    step(engine, 1)
    layer = engine.parts[0].layers["0"]
    assert (
        is_float8(layer.attention.qkv)
        and is_float8(layer.feed_forward.down)
        and layer.calls == ["qkv"]
    )
    assert (
        type(layer.attention.out) is LoRA
        and "2 attention.out (its role or its own forward" in log.text
    )


class Idle(Block):
    def __init__(self, shape):
        super().__init__(shape)
        self.spare = nn.Parameter(torch.ones(4, 4))


def test_a_parameter_that_no_step_uses_is_named(log):
    engine = build(block("Idle"))
    for number in (1, 2, 3):
        step(engine, number)
    assert "No gradient has reached layers.0.spare or 1 other" in log.text


def faulty(change=None, losses=None, **attributes):
    def __init__(self, shape):
        Block.__init__(self, shape)
        if change:
            change(self)

    return type(
        "Faulty",
        (Block,),
        {"__init__": __init__, "forward": lambda s, x, c: (x, losses(x))} | attributes,
    )


def adding(name, make):
    return faulty(lambda self: setattr(self, name, make(self)))


SHARED = Linear(4, 4)
REFUSED = {
    r"layers\.0\.more is a plain list": adding("more", lambda _: [Linear(4, 4)]),
    r"layers\.0\.half_gain is a parameter of torch\.float16": adding(
        "half_gain", lambda _: nn.Parameter(torch.ones(2).half())
    ),
    r"layers\.0\.twin\.weight and layers\.1\.twin\.weight are one": adding(
        "twin", lambda _: SHARED
    ),
    r"ffn_norm\.weight are one parameter": faulty(
        lambda s: setattr(s.ffn_norm, "weight", s.attention_norm.weight)
    ),
    r'roles has "gian"': faulty(roles={"gian": Role()}),
    r'split = "column"\. Use columns': adding(
        "gate", lambda _: Linear(4, 4, role=Role(split="column"))
    ),
    r"does not divide its 4 rows": adding(
        "gate", lambda _: Linear(4, 4, role=Role(matrices=(2, 1)))
    ),
    r"must take \(shape\) or \(shape, index\)": faulty(__init__=lambda self, shape, layer_id: None),
    r"Add it to its extra_losses": faulty(losses=lambda x: {"aux": x.sum(1)}),
    r"a mean would depend on how the batch is split": faulty(
        losses=lambda x: {"aux": x.mean()}, extra_losses=("aux",)
    ),
    r"layers\.0\.table is a plain Tensor": adding("table", lambda _: torch.eye(4)),
    r"layers\.0\._nested is a plain list": adding("_nested", lambda _: [(Linear(4, 4),)]),
    r"layers\.0\.forward has been assigned": adding("forward", lambda _: lambda x, context: x),
    r"a metric's name": faulty(extra_losses=("loss",)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_trained_rightly_is_refused(message, monkeypatch):
    monkeypatch.setitem(globals(), "Faulty", REFUSED[message])
    with pytest.raises(ConfigError, match=message):
        step(build(block("Faulty")), 1)


def untie(model):
    model.head.weight = nn.Parameter(torch.zeros(320, 64))


def pad(model):
    model.embedding.padding_idx = 0


def cap(model):
    model.head.forward = lambda hidden, labels: Head.forward(model.head, hidden.tanh(), labels)


def adapt(model):
    model.layers["0"].attention.qkv.scale = nn.Parameter(torch.ones(()))


@pytest.mark.parametrize(
    ("converter", "names", "message"),
    [
        ("untie", "tp qwen3", "gives the embedding and the head different weights"),
        ("pad", "tp", "cannot split an embedding with a forward or options"),
        ("cap", "tp", "cannot split a head with a forward"),
        ("adapt", "tp", "qkv.scale inside a split linear layer"),
        ("pytest", "tp", "is not a function"),
    ],
)
def test_a_converters_change_is_never_dropped(converter, names, message):
    with pytest.raises(ConfigError, match=message):
        policy_of(case(names, f"--model.converters {__name__}:{converter}"), 2)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.norm = inner, RMSNorm(64, elementwise_affine=False)
        self.router, self.dropout = nn.Linear(64, 1), nn.Dropout(0.5)
        self.turn = nn.Parameter(torch.linalg.qr(torch.randn(64, 64))[0])  # it is not contiguous

    def forward(self, x, context):
        gate = self.router(x.float()).sigmoid().to(x.dtype)
        return self.inner(x + self.dropout(gate * x @ self.turn), context)


def rebuild(model):
    nn.utils.parametrizations.weight_norm(model.layers["0"].attention.out)
    model.layers["1"] = Wrapper(model.layers["1"])


def test_torchs_own_tools_work_in_mixed_precision():
    engine = build(case("bf16 moments16", f"--model.converters {__name__}:rebuild"))
    start, losses = {name: each.clone() for name, each in engine.weights().items()}, []
    for number in (1, 1, 2):
        engine.seed_step(number)
        share = engine.runner.train(random_batch(engine))
        losses += [share[0].item(), engine.runner.evaluate(random_batch(engine))[0].item()]
    # Dropout follows the step in training, and is off in validation.
    assert losses[0] == losses[2] != losses[4] and losses[1] == losses[3] == losses[5]
    engine.update(1, 1e-2, share)
    assert not [name for name, each in engine.weights().items() if torch.equal(each, start[name])]


class Counting(Block):
    def __init__(self, shape):
        super().__init__(shape)
        self.calls = nn.Parameter(torch.zeros(1), requires_grad=False)

    def forward(self, x, context):
        self.calls.add_(1)
        return super().forward(x, context)


def test_a_write_in_forward_is_not_lost_in_silence():
    with pytest.raises(RunError, match=r"writes to layers\.0\.calls in forward"):
        step(build(block("Counting", "--training.mixed_precision_param bfloat16")), 1)
