"""Feature matrices that are mostly zero, whose products skip the zeros.

Such a matrix is always a tensor. Its nonzeros are an `Adjacency` from features to nodes, which a
cache beside the tensor holds.
"""

import torch
from torch import Tensor

from manifoldnn.kernels.backend import get_backend, is_tracing, needs_static_shapes
from manifoldnn.sparse.adjacency import Adjacency
from manifoldnn.sparse.cache import get_cached, get_tensor_cache, get_version
from manifoldnn.sparse.topology import Topology

# Below these sizes, a dense product is as fast as finding the nonzeros and summing them.
_MIN_ENTRY_COUNT = 1 << 17
_MIN_COLUMN_COUNT = 64
# Summing one entry over an edge takes about as long as this many multiplications in a product.
_GATHER_COST = 16


def dense(x: Tensor) -> Tensor:
    """Return `x` as a dense tensor."""
    return x if x.layout == torch.strided else x.to_dense()


def skip_zeros(x: Tensor) -> Tensor:
    """Return a sparse COO copy of `x` if it is a dense matrix that is mostly zero, else `x`.

    Layers skip the zeros of either form. With the copy, they need not scan `x` at each call.
    """
    nonzeros = get_nonzeros(x) if x.layout == torch.strided else None
    return x if nonzeros is None else _build_sparse_tensor(nonzeros)


def cache_nonzeros(x: Tensor) -> Tensor:
    """Return an alias of `x` whose nonzeros are not searched again, for one layer call."""
    nonzeros = get_nonzeros(x) if x.layout == torch.strided else None
    return x if nonzeros is None else _attach_nonzeros(x.detach(), nonzeros)


def apply_dropout(x: Tensor, probability: float) -> Tensor:
    """Return `x` after dropout, in the same layout. Only nonzeros draw a random number."""
    nonzeros = get_nonzeros(x)
    if nonzeros is None:
        return get_backend(x).apply_dropout(x, probability)
    assert nonzeros.weight is not None
    return _replace_values(x, nonzeros, get_backend(x).apply_dropout(nonzeros.weight, probability))


def clip_row_norms(x: Tensor, max_norm: Tensor) -> Tensor:
    """Return `x` with each row scaled down to a norm of at most `max_norm`, in the same layout."""
    nonzeros = get_nonzeros(x)
    if nonzeros is None:
        return get_backend(x).clip_row_norms(x, max_norm)
    values = nonzeros.weight
    assert values is not None
    squared_norms = nonzeros.with_weights(values.square()).sum(values.new_ones(x.size(1), 1))[:, 0]
    scale = max_norm * squared_norms.clamp_min(max_norm.square()).rsqrt()
    return _replace_values(x, nonzeros, values * nonzeros.gather_targets(scale))


def _replace_values(x: Tensor, nonzeros: Adjacency, values: Tensor) -> Tensor:
    out = _build_sparse_tensor(nonzeros.with_weights(values, nonnegative=True))
    return out.to_dense() if x.layout == torch.strided else out


def apply_linear(x: Tensor, weight: Tensor, graph: Adjacency | None = None) -> Tensor:
    """Return `x @ weight.T`, or its `graph.sum`, in the cheaper order of the two."""
    backend, nonzeros = get_backend(weight), get_nonzeros(x)
    if nonzeros is not None:
        out = nonzeros.sum(backend.transpose_matrix(weight))
    elif graph is None or is_product_cheaper_first(x, weight, graph):
        out = backend.apply_linear(x, weight)
    else:
        return backend.apply_linear(graph.sum(x), weight)
    return out if graph is None else graph.sum(out)


def is_product_cheaper_first(x: Tensor, weight: Tensor, graph: Adjacency) -> bool:
    """Return whether `graph.sum(x @ weight.T)` costs less than `graph.sum(x) @ weight.T`.

    The first form multiplies a row per source, and the second one a row per target.
    """
    output_width, input_width = weight.shape
    if needs_static_shapes():
        return output_width < input_width
    topology = graph.with_size(x.size(graph.node_dim)).topology
    extra_products = (topology.size[0] - topology.size[1]) * input_width * output_width
    return extra_products < _GATHER_COST * topology.edge_count * (input_width - output_width)


def get_nonzeros(x: Tensor) -> Adjacency | None:
    """Return the nonzeros of `x`, or None if a dense product is as fast."""
    is_dense = x.layout == torch.strided
    if is_dense and (x.requires_grad or x.dim() != 2 or is_tracing()):
        return None
    if is_dense and (x.numel() < _MIN_ENTRY_COUNT or x.size(1) < _MIN_COLUMN_COUNT):
        return None
    cache = get_tensor_cache(x)
    if (attached := cache.get("attached")) is not None and attached[0] == get_version(x):
        return attached[1]
    if not is_dense:
        return Adjacency(x)
    signature, previous, graph = cache.get("nonzeros", (None, None, None))
    with torch.inference_mode(False):
        nonzeros = get_backend(x).find_nonzeros(
            x, previous if signature == (x.shape, x.dtype) else None
        )
    if nonzeros is None:
        graph = None
    elif nonzeros is not previous:
        graph = Adjacency.from_topology(
            Topology(nonzeros.edge_index, (x.size(1), x.size(0))), nonzeros.values
        )
        graph.topology.cache["csr", False] = nonzeros.csr
    cache["nonzeros"] = (x.shape, x.dtype), nonzeros, graph
    return graph


def _attach_nonzeros(x: Tensor, nonzeros: Adjacency) -> Tensor:
    get_tensor_cache(x)["attached"] = get_version(x), nonzeros
    return x


def _build_sparse_tensor(nonzeros: Adjacency) -> Tensor:
    assert nonzeros.weight is not None
    indices = get_cached(nonzeros.topology.cache, "coo", lambda: nonzeros.edge_index.flip(0))
    values = nonzeros.weight if nonzeros._weight_cache is None else nonzeros.weight.clone()
    matrix = torch.sparse_coo_tensor(indices, values, nonzeros.size[::-1], check_invariants=False)
    return _attach_nonzeros(matrix, nonzeros)
