"""Inductor without its code generation: the same passes and partitioner, then the graph is interpreted.

That takes seconds where a build takes minutes, and it shows the graphs that a GPU would be given.
"""

import contextlib
from functools import partial
from unittest import mock

import torch
from torch._inductor import compile_fx
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.virtualized import V


@contextlib.contextmanager
def interpreted():
    """Yields the list of graphs compiled, each marked with `is_backward`."""
    graphs = []

    def interpret(module, inputs, is_backward=False, **_):
        view_to_reshape(module)
        with V.set_fake_mode(compile_fx.fake_tensor_prop(module, inputs)):
            compile_fx._recursive_post_grad_passes(module, is_inference=False)
        module.recompile()
        module.is_backward = is_backward
        graphs.append(module)

        def run(arguments):
            return module(*arguments)

        run._boxed_call = True
        return run

    torch.compiler.reset()
    with (
        mock.patch.object(
            compile_fx, "compile_fx", partial(_with_inner, compile_fx.compile_fx, interpret)
        ),
        torch._inductor.config.patch(fx_graph_cache=False, layout_optimization=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield graphs


def _with_inner(original, interpret, *arguments, **options):
    if len(arguments) < 3:  # it calls itself, passing the inner compiler on
        options.setdefault("inner_compile", interpret)
    return original(*arguments, **options)


def calls(graph, *names):
    """The nodes whose operator has one of these names, such as mm."""
    return [node for node in graph.graph.nodes if getattr(node.target, "_opname", None) in names]
