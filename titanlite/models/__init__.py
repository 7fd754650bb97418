"""One decoder for Llama and Qwen. It knows nothing of parallelism; parallel/ shards it from outside."""

from titanlite.models.attention import Context
from titanlite.models.create import create_model
from titanlite.models.decoder import Block, Decoder
from titanlite.models.head import IGNORE
from titanlite.models.layers import Linear, RMSNorm

__all__ = ["IGNORE", "Block", "Context", "Decoder", "Linear", "RMSNorm", "create_model"]
