"""Runs a network's step or forward pass as a CUDA graph, where that changes only the cost."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from manifoldnn.geometry import Geometry
from manifoldnn.geometry.fusion.fast_path import has_hooks, is_user_defined
from manifoldnn.kernels.cuda_graph import CapturedFunction
from manifoldnn.kernels.device import get_device
from manifoldnn.tasks.definitions.batch import Batch


def _runs_user_code(module: nn.Module) -> bool:
    """Whether the module may read or write state that no check sees, such as a global variable."""
    if has_hooks(module):
        return True
    # A geometry's methods are pure: the fast paths already call them any number of times.
    functions = [type(module), *filter(callable, vars(module).values())]
    return not isinstance(module, Geometry) and any(map(is_user_defined, functions))


def capture_function(
    function: Callable[[Batch], Tensor], network: nn.Module
) -> CapturedFunction[Batch]:
    """Wrap a `function` that runs `network`. It stays eager if a replay would skip users' code."""
    captured = CapturedFunction(function, get_device(network))
    if any(map(_runs_user_code, network.modules())) or any(
        p._backward_hooks or p._post_accumulate_grad_hooks for p in network.parameters()
    ):
        captured.is_enabled = False
    return captured


@contextmanager
def replace_forward(network: nn.Module, forward: CapturedFunction[Batch]) -> Iterator[None]:
    """Make `network(batch)` call `forward` inside the block, if capture is enabled."""
    if not forward.is_enabled or "forward" in vars(network):
        yield
        return
    vars(network)["forward"] = forward
    try:
        yield
    finally:
        del vars(network)["forward"]
