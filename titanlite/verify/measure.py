"""Trains a small job for two steps, and records everything that a layout could get wrong."""

import numpy as np
import torch
from torch import Tensor

from titanlite.build import Engine, build_engine
from titanlite.config import Config, Shape, model_shape
from titanlite.config.execution import Parallelism
from titanlite.config.shapes import IGNORE
from titanlite.data import Batch, make_batch
from titanlite.models.declarations import model_inventory
from titanlite.parallel.layout import resolve_layout
from titanlite.parallel.world import World, local_device
from titanlite.shims.distributed import forget_meshes
from titanlite.shims.tensors import whole
from titanlite.verify.plain_update import PlainUpdate

SEPARATOR = 1
LOADS, WITH_IDLE_EXPERTS = "tokens of each expert", "experts' gradients, with most idle"
Measures = dict[str, dict[str, Tensor]]  # by kind, and then by name


def measure(
    config: Config, world_size: int, shape: Shape | None = None, conversations: bool = False
) -> Measures:
    """Run the job on every rank, or alone. A pipeline rank records its own parameters only."""
    torch.compiler.reset()
    forget_meshes()
    shape = shape or model_shape(config.model)
    meshed = world_size > 1 or config.training.enable_cpu_offload
    world = World(resolve_layout(config, shape, world_size), local_device(), meshed=meshed)
    engine = build_engine(config, shape, world, conversations=conversations)
    engine.initialize()

    def gathered(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: whole(x.to(world.device)).float().cpu().clone() for name, x in tensors.items()
        }

    initial = gathered(engine.weights())
    plain = PlainUpdate(config, engine.policy, initial)
    found: Measures = {"initial weights": initial, "loss": {}, "reached": {}}
    if shape.n_experts and not engine.policy.forced_routing:
        # This comes first, since after an update the weights agree only to that update's limit.
        found[WITH_IDLE_EXPERTS] = gathered(_expert_gradients_of_one_token(engine))
    for step in (1, 2):
        share = engine.runner.train(_batch(engine, step))
        engine.optimizer.fill_gradients()
        parameters = engine.optimizer.parameters
        gradients = gathered({name: x.grad for name, x in parameters.items() if x.grad is not None})
        found["reached"] |= {name: x.any() for name, x in gradients.items() if step == 1 or x.any()}
        tokens = world.sum(share[1].clone())
        result = engine.update(step, config.optimizer.lr, share)
        plain.step(gradients, float(tokens), float(result.grad_norm))
        losses = {"loss": result.loss, **result.extras}
        found["loss"] |= {f"{name} of step {step}": each.cpu() for name, each in losses.items()}
        if result.expert_loads is not None:
            loads = world.sum(result.expert_loads.clone()).cpu()
            found.setdefault(LOADS, {})[f"step {step}"] = loads
        if step == 1:
            found |= {"gradients": gradients, "gradient norm": {"step 1": result.grad_norm.cpu()}}
            # Validation sits between the steps, where it could leave outdated weights gathered.
            found["validation loss"] = {"step 1": _validate(engine).cpu()}
    final = gathered(engine.weights())
    world.sum(torch.zeros(1))  # no rank is still using a group
    world.close()
    found["two updates"] = {name: each - initial[name] for name, each in final.items()}
    found["torch's updates"] = {name: x - initial[name] for name, x in plain.weights().items()}
    return found


def _batch(engine: Engine, seed: int) -> Batch:
    layout, random = engine.world.layout, np.random.default_rng(seed)
    size = (layout.global_batch, engine.policy.seq_len + 1)
    ends = random.random(size) < 0.1
    ids = np.where(ends, SEPARATOR, random.integers(engine.shape.vocab_size, size=size))
    for row in ids:  # unequal counts of labels expose a mean of means
        row[random.integers(len(row) // 2, len(row) + 1) :] = -1
    masked = engine.config.model.document_masking or engine.policy.conversations
    batch = make_batch(ids, SEPARATOR if masked else None)
    if engine.policy.conversations:
        # Prompts carry no loss, padding has position 0, and a microbatch may have no label at all.
        batch.labels[random.random(batch.labels.shape) < 0.5] = IGNORE
        batch.positions[ids[:, :-1] < 0] = 0
        if layout.microbatch < layout.global_batch:
            batch.labels[: layout.microbatch] = IGNORE
    return Batch(*(np.split(each, layout.data)[engine.world.data_rank] for each in batch))


def _expert_gradients_of_one_token(engine: Engine) -> dict[str, Tensor]:
    """Run a batch that repeats one token, so that all of it goes to the same few experts."""
    batch = _batch(engine, 3)
    engine.runner.train(batch._replace(inputs=np.full_like(batch.inputs, SEPARATOR + 1)))
    engine.optimizer.fill_gradients()
    stacks = (each for each in engine.optimizer.trainables if each.declared.role.experts)
    found = {each.name: each.parameter.grad for each in stacks if each.parameter.grad is not None}
    for parameter in engine.optimizer.parameters.values():
        parameter.grad = None
    return found


def _validate(engine: Engine) -> Tensor:
    fields = (np.split(each, engine.world.layout.accumulation) for each in _batch(engine, 0))
    shares = [engine.runner.evaluate(Batch(*each)) for each in zip(*fields, strict=True)]
    loss, tokens = engine.world.sum(torch.stack(shares).sum(0))
    return loss / tokens


def plain_config(
    config: Config, world_size: int, device: torch.device, shape: Shape | None = None
) -> Config:
    """Return the same job with nothing that shards, recomputes or compiles.

    Float8's scales depend on how a batch is split, so it accumulates the layout's microbatches.
    """
    shape = shape or model_shape(config.model)
    layout = resolve_layout(config, shape, world_size)
    masked = config.model.document_masking or bool(model_inventory(config.model, shape).windows)
    return config.model_copy(update={"parallelism": Parallelism()}).replace(
        {
            "training.global_batch_size": layout.global_batch,
            "training.local_batch_size": layout.microbatch,
            "training.gather_once_per_step": False,
            "training.enable_cpu_offload": False,
            "activation_checkpoint.mode": "none",
            "compile.enable": masked and device.type == "cuda",  # a GPU's mask needs it
            "float8.enable_fsdp_float8_all_gather": False,
            "float8.precompute_float8_dynamic_scale_for_fsdp": False,
        }
    )
