import csv
import sys

import pandas as pd
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from manifoldnn import Lorentz, Product, Sphere
from manifoldnn.tasks import TASKS, Model, ModelFileError, train
from manifoldnn.tasks.storage.atomic_write import atomic_write
from manifoldnn.tasks.storage.model_file import read_model_file, write_model_file
from manifoldnn.tasks.storage.tables import write_table

QUICK = {"epochs": 3, "hidden": 8, "search": False, "progress": False}


@pytest.fixture
def model_path(data, tmp_path):
    train(data, out=tmp_path / "model", **QUICK)
    return tmp_path / "model"


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def assert_round_trip(model, source, path):
    model.save(path)
    loaded = Model.load(path)
    assert loaded.predict(source).equals(model.predict(source))
    assert loaded.to_json() == model.to_json()
    return loaded


@pytest.mark.parametrize("task", TASKS)
def test_loaded_model_equals_saved_model(task, source, tmp_path):
    if task == "edge":
        source.num_nodes, source.x = 120, None
    model = train(source, task, geometry="lorentz", learn_curvature=True, **QUICK)
    loaded = assert_round_trip(model, source, tmp_path / "model")
    assert [c != pytest.approx(1) for c in loaded.curvatures.values()] == [True]


def test_geometry_objects_per_layer_are_saved_with_their_arguments(data, tmp_path):
    geometries = [Lorentz(c=0.25), Product(Lorentz(c=2.0, learnable=True), Sphere(c=0.5))]
    model = train(data, geometry=geometries, **QUICK)
    loaded = assert_round_trip(model, data, tmp_path / "model")
    fixed, sphere, learned = sorted(loaded.curvatures.values())
    assert (fixed, sphere) == (0.25, 0.5) and 0 < abs(learned - 2) < 0.5


def test_label_inputs_and_node_vectors_are_saved(data, tmp_path):
    model = train(data, label_inputs=True, node_vectors=True, **QUICK)
    assert_round_trip(model, data, tmp_path / "model")


def test_unregistered_geometry_trains_but_out_is_rejected_before_training(data, tmp_path):
    class Unregistered(Lorentz):
        pass

    with pytest.raises(ValueError, match="register_geometry"):
        train(data, geometry=Unregistered(), out=tmp_path / "model", **QUICK)
    model = train(data, geometry=Unregistered(), **QUICK)
    assert "Unregistered" in model._repr_html_()
    with pytest.raises(ValueError, match="register_geometry"):
        model.save(tmp_path / "model")
    assert not read_files(tmp_path)


def test_loading_does_not_import_the_module_that_a_file_names(model_path, monkeypatch):
    model_path.with_name("named_by_file.py").write_text("")
    monkeypatch.syspath_prepend(model_path.parent)
    content = read_model_file(model_path)
    call = {"type": "geometry", "name": "absent", "args": [], "kwargs": {}}
    content.description["settings"]["geometry"] = call | {"module": "named_by_file"}
    write_model_file(model_path, content, overwrite=True)
    with pytest.raises(ModelFileError, match="named_by_file.*--plugin"):
        Model.load(model_path)
    assert "named_by_file" not in sys.modules


@pytest.mark.parametrize("length", [0, 4, 100, -1])
def test_truncated_file_is_rejected(model_path, length):
    model_path.write_bytes(model_path.read_bytes()[:length])
    with pytest.raises(ModelFileError, match="model is truncated"):
        Model.load(model_path)


def test_checksum_covers_data_dtypes_shapes_and_version(model_path):
    content = model_path.read_bytes()
    for damaged in (
        content[:-3] + bytes([content[-3] ^ 1]) + content[-2:],
        content.replace(b'"F32"', b'"I32"', 1),
        content.replace(b"[3,8]", b"[8,3]", 1),
        content.replace(b'"format_version":"2"', b'"format_version":"1"'),
    ):
        model_path.write_bytes(damaged)
        with pytest.raises(ModelFileError, match="checksum"):
            Model.load(model_path)


def test_other_formats_are_named_in_the_error(model_path, tmp_path):
    with safe_open(model_path, "pt") as file:
        metadata = file.metadata() | {"format_version": "3"}
    save_file(load_file(model_path), tmp_path / "newer", metadata)
    save_file(load_file(model_path), tmp_path / "foreign")
    torch.save({"weight": torch.ones(3)}, tmp_path / "pickle")
    messages = {"newer": "version '3'", "foreign": "not a manifoldnn", "pickle": "not a saved"}
    for name, message in messages.items():
        with pytest.raises(ModelFileError, match=message):
            Model.load(tmp_path / name)


def test_existing_model_is_replaced_only_with_overwrite(model_path, data):
    content = model_path.read_bytes()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        train(data, out=model_path, seed=1, **QUICK)
    with pytest.raises(FileExistsError):
        Model.load(model_path).save(model_path)
    assert model_path.read_bytes() == content
    train(data, out=model_path, overwrite=True, seed=1, **QUICK)
    assert Model.load(model_path).settings.seed == 1


def test_failed_write_keeps_the_old_file_and_removes_the_temporary_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="disk full"), atomic_write(tmp_path / "file", True) as path:
        path.write_text("ne")
        raise OSError("disk full")
    assert read_files(tmp_path) == {"file": "old"}


def test_file_created_during_the_write_is_not_replaced(tmp_path):
    with pytest.raises(FileExistsError), atomic_write(tmp_path / "file") as path:
        path.write_text("first writer")
        (tmp_path / "file").write_text("second writer")
    assert read_files(tmp_path) == {"file": "second writer"}


@pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX permissions")
def test_replaced_private_file_stays_private(model_path):
    model_path.chmod(0o600)
    Model.load(model_path).save(model_path, overwrite=True)
    assert model_path.stat().st_mode & 0o777 == 0o600


FORMULAS = ["=1+1", "'=1+1", "''=1+1", "@alice", "+cmd", "-2+3", " =a", "\tb"]
PLAIN_TEXT = ["-10", "'-10", "+1.5", "a=b", "'tis", "007", "é,\r=x"]


def test_csv_escapes_formulas_and_keeps_ids_distinct(tmp_path):
    write_table(pd.DataFrame({"id": FORMULAS + PLAIN_TEXT, "=p": -0.5}), tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "'=p"]
    assert rows == [[cell, "-0.5"] for cell in [f"'{cell}" for cell in FORMULAS] + PLAIN_TEXT]


def test_parquet_keeps_ids_unchanged(tmp_path):
    write_table(pd.DataFrame({"id": FORMULAS + PLAIN_TEXT}), tmp_path / "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet")["id"].tolist() == FORMULAS + PLAIN_TEXT
