"""The files and commands of docs/extending.md, from a plug-in file to a plot in a new process."""

import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from manifoldnn import Lorentz
from manifoldnn.cli import main
from manifoldnn.models import GNN
from manifoldnn.registry import GEOMETRIES, load_plugin
from manifoldnn.testing import check_geometry
from tests.parameters import make_edge_case_graph, perturb_parameters

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
PLUGINS = [("klein.py", "klein"), ("radial_klein.py", "radial-klein")]


@pytest.fixture(autouse=True)
def tutorial_directory(tmp_path, monkeypatch, isolated_registry):
    """Writes each titled block of the page to its file, in the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name in "klein", "radial_klein":
        monkeypatch.delitem(sys.modules, name, raising=False)
        GEOMETRIES.pop(name.replace("_", "-"), None)
    for name, text in re.findall(r'^```\w+ title="(.+?)"\n(.*?)^```', PAGE, re.M | re.S):
        if include := re.fullmatch(r'--8<-- "(.+)"\n', text):
            text = (ROOT / include[1]).read_text(encoding="utf-8")
        Path(name).write_text(text, encoding="utf-8")


@pytest.mark.parametrize(("file_name", "name"), PLUGINS)
def test_klein_fits_in_30_lines_and_passes_the_kit(file_name, name):
    load_plugin(file_name)
    assert len(Path(file_name).read_text(encoding="utf-8").splitlines()) <= 30
    check_geometry(GEOMETRIES[name](c=0.5), max_examples=3)


@pytest.mark.parametrize(("file_name", "name"), PLUGINS)
def test_klein_network_equals_the_isometric_lorentz_network(file_name, name):
    load_plugin(file_name)
    x, graph = torch.randn(9, 3, dtype=torch.float64), make_edge_case_graph()
    expected, actual = (
        GNN(3, 5, 2, 2, conv="graph", geometry=cls(c=2.0)).double()
        for cls in (Lorentz, GEOMETRIES[name])
    )
    actual.load_state_dict(dict(perturb_parameters(expected).named_parameters()), strict=False)
    assert_close(actual(x, graph), expected(x, graph))
    klein, lorentz = (m.out_geometry.dist(*m.embed(x, graph)[:2]) for m in (actual, expected))
    assert_close(klein, lorentz)


def test_commands_compare_and_train_and_a_new_process_plots(capsys):
    compare, train, plot = map(shlex.split, re.findall(r"^manifoldnn (.+)", PAGE, re.M))
    assert main(compare) == 0
    assert "klein" in capsys.readouterr().out
    assert main(train) == 0
    del GEOMETRIES["klein"]
    assert main(["predict", "klein.model", "karate", "--out", "classes.csv"]) == 1
    assert re.search(r"'klein'.*--plugin", capsys.readouterr().err)
    subprocess.run([sys.executable, "-m", "manifoldnn", *plot], check=True)
    assert Path("klein.png").read_bytes().startswith(b"\x89PNG")


def test_python_scripts_run():
    runpy.run_path("test_klein.py")["test_klein"]()
    assert repr(runpy.run_path("train_klein.py")["model"].geometry) == "Klein(c=2.0)"
    assert Path("product.png").read_bytes().startswith(b"\x89PNG")


def test_entry_points_name_the_registered_classes():
    project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
    targets = project["entry-points"]["manifoldnn.geometries"]
    assert list(targets) == [name for _, name in PLUGINS]
    for name, target in targets.items():
        assert EntryPoint(name, target, "").load() is GEOMETRIES[name]
