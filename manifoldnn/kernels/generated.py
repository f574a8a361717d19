"""Generated source files, from which numba and Triton compile and cache machine code."""

import hashlib
import importlib.util
import os
import sys
import tempfile
from functools import cache
from pathlib import Path
from types import ModuleType

from platformdirs import user_cache_path


@cache
def _hash_kernel_sources() -> bytes:
    paths = sorted(Path(__file__).parent.glob("numba_backend/**/*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


@cache
def _get_directory() -> Path:
    root = os.environ.get("NUMBA_CACHE_DIR") or user_cache_path("manifoldnn")
    directory = Path(root, "generated")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return Path(tempfile.mkdtemp(prefix="manifoldnn-"))
    return directory


def import_source(source: str) -> ModuleType:
    """Import `source` from a file in the cache directory.

    numba invalidates machine code only when the compiled function's own file changes. The file's
    name is therefore a hash of `source` and of every kernel that it may call.
    """
    content = source.encode()
    name = "manifoldnn_" + hashlib.sha256(_hash_kernel_sources() + content).hexdigest()[:32]
    if name in sys.modules:
        return sys.modules[name]
    path = _get_directory() / f"{name}.py"
    if not path.exists() or path.read_bytes() != content:
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(content)
        Path(file.name).replace(path)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return sys.modules.setdefault(name, module)
