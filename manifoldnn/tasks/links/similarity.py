"""The cosine similarity of node features."""

from dataclasses import dataclass
from functools import cached_property

import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from manifoldnn.tasks.links.pair_sets import PairGrid, PairSet, RowReader

_CHUNK_ELEMENT_COUNT = 2**22
_MIN_SPARSE_WIDTH = 64
_MAX_SPARSE_DENSITY = 0.15
# Larger feature matrices may be memory-mapped, and are not copied.
_MAX_SPARSE_ELEMENT_COUNT = 2**31


@dataclass(frozen=True, eq=False)
class FeatureSimilarity:
    """Cosines between nodes' features. A node whose features are all zero has cosine 0.

    Attributes:
        read_rows: Returns the input rows of the given nodes.
        width: The number of leading input columns that are features.
        node_count: The number of nodes.
    """

    read_rows: RowReader
    width: int
    node_count: int

    def add_cosines(self, out: Tensor, pairs: PairSet, weight: Tensor | float = 1.0) -> None:
        """Adds `weight` times the cosine of each pair to `out`."""
        if isinstance(weight, Tensor) and weight.requires_grad and torch.is_grad_enabled():
            # Scaling the result instead of the rows keeps the product out of the backward pass.
            cosines = torch.zeros_like(out)
            self.add_cosines(cosines, pairs)
            out += weight * cosines
            return

        def read_right(nodes: Tensor) -> Tensor:
            return self._read_unit_rows(nodes).to(out)

        def read_left(nodes: Tensor) -> Tensor:
            return weight * read_right(nodes)

        if isinstance(pairs, PairGrid) and self._sparse_rows is not None:
            rows = self._sparse_rows[pairs.targets.numpy()]
            arrays = rows.indices.astype("int64"), rows.indptr[:-1].astype("int64"), rows.data
            columns, offsets, values = (torch.from_numpy(a).to(out.device) for a in arrays)
            left = read_left(pairs.sources).T.contiguous()
            out += embedding_bag(
                columns, left, offsets, mode="sum", per_sample_weights=values.to(out)
            ).T
        else:
            pairs.add_products(out, read_left, read_right)

    def _read_unit_rows(self, nodes: Tensor) -> Tensor:
        return normalize(self.read_rows(nodes)[:, : self.width].detach())

    @cached_property
    def _sparse_rows(self) -> sparse.csr_array | None:
        """The unit rows of all nodes, if they are as sparse as bags of words."""
        element_count = self.node_count * self.width
        if self.width < _MIN_SPARSE_WIDTH or element_count > _MAX_SPARSE_ELEMENT_COUNT:
            return None
        blocks = []
        for nodes in torch.arange(self.node_count).split(_CHUNK_ELEMENT_COUNT // self.width or 1):
            rows = self._read_unit_rows(nodes).cpu()
            if rows.count_nonzero() > _MAX_SPARSE_DENSITY * rows.numel():
                return None
            blocks.append(sparse.csr_array(rows.numpy()))
        return sparse.vstack(blocks, format="csr")


def create_similarity(
    read_rows: RowReader, width: int, node_count: int
) -> FeatureSimilarity | None:
    """Returns the `FeatureSimilarity` with these attributes, or `None` if `width` is 0."""
    return FeatureSimilarity(read_rows, width, node_count) if width else None
