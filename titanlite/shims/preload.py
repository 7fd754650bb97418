"""Imported once by the server that ranks are forked from. torch would import these lazily, on every rank."""

import torch._dynamo
import torch._inductor.compile_fx
import torch.distributed.fsdp
import torch.distributed.pipelining  # noqa: F401
