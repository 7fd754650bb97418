"""One decoder for Llama and Qwen. It knows nothing of parallelism, which parallel/ adds.

The names exported here are public, and are what a user's own blocks are built from.
"""

from titanlite.config.roles import Role
from titanlite.config.shapes import IGNORE
from titanlite.models.attention import Attention
from titanlite.models.context import Context
from titanlite.models.create import create_model
from titanlite.models.decoder import Block, Decoder
from titanlite.models.feed_forward import FeedForward
from titanlite.models.layers import Linear, RMSNorm
from titanlite.models.mixture import Mixture

__all__ = [
    "IGNORE",
    "Attention",
    "Block",
    "Context",
    "Decoder",
    "FeedForward",
    "Linear",
    "Mixture",
    "RMSNorm",
    "Role",
    "create_model",
]
