import sys

import pytest

from manifoldnn.registry import CONVS, GEOMETRIES


@pytest.fixture
def isolated_registry(monkeypatch, tmp_path):
    """Undoes a test's registrations, and its imports from `tmp_path`."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    for registry in GEOMETRIES, CONVS:
        monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
