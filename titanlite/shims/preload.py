"""Imports the slow parts of torch once, in the server process from which ranks are forked.

Otherwise every rank would import them for itself.
"""

import importlib
import os

# On torch 2.11, importing inductor asks whether there is a GPU. If it asked CUDA itself, no forked
# rank could use CUDA afterwards.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
for name in ("_dynamo", "_inductor.compile_fx", "distributed.fsdp", "distributed.pipelining"):
    importlib.import_module(f"torch.{name}")
