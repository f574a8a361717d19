import pytest


@pytest.fixture
def write_file(tmp_path):
    """Writes text exactly as given, and returns the path."""

    def write_content(content, name="edges.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content


@pytest.fixture
def get_edges():
    """Lists a graph's edges by id, each with its value under `key` if one is given."""

    def collect_edges(graph, key=None):
        pairs = [tuple(graph.ids[pair]) for pair in graph.data.edge_index.T.numpy()]
        assert len(pairs) == len(set(pairs))
        return (
            set(pairs) if key is None else dict(zip(pairs, graph.data[key].tolist(), strict=True))
        )

    return collect_edges
