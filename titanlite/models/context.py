"""What attention needs to know about one batch: the rotary tables, the masks and the kernel.

The decoder makes one `Context` for each forward pass, and hands it to every block.
"""

import functools
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from titanlite.config import Shape
from titanlite.models.balancing import Balancing
from titanlite.models.rope import rope_tables

Mask = Tensor | BlockMask | None

# The kernels that torch may choose from, the preferred one first. float32 needs the last two.
_GENERAL = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
BACKENDS = {
    "cudnn": [SDPBackend.CUDNN_ATTENTION],
    "flash": [SDPBackend.FLASH_ATTENTION],
    "prefer cudnn": [SDPBackend.CUDNN_ATTENTION, *_GENERAL],
    "prefer flash": _GENERAL,
}


class Context:
    """The part of a batch that every block shares.

    `cos` and `sin` are the rotary tables, [batch, seq, 1, head_dim / 2]. `mask` is None for plain
    causal attention. Under document masking it is a boolean [batch, 1, seq, seq] on a CPU, and a
    BlockMask on a GPU. `attend` applies it, so a block seldom needs to read it.
    """

    backend = "prefer flash"  # a key of BACKENDS
    balancing: Balancing | None = None  # while a model with experts is trained

    def __init__(
        self, shape: Shape, positions: Tensor, mask: Mask = None, windows: Iterable[int] = ()
    ) -> None:
        self.cos, self.sin = rope_tables(shape, positions)
        self.positions, self.mask = positions, mask
        # These are built once here, and not in each of the layers that use them.
        self.window_masks = {window: self._narrowed(window) for window in windows}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        """Attend causally, over tensors of [batch, heads, seq, head_dim].

        With a `window`, a token sees at most that many tokens, itself included.
        """
        mask, grouped = self.mask, q.shape[1] != k.shape[1]
        if window is not None:
            prepared = window in self.window_masks
            mask = self.window_masks[window] if prepared else self._narrowed(window)
        if isinstance(mask, BlockMask):
            return flex_attention(q, k, v, block_mask=mask, enable_gqa=grouped)  # type: ignore[return-value]
        with sdpa_kernel(BACKENDS[self.backend], set_priority=True):
            return F.scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None, enable_gqa=grouped
            )

    def _narrowed(self, window: int) -> Mask:
        """Return the batch's mask, with each token's reach cut to the window."""
        positions = self.positions
        if window >= positions.shape[1]:
            return self.mask
        reach = torch.full_like(positions, window - 1)
        if self.mask is not None:
            reach = reach.minimum(positions)
        return reach_mask(reach, sparse=positions.is_cuda)


def reach_mask(reach: Tensor, *, sparse: bool) -> Tensor | BlockMask:
    """Let each token see itself and the `reach[row, token]` tokens before it.

    With positions as the reach, this masks documents. No shape depends on their lengths.
    """
    batch, seq = reach.shape
    reach = reach.contiguous()

    def visible(row: Tensor, head: Tensor | None, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key <= reach[row, query])

    if sparse:
        build = create_block_mask if torch.compiler.is_compiling() else _compiled_block_mask()
        return build(visible, batch, None, seq, seq, device=reach.device)
    rows, tokens = (torch.arange(n, device=reach.device) for n in (batch, seq))
    return visible(rows[:, None, None, None], None, tokens[:, None], tokens)


@functools.cache
def _compiled_block_mask() -> Callable[..., BlockMask]:
    # Uncompiled, it builds the dense mask first.
    return torch.compile(create_block_mask, dynamic=False)
