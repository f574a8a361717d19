import numpy as np
import pandas as pd
import pytest
import torch

from manifoldnn import Euclidean, Lorentz, Product, Sphere
from manifoldnn.data import DataError
from manifoldnn.registry import GEOMETRIES
from manifoldnn.tasks import ModelFileError, NodeEmbeddings
from tests.embedding.graphs import Doubled, compute_all_distances


@pytest.mark.parametrize("top", [3, 100])
def test_nearest_neighbors_match_brute_force(tree_embeddings, top):
    ids = tree_embeddings.ids.tolist()
    distances = compute_all_distances(tree_embeddings.geometry, tree_embeddings.points)
    expected = [
        (ids[query], ids[other], pytest.approx(distances[query][other]))
        for query in (7, 0, 7)
        for other in sorted(set(range(60)) - {query}, key=distances[query].__getitem__)[:top]
    ]
    table = tree_embeddings.find_nearest(["node 7", "node 0", "node 7"], top=top)
    assert list(table.columns) == ["id", "neighbor", "distance"]
    assert list(table.itertuples(index=False, name=None)) == expected


def test_single_id_is_one_query_and_an_unknown_id_is_named():
    embeddings = NodeEmbeddings(torch.arange(10, 13), torch.tensor([[0.0], [1], [3]]), Euclidean())
    for query in "12", 12, [12], torch.tensor(12), torch.tensor([12]):
        assert embeddings.find_nearest(query)["neighbor"].tolist() == ["11", "10"]
    with pytest.raises(DataError, match="'13' is not one of"):
        embeddings.find_nearest([10, 13])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_saved_embeddings_load_with_their_learned_curvature(tmp_path, dtype):
    geometry = Product(Lorentz(learnable=True), Sphere(c=0.3), split=(1, 3)).to(dtype)
    torch.nn.init.constant_(next(geometry.parameters()), 0.7)
    points = geometry.exp0(torch.randn(3, 8, dtype=dtype)).detach()
    edge_index = torch.tensor([[1, 2], [0, 0]])
    saved = NodeEmbeddings(
        ["007", "é", ""], points, geometry, {"map": 0.5}, edge_index, "hierarchy"
    )
    saved.save(tmp_path / "file")
    loaded = NodeEmbeddings.load(tmp_path / "file")
    assert loaded.points.equal(points) and loaded.edge_index.equal(edge_index)
    assert (loaded.scores, loaded.objective) == ({"map": 0.5}, "hierarchy")
    assert loaded.geometry.factors[0].c == geometry.factors[0].c
    pd.testing.assert_frame_equal(loaded.find_nearest("007"), saved.find_nearest("007"))
    with pytest.raises(FileExistsError):
        saved.save(tmp_path / "file")


def test_custom_geometry_saves_and_loads_only_while_registered(tmp_path, monkeypatch):
    embeddings = NodeEmbeddings(["a", "b"], torch.eye(2), Doubled())
    with pytest.raises(ValueError, match="register_geometry"):
        embeddings.save(tmp_path / "file")
    with monkeypatch.context() as patch:
        patch.setitem(GEOMETRIES, "doubled", Doubled)
        embeddings.save(tmp_path / "file")
        assert type(NodeEmbeddings.load(tmp_path / "file").geometry) is Doubled
    with pytest.raises(ModelFileError, match="--plugin"):
        NodeEmbeddings.load(tmp_path / "file")


def test_damaged_file_is_rejected(tree_embeddings, tmp_path):
    tree_embeddings.save(path := tmp_path / "file")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(ModelFileError, match="damaged"):
        NodeEmbeddings.load(path)


def test_exported_tables_have_exact_points_and_ids_that_stay_text(tmp_path):
    points = torch.randn(2, 2, dtype=torch.float64)
    embeddings = NodeEmbeddings(["=1+1", "007"], points, Euclidean())
    embeddings.save(tmp_path / "points.csv")
    embeddings.save(tmp_path / "points.parquet")
    csv = pd.read_csv(tmp_path / "points.csv", dtype={"id": str})
    parquet = pd.read_parquet(tmp_path / "points.parquet")
    assert (csv["id"].tolist(), parquet["id"].tolist()) == (["'=1+1", "007"], ["=1+1", "007"])
    for table in csv, parquet:
        np.testing.assert_array_equal(table[["x0", "x1"]], points)
    with pytest.raises(ModelFileError, match="exported table"):
        NodeEmbeddings.load(tmp_path / "points.csv")


@pytest.mark.parametrize(("ids", "message"), [(["a", "a"], "distinct"), (["a"], "one row")])
def test_ids_must_identify_the_rows(ids, message):
    with pytest.raises(ValueError, match=message):
        NodeEmbeddings(ids, torch.eye(2), Euclidean())
