"""Compiles the Triton kernels without a GPU. It is a script, since tests run the interpreter."""

import re
from unittest.mock import patch

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from manifoldnn import Adjacency, Lorentz, use_backend
from manifoldnn.geometry.fusion.sums import sum_gated
from manifoldnn.kernels.triton_backend.backend import TritonBackend
from manifoldnn.kernels.triton_backend.launch import Kernel


def compile_kernel(kernel, program_count, tile, pointers, scalars, constants):
    arguments = zip(
        kernel.function.params, (*pointers, *scalars, *constants, *tile[:3]), strict=True
    )
    signature, values = {}, {}
    for parameter, value in arguments:
        if parameter.is_constexpr or value is None:
            signature[parameter.name], values[parameter.name] = "constexpr", value
        else:
            signature[parameter.name] = parameter.annotation_type or mangle_type(value)
    for architecture in 80, 90:
        compiled = triton.compile(
            ASTSource(kernel.function, signature, values),
            GPUTarget("cuda", architecture, 32),
            {"num_warps": tile.warp_count, **kernel.options},
        )
        assert compiled.asm["cubin"] and not re.search(r"(atom|red)\.\S*add", compiled.asm["ptx"])
        print(compiled.name, f"sm_{architecture}")


def launch_kernels():
    """Reach both passes over the edges, gates, dots, and row maps with a fixed and a learned c."""
    graph = Adjacency(torch.randint(9, (2, 2000)), num_nodes=9)
    x, bias = torch.ones(9, 9, requires_grad=True), torch.ones(8, requires_grad=True)
    output = Lorentz(learnable=True).ending(bias, relu=True)
    output.aggregate_with(sum_gated, graph, (x, x), (x, x)).sum().backward()
    Adjacency(graph.edge_index[:, :9]).dots(x, x)
    Adjacency(graph.edge_index[:, :8], bias.detach()).additive_softmax(x, x, 0.2).sum().backward()
    Adjacency(graph.edge_index[:, :9]).softmax(x)
    Lorentz().dist(Lorentz().exp0(x), torch.ones(10)).sum().backward()


if __name__ == "__main__":
    with pytest.raises(RuntimeError, match="requires a CUDA device"), use_backend("triton"):
        pass
    with (
        patch.multiple(TritonBackend, __init__=lambda _: None, supports_device=lambda *_: True),
        patch.object(Kernel, "launch", compile_kernel),
        use_backend("triton"),
    ):
        launch_kernels()
