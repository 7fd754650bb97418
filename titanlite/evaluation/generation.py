"""Sampling text with a KV cache: from a whole model in one process, or from a sharded one during training."""

import contextlib
from collections.abc import Callable, Collection

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel
from torch.nn.utils import parametrize

from titanlite.build import Engine, compute_dtype
from titanlite.config import Config, Shape
from titanlite.config.schema import Model
from titanlite.data import Tokenizer
from titanlite.huggingface.pretrained import Pretrained
from titanlite.models import Decoder, create_model
from titanlite.models.context import BACKENDS, Context
from titanlite.parallel.layout import stage_layers, stage_ranks
from titanlite.parallel.weights import materialize
from titanlite.parallel.world import local_device
from titanlite.shims.tensors import whole

SAMPLE_TEMPERATURE = 0.8
SAMPLE_TOKENS = 64
KEPT_PARAMETERS = 100_000_000  # a model this small is gathered once for all its samples' tokens


class _Cache(Context):
    """One block's keys and values so far. It is given the whole prompt first, and then one token at a time."""

    def __init__(self) -> None:
        self.past: tuple[Tensor, Tensor] | None = None

    def replace_context(
        self, block: nn.Module, inputs: tuple[Tensor, Context]
    ) -> tuple[Tensor, Context]:
        x, context = inputs
        self.cos, self.sin = context.cos, context.sin
        return x, self

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        assert window is None
        if self.past is not None:
            k, v = torch.cat([self.past[0], k], dim=2), torch.cat([self.past[1], v], dim=2)
        causal, self.past = self.past is None, (k, v)
        with sdpa_kernel(BACKENDS["prefer flash"]):  # cuDNN would build a new plan for every length
            return nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=causal, enable_gqa=True
            )


def _is_cacheable(settings: Model) -> bool:
    """A user's own layers may look back at earlier tokens outside attention, so they see the whole text each time."""
    return not settings.block and not settings.converters


def sampling_model(
    settings: Model, shape: Shape, dtype: torch.dtype, rows: int = 1, layers: range | None = None
) -> Decoder:
    """On the meta device. It serves one call of `sample`, and gives the logits of each row's last token alone."""
    model = create_model(
        settings.model_copy(update={"document_masking": False}), shape, layers, dtype
    ).eval()
    if _is_cacheable(settings):
        for block in model.layers.values():
            block.register_forward_pre_hook(_Cache().replace_context)
    if model.head is not None:
        model.head.register_forward_pre_hook(
            lambda _, inputs: (inputs[0].unflatten(0, (rows, -1))[:, -1], None)
        )
    return model


