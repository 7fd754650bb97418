"""One decoder for Llama and Qwen. It knows nothing of parallelism; parallel/ shards it from outside."""

from titanlite.models.create import create_model
from titanlite.models.decoder import Block, Decoder
from titanlite.models.head import IGNORE

__all__ = ["IGNORE", "Block", "Decoder", "create_model"]
