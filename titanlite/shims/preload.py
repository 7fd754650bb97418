"""Imported once by the server that ranks are forked from. torch would import these lazily, on every rank."""

import importlib
import os

# On 2.11 importing inductor asks whether there is a GPU. Asking CUDA itself would bar every forked rank from it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
for name in ("_dynamo", "_inductor.compile_fx", "distributed.fsdp", "distributed.pipelining"):
    importlib.import_module(f"torch.{name}")
