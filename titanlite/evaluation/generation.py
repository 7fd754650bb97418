"""Continues or answers a prompt, with a whole model or with a sharded one during training."""

import contextlib
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import parametrize

from titanlite.build import Engine, compute_dtype
from titanlite.config import Config
from titanlite.config.model import Model
from titanlite.data import Tokenizer
from titanlite.data.chat import ChatEncoder
from titanlite.data.chat_rows import Message
from titanlite.data.chat_template import find_templates, templates_in
from titanlite.errors import ConfigError
from titanlite.evaluation.sampling import choose, prepare, sample
from titanlite.huggingface.loading import build_model
from titanlite.huggingface.pretrained import Pretrained
from titanlite.models import Decoder, create_model
from titanlite.parallel.layout import stage_layers, stage_ranks
from titanlite.parallel.world import local_device
from titanlite.shims.tensors import whole

SAMPLE_TEMPERATURE = 0.8
SAMPLE_TOKENS = 64
KEPT_PARAMETERS = 100_000_000  # a model this small is gathered once for all its samples' tokens


def _prompt_ids(tokenizer: Tokenizer, prompt: str) -> tuple[list[int], list[int]]:
    """Return the ids that go before the prompt, as they did before a document, and its own.

    With neither a BOS nor a prompt, a text begins after the EOS of the document before it.
    """
    ids = tokenizer.encode(prompt)
    return tokenizer.start_ids or ([] if ids else [tokenizer.eos_id]), ids


def generate(
    source: Pretrained,
    settings: Model,
    tokenizer: Tokenizer,
    prompt: str,
    temperature: float,
    limit: int,
    seed: int,
) -> str:
    """Return the prompt and its continuation, by the model's stop ids and repetition penalty."""
    before, ids = _prompt_ids(tokenizer, prompt)
    stop_ids = source.generation.stop_ids or [tokenizer.eos_id]
    new = _new_ids(source, settings, before + ids, stop_ids, temperature, limit, seed)
    return tokenizer.decode(ids + new)


def answer(
    source: Pretrained,
    settings: Model,
    tokenizer: Tokenizer,
    messages: list[Message],
    temperature: float,
    limit: int,
    seed: int,
) -> str:
    """Return the assistant's next turn by the model's chat template, without its end marker."""
    if not tokenizer.model_templates and not templates_in(tokenizer.files):
        raise ConfigError(
            f"{source.name} has no chat template. Leave out --chat, or train it on conversations, "
            "or name a tokenizer that has a template with --tokenizer."
        )
    chat = ChatEncoder(tokenizer, *find_templates(tokenizer, None))
    ids, stop_ids = chat.prompt_ids(messages), source.generation.stop_ids or [tokenizer.eos_id]
    try:
        ends, end_texts = chat.stops()
    except ConfigError:  # a template that cannot be trained with leaves the model's own stop ids
        ends, end_texts = [], []

    def has_ended(new: list[int]) -> bool:
        return any(each in tokenizer.decode(new) for each in end_texts)

    new = _new_ids(source, settings, ids, stop_ids + ends, temperature, limit, seed, has_ended)
    text = tokenizer.decode(new)
    for each in end_texts:
        text = text.partition(each)[0]
    return text


def _new_ids(
    source: Pretrained,
    settings: Model,
    ids: list[int],
    stop_ids: list[int],
    temperature: float,
    limit: int,
    seed: int,
    has_ended: Callable[[list[int]], bool] = lambda new: False,
) -> list[int]:
    """Sample what follows the ids, up to a stop id or until `has_ended` says so of the new ones."""
    _check_fits(source, ids, limit)
    device, penalty = local_device(), source.generation.repetition_penalty
    model = build_model(source, settings, device, compute_dtype(Config(), device))
    prepare(model, settings, rows=1)
    generator = torch.Generator(device).manual_seed(seed)

    def pick(logits: Tensor, so_far: Tensor) -> Tensor:
        if has_ended(so_far[0, len(ids) :].tolist()):
            return so_far.new_tensor(stop_ids[:1])
        used = logits.float().gather(1, so_far)
        lowered = torch.where(used < 0, used * penalty, used / penalty)
        return choose(logits.float().scatter(1, so_far, lowered), temperature, generator)

    [new] = sample(model, pick, settings, torch.tensor([ids], device=device), limit, stop_ids)
    return new


