"""A converter that leaves experts, and with them whole ranks, without any token."""

import torch

from titanlite.models import Mixture


def starve_experts(model):
    """No token chooses the upper half of the experts, nor expert 1."""
    for module in model.modules():
        if isinstance(module, Mixture):
            module.router.register_forward_hook(_starve)


def _starve(router, inputs, logits):
    experts = torch.arange(logits.shape[1], device=logits.device)
    return logits - 30 * ((experts == 1) | (experts >= len(experts) // 2))
