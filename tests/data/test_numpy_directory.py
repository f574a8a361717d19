import multiprocessing

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.loader import NodeLoader

from manifoldnn import Adjacency
from manifoldnn.data import DataError, Encoding, NeighborSampler, load, memory_map


@pytest.fixture
def directory(tmp_path):
    np.save(tmp_path / "edge_index.npy", np.array([[0, 1, 2, 3], [1, 2, 3, 4]]))
    np.save(tmp_path / "x.npy", np.arange(10, dtype=np.float32).reshape(5, 2) - 3)
    np.save(tmp_path / "y.npy", np.array([0, 1, -1, 1, 0]))
    return tmp_path


def test_directory_of_arrays_is_a_graph(directory):
    np.save(directory / "labels.npy", np.zeros(5))
    graph = load(directory)
    assert (graph.num_nodes, graph.num_edges, graph.classes) == (5, 4, ["0", "1"])
    assert graph.data.edge_index.size(1) == 8
    assert load(directory, directed=True).data.edge_index.size(1) == 4
    assert "labels.npy not read" in graph.reading["notes"][0]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8"])
@pytest.mark.parametrize("order", "CF")
def test_rows_are_standardized_in_any_dtype(dtype, order, directory):
    x = np.load(directory / "x.npy")
    np.save(directory / "x.npy", x.astype(dtype, order=order))
    graph = load(directory)
    expected = torch.from_numpy((x - x.mean(0)) / x.std(0))[[4, 0]]
    torch.testing.assert_close(Encoding.fit(graph)(graph, [4, 0]), expected)
    with pytest.raises(DataError, match="from 0 to 4"):
        Encoding.fit(graph)(graph, [5])


def test_memory_mapped_file_is_never_written(directory):
    memory_map(directory / "x.npy").zero_()
    assert np.load(directory / "x.npy")[0, 0] == -3


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_workers_map_the_file_and_their_batches_carry_sampling_metadata(directory):
    edges = torch.tensor([[1, 2, 3, 4], [0, 0, 0, 0]])
    data = Data(x=memory_map(directory / "x.npy"), edge_index=edges)
    sampler, seeds = NeighborSampler(data, [2]), torch.tensor([0, 0])
    loader = NodeLoader(data, sampler, seeds, num_workers=2, multiprocessing_context="fork")
    loader([0])
    # A copy made when the file was opened would not contain this value.
    np.load(directory / "x.npy", mmap_mode="r+")[0] = 99
    actual = [(b.x[0].tolist(), Adjacency(b.edge_index).weight.tolist()) for b in loader]
    assert actual == [([99, 99], [2, 2])] * 2


def test_invalid_arrays_raise_with_the_cause(directory):
    with pytest.raises(DataError, match="--label"):
        load(directory, label="y")
    np.save(directory / "train_mask.npy", np.arange(5))
    with pytest.raises(DataError, match="5 booleans"):
        load(directory)
    (directory / "x.npy").write_bytes((directory / "x.npy").read_bytes()[:-4])
    with pytest.raises(DataError, match=r"x\.npy is not a complete"):
        load(directory)
    np.save(directory / "x.npy", np.array([{"pickled": True}]))
    with pytest.raises(DataError, match=r"x\.npy is not a complete"):
        load(directory)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint16", "uint32", "uint64"])
def test_small_and_unsigned_integer_dtypes_load(dtype, directory):
    np.save(directory / "edge_index.npy", np.array([[0, 1], [1, 4]], dtype))
    np.save(directory / "y.npy", np.array([0, 1, 2, 1, 0], dtype))
    np.save(directory / "x.npy", np.array([[0], [1], [0], [0], [1]], dtype))
    graph = load(directory)
    assert graph.data.edge_index.tolist() == [[0, 1, 1, 4], [1, 4, 0, 1]]
    assert (graph.data.y.dtype, graph.data.y.tolist()) == (torch.long, [0, 1, 2, 1, 0])
    assert Encoding.fit(graph)(graph).flatten().tolist() == [0, 1, 0, 0, 1]
    assert {path.name for path in graph.files} == {"edge_index.npy", "x.npy", "y.npy"}
