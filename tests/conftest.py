import os
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

# Triton reads the variable when it is imported, which importing PyG does.
_IS_TRITON_PRELOADED = "triton" in sys.modules and "TRITON_INTERPRET" not in os.environ
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from manifoldnn import use_backend  # noqa: E402


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data_root():
    """The directory of real graphs. It must be writable: PyG puts `processed/` beside `raw/`."""
    root = os.environ.get("MANIFOLDNN_DATA")
    if not root or not Path(root).is_dir():
        pytest.skip("needs real graphs: set MANIFOLDNN_DATA to a directory that holds them")
    return Path(root)


@pytest.fixture
def three_threads():
    """Splits each large loop into parts of unequal size."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(previous_count)


@pytest.fixture(params=["numba", "torch"] + ["cuda"] * torch.cuda.is_available())
def backend(request):
    """Runs a test on both CPU backends, and on the GPU's default one if there is a GPU."""
    with torch.device("cuda") if request.param == "cuda" else use_backend(request.param):
        yield


@pytest.fixture(params=["float64", "recompute all rows", "recompute far rows"])
def lorentz_route(request, monkeypatch):
    """Runs a test on each way in which `Lorentz` sums, which otherwise depends on the size."""
    if request.param != "float64":
        monkeypatch.setattr("manifoldnn.geometry.lorentz._MIN_TESTED_ENTRIES", 0)
    if request.param == "recompute far rows":
        monkeypatch.setattr("manifoldnn.geometry.lorentz._MIN_SELECTED_ENTRIES", 0)


@pytest.fixture
def triton_backend(monkeypatch):
    """Runs a test on the Triton backend: on the GPU if there is one, else in the interpreter."""
    pytest.importorskip("triton")
    if _IS_TRITON_PRELOADED and not torch.cuda.is_available():
        pytest.skip("Triton was imported before TRITON_INTERPRET was set")
    if not torch.cuda.is_available():
        from triton.language import standard
        from triton.runtime import interpreter

        # Most of the interpreter's time would go to overflow checks, and to patching the language
        # again at each nested call.
        options = interpreter.InterpreterOptions(sanitize_overflow=False)
        monkeypatch.setattr(interpreter.interpreter_builder, "options", options)
        interpreter._patch_lang(standard.sum.fn)
        monkeypatch.setattr(
            interpreter.InterpretedFunction, "__call__", lambda f, *a, **k: f.rewrite()(*a, **k)
        )
    with (
        use_backend("triton"),
        torch.device("cuda") if torch.cuda.is_available() else nullcontext(),
    ):
        yield


@pytest.fixture(params=["numba", "torch", "triton"])
def any_backend(request):
    """Runs a test of the conformance suite on each backend, on a device that it serves."""
    if request.param == "triton":
        yield request.getfixturevalue("triton_backend")
        return
    with use_backend(request.param):
        yield
