"""Hypothesis strategies, which shrink toward few nodes, few edges and zeros."""

from typing import Any, NamedTuple

import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch import Tensor

from manifoldnn.geometry import Euclidean, Geometry, Lorentz, Mixed, Poincare, Product, Sphere

type Count = int | st.SearchStrategy[int]
type Case = dict[str, Any]


class RandomGraph(NamedTuple):
    """A `[2, E]` `edge_index`, its `[E]` non-negative `edge_weight`, and the number of nodes."""

    edge_index: Tensor
    edge_weight: Tensor
    num_nodes: int


@st.composite
def graphs(
    draw: st.DrawFn,
    max_nodes: int = 8,
    max_edges: int = 20,
    min_nodes: int = 0,
    dtype: torch.dtype = torch.float64,
) -> RandomGraph:
    """Directed graphs, with no nodes, isolated nodes, self-loops, duplicates and zero weights."""
    node_count = draw(st.integers(min_nodes, max_nodes))
    node = st.integers(0, max(node_count - 1, 0))
    weight = st.one_of(st.just(1.0), st.just(0.0), st.floats(0.01, 4))
    edges = draw(st.lists(st.tuples(node, node, weight), max_size=max_edges if node_count else 0))
    table = torch.tensor(edges, dtype=torch.float64).reshape(-1, 3).T
    return RandomGraph(table[:2].long().contiguous(), table[2].to(dtype).contiguous(), node_count)


@st.composite
def coordinates(
    draw: st.DrawFn,
    rows: Count = st.integers(1, 4),  # noqa: B008
    channels: Count = st.integers(1, 5),  # noqa: B008
    max_norm: float = 1.0,
    dtype: torch.dtype = torch.float64,
) -> Tensor:
    """`[rows, channels]` vectors of norm at most `max_norm`, including zero and norm 1e-6."""
    shape = tuple(size if isinstance(size, int) else draw(size) for size in (rows, channels))
    steps = draw(arrays(np.int64, shape, elements=st.integers(-64, 64), fill=st.nothing()))
    scale = draw(st.sampled_from([max_norm, max_norm / 8, min(max_norm, 1e-6)]))
    return (torch.from_numpy(steps).double() * (scale / 64 / max(shape[1], 1) ** 0.5)).to(dtype)


def points(
    geometry: Geometry,
    rows: Count = st.integers(1, 4),  # noqa: B008
    channels: Count = st.integers(1, 5),  # noqa: B008
    max_norm: float = 1.0,
    dtype: torch.dtype = torch.float64,
) -> st.SearchStrategy[Tensor]:
    """`[rows, columns]` points of a geometry, lifted from `coordinates`."""
    return coordinates(rows, channels, max_norm, dtype).map(lambda v: geometry.lift(v).detach())


def geometries(min_c: float = 0.1, max_c: float = 4.0) -> st.SearchStrategy[Geometry]:
    """The library's geometries and products of them, with fixed and learned curvatures."""
    c = st.one_of(st.just(1.0), st.floats(min_c, max_c))
    curved = [st.builds(cls, c, st.booleans()) for cls in (Lorentz, Mixed, Poincare, Sphere)]
    single: st.SearchStrategy[Geometry] = st.one_of(st.builds(Euclidean), *curved)
    return st.one_of(single, st.lists(single, min_size=2, max_size=3).map(Product))


class Cases(NamedTuple):
    """A law's keyword arguments: a strategy, and fixed cases that follow the generated ones."""

    strategy: st.SearchStrategy[Case]
    fixed: list[Case]


def make_point_cases(channels: int | None, max_norm: float) -> Cases:
    """Return cases of coordinates `v`. With `channels=None`, the dimension is 1 to 5."""
    v = coordinates(channels=channels or st.integers(1, 5), max_norm=max_norm)
    fixed = {"v": _make_fixed_coordinates(4, channels or 5, max_norm)}
    return Cases(st.fixed_dictionaries({"v": v}), [fixed])


def make_graph_cases(channels: int | None, max_norm: float, min_nodes: int = 0) -> Cases:
    """Return cases of a `graph` and its nodes' coordinates `v`."""

    @st.composite
    def draw_case(draw: st.DrawFn) -> Case:
        graph = draw(graphs(max_nodes=max(8, min_nodes), min_nodes=min_nodes))
        v = draw(coordinates(graph.num_nodes, channels or st.integers(1, 5), max_norm))
        return {"v": v, "graph": graph}

    # A duplicate edge, a self-loop, a zero weight, a node without in-edges and an isolated node.
    edge_index = torch.tensor([[0, 1, 1, 2, 3, 3, 4, 5, 2], [1, 2, 2, 2, 0, 4, 1, 1, 3]])
    edge_weight = torch.tensor([1, 0.5, 2, 1, 3, 0, 0.25, 1.5, 0.75], dtype=torch.float64)
    graph = RandomGraph(edge_index, edge_weight, max(7, min_nodes))
    v = _make_fixed_coordinates(graph.num_nodes, channels or 5, max_norm)
    return Cases(draw_case(), [{"v": v, "graph": graph}])


def add_edge_inputs(cases: Cases, takes_weights: bool, edge_dim: int | None) -> Cases:
    """Add to graph cases `is_weighted`, whether to pass the weights, and `edge_attr` or None."""
    choices = [False, True] if takes_weights else [False]

    @st.composite
    def draw_case(draw: st.DrawFn) -> Case:
        case = draw(cases.strategy)
        edge_count = case["graph"].edge_index.size(1)
        edge_attr = draw(coordinates(edge_count, edge_dim)) if edge_dim else None
        return case | {"is_weighted": draw(st.sampled_from(choices)), "edge_attr": edge_attr}

    (case,) = cases.fixed
    edge_count = case["graph"].edge_index.size(1)
    edge_attr = _make_fixed_coordinates(edge_count, edge_dim, 1.0) if edge_dim else None
    fixed = [case | {"is_weighted": choice, "edge_attr": edge_attr} for choice in choices]
    return Cases(draw_case(), fixed)


def _make_fixed_coordinates(row_count: int, channels: int, max_norm: float) -> Tensor:
    """Return seeded random directions whose norms grow from 0 to `max_norm`."""
    directions = np.random.default_rng(0).normal(size=(row_count, channels))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return torch.from_numpy(directions * np.linspace(0, max_norm, row_count)[:, None])
