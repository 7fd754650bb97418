"""Groups, frozen parameters and users' optimizers, against plain torch; and that nothing goes untrained."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from flags import FLAGS, case
from graphs import interpreted
from harness import build, metrics, policy_of, random_batch, step, tiny, token_file
from torch import nn

import titanlite
from titanlite.build import external_optimizer
from titanlite.errors import ConfigError
from titanlite.models import Block, Role
from titanlite.parallel.spawn import run_ranks
from titanlite.verify.compare import AGAINST_TORCH, compare, idle_reference, limits
from titanlite.verify.measure import measure

CPU = torch.device("cpu")


class Counting(torch.optim.Optimizer):
    """Its state is of every kind: a count in its groups, a Python number, and a copy of the weights."""

    def __init__(self, params, lr, weight_decay=0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state.update(anchor=weight.clone(), pull=0.5)
                state["pull"] *= 0.9
                weight.lerp_(state["anchor"], state["pull"]).sub_(
                    weight.grad, alpha=group["lr"] / group["count"]
                )


class Forgetting(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        for group in self.param_groups:
            group["params"][0].grad /= self.steps
        super().step()


class Rebinding(torch.optim.SGD):
    """SGD as older code writes it."""

    def step(self):
        for group in self.param_groups:
            for weight in filter(lambda each: each.requires_grad, group["params"]):
                weight.data = weight.data - group["lr"] * (
                    weight.grad + group["weight_decay"] * weight.data
                )


@pytest.mark.parametrize(
    ("flags", "kind", "options"),
    [
        ("", torch.optim.AdamW, {"betas": (0.9, 0.95), "eps": 1e-3}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9}),
        (f"--optimizer.name {__name__}:Rebinding --optimizer.eps 1e-8", torch.optim.SGD, {}),
        ("adam", torch.optim.Adam, {"eps": 1e-3}),
    ],
)
def test_groups_equal_torchs_own(flags, kind, options):
    engine = build(case("groups qwen2", FLAGS.get(flags, flags), "--model.no-tie_embeddings"))
    model, start = copy.deepcopy(engine.parts[0]), copy.deepcopy(engine.weights())
    frozen = [name for name in start if name.startswith(("embedding", "layers.0.attention.qkv"))]
    groups = []
    for name, weight in model.named_parameters():
        scale, decay = (
            (2, 0.5)
            if "norm" in name
            else (0.3 if "layers.1" in name else 1, 0.1 * (weight.ndim > 1))
        )
        groups += [{"params": [weight], "lr": scale * 0.01, "weight_decay": decay}] * (
            name not in frozen
        )
    reference = kind(groups, **options)
    for number in (1, 2, 3):
        batch = random_batch(engine, number)
        share = engine.runner.train(batch)
        assert all(engine.parts[0].get_parameter(name).grad is None for name in frozen)
        engine.update(number, 0.01, share)
        ids, labels, positions = map(torch.from_numpy, batch)
        model.zero_grad()
        F.cross_entropy(model(ids, positions), labels.flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        reference.step()
    for name, expected in model.named_parameters():
        assert (engine.weights()[name] - expected).norm() <= 1e-3 * (
            expected - start[name]
        ).norm(), name
    assert len(frozen) == 3 and not [
        key for key in engine.optimizer.state() if key.startswith(tuple(frozen))
    ]


@pytest.mark.parametrize(
    "name", [f"{__name__}:Counting", "torch.optim:Adam", "torch.optim:Adafactor"]
)
def test_a_users_optimizer_resumes_exactly(name, tmp_path):
    def train(folder, steps):
        saving = f"--checkpoint.enable --lr_scheduler.total_steps 5 --training.steps {steps} --optimizer.name {name}"
        data = "--training.dataset", token_file(tmp_path), "--job.dump_folder", tmp_path / folder
        titanlite.train(tiny(FLAGS["lab"], FLAGS["groups"], saving, *data))
        return (
            metrics(tmp_path / folder),
            metrics(tmp_path / folder, "energy"),
            metrics(tmp_path / folder, "z_loss"),
        )

    train("stopped", 2)
    resumed = train("stopped", 5)
    assert resumed == train("whole", 5) and [len(each) for each in resumed] == [5] * 3


@pytest.mark.parametrize(
    ("flags", "size", "message"),
    [
        ("--optimizer.name torch.optim:Adafactor", 2, "needs a whole matrix on one rank"),
        (
            "--optimizer.name torch.optim:Muon --parallelism.tensor_parallel_degree 2",
            2,
            "needs a whole matrix",
        ),
        ("--optimizer.name torch.optim:LBFGS --optimizer.weight_decay 0", 1, "LBFGS"),
        ("--optimizer.name torch.optim:Rprop", 1, "has no weight decay"),
        ("--optimizer.name torch.nn:Linear", 1, "is not a torch.optim.Optimizer"),
        ("--optimizer.name nowhere:Lion", 1, "cannot be imported"),
        (f"--optimizer.name {__name__}:Forgetting --checkpoint.enable", 1, "would not resume"),
        ("--optimizer.name Lion", 1, "such as torch.optim:SGD"),
        ("--optimizer.name torch.optim:SGD --optimizer.options.momentun 0.9", 1, "momentun"),
        (
            "--optimizer.name torch.optim:SGD --optimizer.options.lr 0.1",
            1,
            "Set it as optimizer.lr",
        ),
        ("--optimizer.name torch.optim:SGD --optimizer.beta1 0.8", 1, "cannot use optimizer.beta1"),
        ("--optimizer.name torch.optim:SGD --optimizer.moment_dtype bfloat16", 1, "does not apply"),
        ("--optimizer.options.momentum 0.9", 1, 'not for "AdamW"'),
        (
            """--optimizer.groups '[{match = "embeding.weight"}]'""",
            1,
            "Did you mean embedding.weight",
        ),
        (
            """--optimizer.groups '[{match = "layers.*"}, {match = "*.qkv.*"}]'""",
            1,
            "earlier groups took",
        ),
        (
            """--model.name qwen3 --optimizer.groups '[{match = "head.*"}]'""",
            1,
            "a tied head is named",
        ),
        ("""--optimizer.groups '[{match = "*", frozen = true}]'""", 1, "Every parameter is frozen"),
        (
            """--optimizer.groups '[{match = "norm.*", frozen = true, lr_scale = 2}]'""",
            1,
            "takes no lr_scale",
        ),
    ],
)
def test_refusals(flags, size, message):
    with pytest.raises(ConfigError, match=message):
        config = tiny(flags)
        external_optimizer(config, policy_of(config, size))


def test_an_optimizer_of_whole_matrices_may_be_replicated():
    config = case("ddp", "--optimizer.name torch.optim:Adafactor --optimizer.eps 1e-8")
    assert external_optimizer(config, policy_of(config, 2)).kind is torch.optim.Adafactor


@pytest.mark.parametrize(
    "name", ["bf16", "bf16 tensorwise qwen3", "bf16 muon lab", "moments16 accumulate"]
)
def test_the_compiled_update_equals_torchs_and_keeps_the_copies_current(name):
    config = case(f"compile {name}", "--compile.components loss --compile.backend eager")
    found = measure(config, 1)
    (deviation,) = compare([found], found, {AGAINST_TORCH: limits(config, CPU)[AGAINST_TORCH]})
    assert deviation.passed
    engine = build(config)
    step(engine, 1)
    kept = engine.runner.evaluate(random_batch(engine))
    engine.weights_changed()  # every copy is made anew
    assert torch.equal(engine.runner.evaluate(random_batch(engine)), kept)
    engine.weights()["norm.weight"].zero_()  # even with no word of it
    loss, tokens = engine.runner.evaluate(random_batch(engine)).tolist()
    assert loss / tokens == pytest.approx(math.log(320), rel=1e-5)


class AnyShapes(Block):
    """Parameters of up to four dimensions, which model.rope_theta seeds."""

    def __init__(self, shape, index):
        super().__init__(shape)
        choose = random.Random(shape.rope_theta + index).randint
        sizes = [[choose(1, 5) for _ in range(dims)] for dims in range(5)]
        self.extras = nn.ParameterList(torch.rand(size) for size in sizes)
        self.roles = {f"extras.{number}": Role(split="replicated") for number in range(5)}

    def forward(self, x, context):
        for column, each in enumerate(self.extras):
            x = x + (x[:, column, None] * each.flatten()).sin().mean(1, keepdim=True) * x
        return super().forward(x, context)


def random_jobs():
    choose = random.Random(0).choice
    layouts = ["fsdp", "tp", "cp", "pp", "ddp", "fsdp offload", "pp interleaved"]
    return [
        case(
            f"{layout} {optimizer} {choose(['none', 'op', 'full'])} {choose(['', 'bf16'])}",
            f"--model.block {__name__}:AnyShapes --model.rope_theta {1000 + number}",
        )
        for number, layout in enumerate(layouts)
        for optimizer in [["", "muon", "sgd", "moments16"][number % 4], choose(["muon", "adam"])][
            : 1 + (number < 2)
        ]
    ]


def measure_jobs():
    with interpreted():
        return [measure(config, 2) for config in random_jobs()]


def test_every_trainable_parameter_is_updated_as_torch_would():
    for config, *ranks in zip(random_jobs(), *run_ranks(2, measure_jobs), strict=True):
        whole = {kind: ranks[0][kind] | ranks[1][kind] for kind in ranks[0]}  # a pipeline's stages
        assert whole["gradients"].keys() == policy_of(config, 2).inventory.weights.keys()
        assert idle_reference(whole) is None
        (deviation,) = compare(ranks, whole, {AGAINST_TORCH: limits(config, CPU)[AGAINST_TORCH]})
        assert deviation.passed, (deviation, config.optimizer.name)
