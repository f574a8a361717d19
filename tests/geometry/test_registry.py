"""Names, plug-ins and the JSON form of geometries and templates."""

import copy
import json
import math
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg

from manifoldnn import (
    Euclidean,
    Geometry,
    Lorentz,
    Product,
    Sphere,
    nn,
    register_conv,
    register_geometry,
)
from manifoldnn.registry import CONVS, GEOMETRIES, UnknownNameError, load_plugin
from manifoldnn.serialization import from_json, to_json
from tests.geometry.scaled import Scaled

pytestmark = pytest.mark.usefixtures("isolated_registry")

PLUGIN_SOURCE = """
from manifoldnn import Euclidean, register_geometry

@register_geometry("flat")
class Flat(Euclidean):
    pass
"""


def round_trip(value):
    return from_json(json.loads(json.dumps(to_json(value), allow_nan=False)))


def install_distribution(directory, entry_points):
    metadata = directory / "example-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: example\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[manifoldnn.geometries]\n{entry_points}\n")
    sys.path.append(str(directory))
    del GEOMETRIES._entries


def test_registered_classes_appear_in_the_builtin_mappings():
    assert register_geometry("scaled")(Scaled) is Scaled
    register_conv("cheb")(pyg.ChebConv)
    assert dict(GEOMETRIES).items() >= {"scaled": Scaled, "lorentz": Lorentz}.items()
    assert (CONVS["cheb"], CONVS["gcn"]) == (pyg.ChebConv, nn.GCNConv)


def test_every_listed_geometry_can_be_built_without_arguments():
    assert all(isinstance(cls(), Geometry) for cls in GEOMETRIES.values())


def test_unknown_name_lists_the_names_and_the_plugin_option():
    with pytest.raises(KeyError, match=r"^Unknown geometry 'klien'.*lorentz.*--plugin"):
        GEOMETRIES["klien"]
    assert GEOMETRIES.get("klien") is None


@pytest.mark.parametrize(
    ("name", "cls", "error", "message"),
    [
        ("lorentz", Scaled, ValueError, "already registered"),
        ("product", Scaled, ValueError, "already registered"),
        ("auto", Scaled, ValueError, "other than 'auto'"),
        ("a,b", Scaled, ValueError, "identifier"),
        (Scaled, Scaled, TypeError, "must be a string"),
        ("scaled", Scaled(), TypeError, "subclass of Geometry"),
        ("scaled", nn.GCNConv, TypeError, "subclass of Geometry"),
    ],
)
def test_invalid_registration_raises_and_changes_nothing(name, cls, error, message):
    before = dict(GEOMETRIES)
    with pytest.raises(error, match=message):
        register_geometry(name)(cls)
    assert dict(GEOMETRIES) == before


def test_running_a_class_definition_again_replaces_it():
    def define_class():
        @register_geometry("flat")
        class Flat(Euclidean):
            pass

        return Flat

    define_class()
    assert define_class() is GEOMETRIES["flat"]


def test_nested_products_round_trip_and_keep_shared_factors():
    shared = Lorentz(2.0, learnable=True)
    original = [shared, Product(shared, Product([Sphere(c=0.5), Euclidean()]), split=(1, 2))]
    first, product = restored = round_trip(copy.deepcopy(original))
    assert repr(restored) == repr(original)
    assert first is product.factors[0] and first is not shared


def test_constructor_arguments_round_trip():
    register_geometry("scaled")(Scaled)
    options = {"limit": math.inf, "sizes": (1, [2]), "table": {1: None, "type": "geometry"}}
    restored = round_trip(Scaled(torch.tensor([0.1, 2.0]), count=np.int64(3), **options))
    assert torch.equal(restored.factor, torch.tensor([0.1, 2.0]))
    assert restored.options == {"count": 3, **options}


def test_templates_round_trip():
    assert round_trip(nn.SAGEConv) is nn.SAGEConv
    assert round_trip(partial(nn.GATConv, heads=3))(4, 5).heads == 3


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Scaled(), r'Scaled cannot be saved.*register_geometry\("scaled"\)'),
        (Product(Lorentz(), Scaled()), "Scaled cannot be saved"),
        (type("Subclass", (Lorentz,), {})(), "Subclass cannot be saved"),
        (pyg.ChebConv, "ChebConv cannot be saved.*register_conv"),
        (lambda *sizes: nn.GCNConv(*sizes), "no JSON form"),
        ({"act": torch.tanh}, "no JSON form"),
    ],
)
def test_unsavable_value_raises_with_the_cause(value, message):
    with pytest.raises(ValueError, match=message):
        to_json(value)


def test_loading_does_not_import_the_module_that_the_json_names(tmp_path):
    (tmp_path / "flat_plugin.py").write_text(PLUGIN_SOURCE)
    sys.path.append(str(tmp_path))
    data = {"type": "geometry", "name": "flat", "module": "flat_plugin", "args": [], "kwargs": {}}
    with pytest.raises(UnknownNameError, match="'flat_plugin'.*--plugin"):
        from_json(data)
    assert "flat_plugin" not in sys.modules
    load_plugin("flat_plugin")
    assert to_json(from_json(data)) == data


@pytest.mark.parametrize(
    "data",
    [
        {"type": "geometry", "name": "lorentz"},
        {"type": "geometry", "name": "lorentz", "args": [], "kwargs": {"radius": 1}},
        {"type": "reference", "index": 0},
        {"type": "tensor", "dtype": "load", "items": []},
        {"type": "dict", "items": [1]},
    ],
)
def test_malformed_json_raises_value_error(data):
    with pytest.raises(ValueError, match="JSON form|invalid arguments"):
        from_json(data)


@pytest.mark.parametrize("file_name", ["flat_plugin.py", "json.py", "my geometry.v2.py"])
def test_plugin_file_is_imported_once_and_shadows_no_module(tmp_path, file_name):
    (tmp_path / file_name).write_text(PLUGIN_SOURCE)
    module = load_plugin(tmp_path / file_name)
    assert load_plugin(str(tmp_path / file_name)) is module
    assert GEOMETRIES["flat"] is module.Flat
    assert sys.modules["json"] is json


def test_missing_plugin_is_distinguished_from_its_missing_import(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent.py"):
        load_plugin(tmp_path / "absent.py")
    with pytest.raises(ValueError, match="'absent.module' is not an importable module"):
        load_plugin("absent.module")
    (tmp_path / "broken_plugin.py").write_text("import absent_dependency")
    sys.path.append(str(tmp_path))
    with pytest.raises(ModuleNotFoundError, match="absent_dependency"):
        load_plugin("broken_plugin")


@pytest.mark.parametrize("is_decorated", [True, False])
def test_entry_point_is_imported_on_first_lookup(tmp_path, is_decorated):
    source = PLUGIN_SOURCE if is_decorated else PLUGIN_SOURCE.replace("@", "#")
    (tmp_path / "flat_plugin.py").write_text(source)
    install_distribution(tmp_path, "flat = flat_plugin:Flat\nbroken = absent_module:Broken")
    assert "flat" in GEOMETRIES and to_json(Lorentz())["name"] == "lorentz"
    assert "flat_plugin" not in sys.modules
    assert type(round_trip(GEOMETRIES["flat"]())) is sys.modules["flat_plugin"].Flat


def test_listing_names_does_not_import_torch():
    program = "import sys, manifoldnn.registry as r; print(*r.GEOMETRIES, 'torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.startswith("euclidean") and result.stdout.endswith("False\n")