def _check_fits(source: Pretrained, ids: list[int], limit: int) -> None:
    shape = source.shape
    if max(ids) >= shape.vocab_size:
        raise ConfigError(
            f"The prompt has the token id {max(ids)}, which the tokenizer knows and {source.name} "
            "has no row for. Leave that token out."
        )
    if shape.rope_type == "dynamic" and len(ids) + limit > shape.rope_original_length:
        raise ConfigError(
            f'{source.name} has rope_type = "dynamic", which is implemented up to its own length '
            f"of {shape.rope_original_length:,} tokens. Shorten the prompt or --max-new-tokens."
        )


class _Gathered(nn.Module):
    """Stands in for a parameter, and gathers it from the training ranks whenever it is read."""

    def __init__(self, shard: Tensor, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.gather = lambda: whole(shard.to(device, dtype))

    def forward(self, placeholder: Tensor) -> Tensor:
        return self.gather()


def _unsharded_stage(engine: Engine, layers: range, rows: int) -> Decoder:
    """Return a plain copy of a pipeline stage, which has no weights of its own."""
    settings, weights, dtype = engine.config.model, engine.weights(), engine.parts[0].compute_dtype
    stage = create_model(settings, engine.shape, layers, dtype)
    prepare(stage, settings, rows)
    names = {id(each): name for name, each in stage.named_parameters()}  # a tied weight has one
    for path, each in list(stage.named_parameters(remove_duplicate=False)):
        module, _, key = path.rpartition(".")
        name = names[id(each)]
        gathered = _Gathered(weights[name], engine.world.device, engine.forward_dtype(name))
        parametrize.register_parametrization(
            stage.get_submodule(module), key, gathered, unsafe=True
        )
    return stage


def sample_texts(engine: Engine, tokenizer: Tokenizer, prompt: str, count: int) -> list[str]:
    """Return `count` continuations of the prompt, the same on every rank. This is a collective.

    Each rank runs an unsharded copy of its stages that holds one weight at a time. That serves
    every layout alike, and leaves the compiled, float8 training model untouched. It costs one
    gather of the weights for each token.
    """
    config, shape, world = engine.config, engine.shape, engine.world
    dtype, owners = engine.parts[0].compute_dtype, stage_ranks(config)
    stages = [
        _unsharded_stage(engine, layers, count) if owner == world.pipeline_rank else None
        for layers, owner in zip(stage_layers(config, shape), owners, strict=True)
    ]
    generator = torch.Generator(world.device).manual_seed(config.debug.seed)

    def forward(x: Tensor, positions: Tensor) -> Tensor:
        for number, (stage, owner) in enumerate(zip(stages, owners, strict=True), 1):
            is_last = number == len(stages)
            size = (count, shape.vocab_size) if is_last else (positions.numel(), shape.dim)
            x = x.new_empty(size, dtype=dtype) if stage is None else stage(x, positions)
            if len(stages) > 1:
                dist.broadcast(x, group=world.axis("pipeline").get_group(), group_src=owner)
        return x

    def pick(logits: Tensor, so_far: Tensor) -> Tensor:
        # Ranks whose rounding differs must still agree, or one would stop before the others.
        return world.max(choose(logits[:, : tokenizer.vocab_size], SAMPLE_TEMPERATURE, generator))

    before, ids = _prompt_ids(tokenizer, prompt)
    start = torch.tensor([before + ids] * count, device=world.device)
    with parametrize.cached() if shape.parameters <= KEPT_PARAMETERS else contextlib.nullcontext():
        rows = sample(forward, pick, config.model, start, SAMPLE_TOKENS, [tokenizer.eos_id])
    return [tokenizer.decode(ids + row) for row in rows]
