import re
from pathlib import Path

import pytest
import torch

from manifoldnn.tasks import embed_graph
from tests.embedding.graphs import create_graph, generate_dag


@pytest.mark.parametrize("geometry", ["lorentz", "poincare"])
def test_documented_recipe_finds_the_exact_neighbors(geometry):
    pytest.importorskip("faiss")
    page = (Path(__file__).parents[2] / "docs/embeddings.md").read_text(encoding="utf-8")
    recipe = {}
    exec(re.search(r"^import faiss\n.*?(?=^taxonomy =)", page, re.M | re.S)[0], recipe)
    graph = create_graph(generate_dag(1000))
    embeddings = embed_graph(graph, geometry=geometry, epochs=1, progress=False)
    rows = torch.arange(0, 1000, 20)

    index = recipe["build_faiss_index"](embeddings)
    neighbors = recipe["search_faiss_index"](index, embeddings, rows, candidate_count=20)

    expected = embeddings.find_nearest(embeddings.ids[rows])["neighbor"]
    assert neighbors.flatten().tolist() == expected.tolist()