def prompt_ids(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """As a document began in training: after BOS, or else after the EOS of the one before."""
    return tokenizer.start_ids + tokenizer.encode(prompt) or [tokenizer.eos_id]


def choose(logits: Tensor, temperature: float, generator: torch.Generator) -> Tensor:
    if temperature == 0:
        return logits.argmax(1)
    shifted = logits.double() - logits.amax(1, keepdim=True)  # or a tiny temperature would overflow
    return torch.multinomial((shifted / temperature).softmax(1), 1, generator=generator)[:, 0]


@torch.no_grad()
def sample(
    forward: Callable[[Tensor, Tensor], Tensor],
    pick: Callable[[Tensor, Tensor], Tensor],
    settings: Model,
    ids: Tensor,
    limit: int,
    stop_ids: Collection[int],
) -> list[list[int]]:
    """The new tokens of each row of `ids`, up to a stop id. `pick` takes the logits and the ids so far."""
    start, seen, stops = (
        ids.shape[1],
        0,
        torch.tensor(list(stop_ids), dtype=ids.dtype, device=ids.device),
    )
    for _ in range(limit):
        positions = torch.arange(seen, ids.shape[1], device=ids.device).expand(len(ids), -1)
        logits = forward(ids[:, seen:], positions)
        seen = ids.shape[1] if _is_cacheable(settings) else 0
        ids = torch.cat([ids, pick(logits, ids)[:, None]], dim=1)
        if torch.isin(ids[:, start:], stops).any(1).all():
            break
    return [
        row[running].tolist()
        for row in ids[:, start:]
        for running in [torch.isin(row, stops).cumsum(0) == 0]
    ]


def as_text(tokenizer: Tokenizer, ids: list[int]) -> str:
    """Without what `prompt_ids` put in front."""
    return tokenizer.decode(ids[1:] if ids[0] in (tokenizer.bos_id, tokenizer.eos_id) else ids)


def generate(
    source: Pretrained,
    settings: Model,
    tokenizer: Tokenizer,
    prompt: str,
    temperature: float,
    limit: int,
    seed: int,
) -> str:
    """The prompt and its continuation. A Hugging Face model starts, stops and shuns repeats as its files say."""
    device = local_device()
    dtype = compute_dtype(Config(), device)
    model = sampling_model(settings, source.shape, dtype).to(dtype)
    materialize(model, device)
    source.load_weights(dict(model.named_parameters()))
    start = prompt_ids(tokenizer, prompt)
    stop = source.generation.get("eos_token_id")
    stop_ids = stop if isinstance(stop, list) else [tokenizer.eos_id if stop is None else stop]
    penalty, generator = (
        source.generation.get("repetition_penalty") or 1,
        torch.Generator(device).manual_seed(seed),
    )

    def pick(logits: Tensor, ids: Tensor) -> Tensor:
        used = logits.float().gather(1, ids)
        logits = logits.float().scatter(
            1, ids, torch.where(used < 0, used * penalty, used / penalty)
        )
        return choose(logits, temperature, generator)

    [new] = sample(model, pick, settings, torch.tensor([start], device=device), limit, stop_ids)
    return as_text(tokenizer, start + new)


class _Gathered(nn.Module):
    """Stands in for a parameter, and gathers it from the training ranks whenever a layer reads it."""

    def __init__(self, shard: Tensor, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.gather = lambda: whole(shard.to(device, dtype))

    def forward(self, placeholder: Tensor) -> Tensor:
        return self.gather()


def sample_texts(engine: Engine, tokenizer: Tokenizer, prompt: str, count: int) -> list[str]:
    """A collective; every rank gets the same texts.

    Each rank runs an unsharded copy of its stages that holds one weight at a time. That serves every layout alike,
    and leaves the compiled, float8 training model untouched. It costs one gather of the weights for each token.
    """
    config, shape, world = engine.config, engine.shape, engine.world
    weights, dtype, owners = engine.weights(), engine.parts[0].compute_dtype, stage_ranks(config)
    stages: list[Decoder | None] = []
    for layers, owner in zip(stage_layers(config, shape), owners, strict=True):
        stage = (
            sampling_model(config.model, shape, dtype, count, layers)
            if owner == world.pipeline_rank
            else None
        )
        if stage is not None:
            names = {
                id(each): name for name, each in stage.named_parameters()
            }  # a tied weight has one name
            for path, each in list(stage.named_parameters(remove_duplicate=False)):
                module, _, key = path.rpartition(".")
                gathered = _Gathered(weights[names[id(each)]], world.device, dtype)
                parametrize.register_parametrization(
                    stage.get_submodule(module), key, gathered, unsafe=True
                )
        stages.append(stage)

    def forward(x: Tensor, positions: Tensor) -> Tensor:
        for index, (stage, owner) in enumerate(zip(stages, owners, strict=True), 1):
            size = (
                (count, shape.vocab_size)
                if index == len(stages)
                else (positions.numel(), shape.dim)
            )
            x = x.new_empty(size, dtype=dtype) if stage is None else stage(x, positions)
            if len(stages) > 1:
                dist.broadcast(x, group=world.axis("pipeline").get_group(), group_src=owner)
        return x

    def pick(logits: Tensor, ids: Tensor) -> Tensor:
        # Ranks whose rounding differs must still agree, or one would stop before the others.
        return world.max(choose(logits[:, : tokenizer.vocab_size], SAMPLE_TEMPERATURE, generator))

    start, generator = (
        prompt_ids(tokenizer, prompt),
        torch.Generator(world.device).manual_seed(config.debug.seed),
    )
    ids = torch.tensor([start] * count, device=world.device)
    with parametrize.cached() if shape.parameters <= KEPT_PARAMETERS else contextlib.nullcontext():
        rows = sample(forward, pick, config.model, ids, SAMPLE_TOKENS, [tokenizer.eos_id])
    return [as_text(tokenizer, start + row) for row in rows]
