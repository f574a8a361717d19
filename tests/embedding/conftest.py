import networkx as nx
import pytest

from manifoldnn.tasks import embed_graph
from tests.embedding.graphs import create_graph, generate_dag


@pytest.fixture(scope="session")
def tree_embeddings():
    tree = nx.relabel_nodes(generate_dag(60), "node {}".format)
    return embed_graph(create_graph(tree), dim=4, epochs=4, progress=False)
