import importlib
import sys

import pytest
from hypothesis import given, settings

from manifoldnn.testing import graphs


def test_generated_graphs_include_the_edge_cases():
    seen = set()

    @settings(max_examples=60, derandomize=True, deadline=None)
    @given(graphs())
    def record_edge_cases(graph):
        index = graph.edge_index
        edge_cases = {
            "no nodes": graph.num_nodes == 0,
            "isolated node": len(index.unique()) < graph.num_nodes,
            "self-loop": (index[0] == index[1]).any(),
            "duplicate edge": len({*map(tuple, index.T.tolist())}) < index.size(1),
            "zero weight": (graph.edge_weight == 0).any(),
        }
        seen.update(name for name, is_present in edge_cases.items() if is_present)

    record_edge_cases()
    assert seen == {"no nodes", "isolated node", "self-loop", "duplicate edge", "zero weight"}


def test_import_without_hypothesis_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    monkeypatch.delitem(sys.modules, "manifoldnn.testing")
    with pytest.raises(ModuleNotFoundError, match="extra `testing`"):
        importlib.import_module("manifoldnn.testing")
