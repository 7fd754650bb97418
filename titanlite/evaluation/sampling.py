"""Samples tokens by running the blocks of training, with a KV cache in their attention's context.

The cache lets each step feed the model one token. That is right only if tokens meet nowhere but in
`Context.attend`, which holds for the stock block. A user's own block or converter may look back in
other ways, such as a convolution, and no trial could rule that out. Such a model is given the whole
text at every step, which is slower and always right.
"""

import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from titanlite.config import Shape
from titanlite.config.model import Model
from titanlite.models import Decoder
from titanlite.models.context import BACKENDS, Context

Cache = dict[int, tuple[Tensor, Tensor]]  # each block's keys and values so far


class SamplingContext(Context):
    """Lets the tokens of one forward pass attend to those of the earlier passes too."""

    def __init__(self, cache: Cache | None, shape: Shape, positions: Tensor, *masks: Any) -> None:
        super().__init__(shape, positions)  # a sample is one document, so it needs no mask
        self._cache, self._block_numbers = cache, itertools.count()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        if self._cache is not None:  # each block calls this once, and in the same order each time
            number = next(self._block_numbers)
            if earlier := self._cache.get(number):
                k, v = torch.cat([earlier[0], k], dim=2), torch.cat([earlier[1], v], dim=2)
            kept = slice(-window if window else None, None)
            self._cache[number] = k[:, :, kept], v[:, :, kept]
        queries, keys, mask = q.shape[2], k.shape[2], None
        if window and keys > window:
            places = torch.arange(keys, device=q.device)
            distances = places[-queries:, None] - places
            mask = (distances >= 0) & (distances < window)
        # The queries are the whole text, or else its last token, which sees every key.
        causal = mask is None and queries == keys
        with sdpa_kernel(BACKENDS["prefer flash"]):  # cuDNN would plan anew for every length
            return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True)


def prepare(model: Decoder, settings: Model, rows: int) -> None:
    """Make a model serve one call of `sample`, and give the logits of each row's last token."""
    model.eval()
    model.document_masking = False
    model.context_type = functools.partial(SamplingContext, None if settings.custom else {})
    if model.head is not None:
        model.head.register_forward_pre_hook(
            lambda _, inputs: (inputs[0].unflatten(0, (rows, -1))[:, -1], None)
        )


def choose(logits: Tensor, temperature: float, generator: torch.Generator) -> Tensor:
    """Draw one id for each row of logits."""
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
    """Return up to `limit` new tokens for each row of `ids`, ending before a stop id.

    `forward` runs a prepared model on ids and positions. `pick` chooses the next ids, from the
    logits and the ids so far.
    """
    start, cached = ids.shape[1], 0
    stops = torch.tensor(list(stop_ids), dtype=ids.dtype, device=ids.device)
    for _ in range(limit):
        positions = torch.arange(cached, ids.shape[1], device=ids.device).expand(len(ids), -1)
        logits = forward(ids[:, cached:], positions)
        cached = 0 if settings.custom else ids.shape[1]
        ids = torch.cat([ids, pick(logits, ids)[:, None]], dim=1)
        if torch.isin(ids[:, start:], stops).any(1).all():
            break
    return [row[torch.isin(row, stops).cumsum(0) == 0].tolist() for row in ids[:, start:]]
