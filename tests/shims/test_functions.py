"""On torch 2.11, these gradients are zero without `as_output`."""

import pytest
import torch

from titanlite.shims.functions import as_output


@pytest.mark.parametrize("double", [lambda x: (2 * x).to(x.dtype), lambda x: x.clone().mul_(2)])
def test_a_compiled_function_keeps_its_gradient(double):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return as_output(double(x))

        @staticmethod
        def backward(ctx, upstream):
            return 2 * upstream

    x = torch.ones(2, requires_grad=True)
    torch.compile(lambda x: Double.apply(x).sum(), backend="aot_eager", fullgraph=True)(
        x
    ).backward()
    assert x.grad.tolist() == [2, 2]
