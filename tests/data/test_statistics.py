import json
import subprocess
import sys
from itertools import combinations

import networkx as nx
import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import from_networkx

from manifoldnn.data import Graph, inspect, load


def inspect_networkx(oracle):
    return inspect(Graph.from_pyg(from_networkx(oracle)))


def test_counts_degrees_components_and_homophily_match_networkx():
    oracle = nx.gnm_random_graph(80, 70, seed=0)
    nx.set_node_attributes(oracle, {node: node % 3 for node in oracle}, "y")
    summary = inspect_networkx(oracle)
    degrees = [degree for _, degree in oracle.degree]
    sizes = [len(component) for component in nx.connected_components(oracle)]
    assert (summary["nodes"], summary["edges"], summary["classes"]) == (80, 70, 3)
    assert summary["class_counts"] == {"0": 27, "1": 27, "2": 26}
    assert summary["degree"] == {
        "min": 0,
        "median": np.median(degrees),
        "mean": 1.75,
        "max": max(degrees),
        "isolated": nx.number_of_isolates(oracle),
    }
    assert summary["components"] == {"count": len(sizes), "largest": max(sizes)}
    assert summary["homophily"] == pytest.approx(
        {
            "edge": np.mean([a % 3 == b % 3 for a, b in oracle.edges]),
            "adjusted": nx.attribute_assortativity_coefficient(oracle, "y"),
        }
    )


@pytest.mark.parametrize(
    "oracle", [nx.cycle_graph(12), nx.grid_2d_graph(4, 4), nx.barabasi_albert_graph(16, 2, seed=1)]
)
def test_hyperbolicity_of_a_small_graph_matches_the_gromov_product_definition(oracle):
    d = dict(nx.all_pairs_shortest_path_length(oracle))
    deltas = []
    for w, *others in combinations(oracle, 4):
        products = sorted((d[w][a] + d[w][b] - d[a][b]) / 2 for a, b in combinations(others, 2))
        deltas.append(products[1] - products[0])
    actual = inspect_networkx(oracle)["hyperbolicity"]
    assert (actual["delta"], actual["diameter"]) == (max(deltas), nx.diameter(oracle))
    assert actual["mean"] == pytest.approx(np.mean(deltas))


def test_deep_tree_too_large_for_a_distance_matrix_has_delta_zero():
    child = torch.arange(1, 100_000)
    parent = (child - torch.randint(1, 4, child.shape)).clamp(min=0)
    actual = inspect(Graph.from_pyg(Data(edge_index=torch.stack([parent, child]))))["hyperbolicity"]
    assert actual["delta"] == 0
    assert actual["diameter"] > 10_000


def test_self_loops_and_unlabeled_nodes_are_counted_separately(write_file):
    edges = write_file("from,to,tie\na,b,kin\nb,a,kin\nb,c,work\nc,c,work\n")
    summary = inspect(
        load(edges, nodes=write_file("id,label\na,x\nb,x\nc,\n", "n.csv"), edge_label="tie")
    )
    assert (summary["edges"], summary["self_loops"], summary["labelled"]) == (3, 1, 2)
    assert summary["edge_class_counts"] == {"kin": 1, "work": 2}
    assert (summary["homophily"], summary["hyperbolicity"]) == ({"edge": 1, "adjusted": None}, None)
    assert summary["reading"]["edges"]["source"] == "from"
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary


def test_options_import_no_pandas_and_inspecting_a_file_imports_no_torch(write_file):
    program = (
        "import sys; from manifoldnn.data import ReadOptions; assert 'pandas' not in sys.modules;"
        "from manifoldnn.data import inspect; print(inspect(sys.argv[1])['edges']);"
        "assert not {'torch', 'networkx', 'sklearn'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", program, write_file("1,2\n2,3\n")]
    assert subprocess.check_output(command, text=True).strip() == "2"
