"""The neighbor sampler behind PyG's `NodeLoader` and `LinkLoader`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.sampler import (
    BaseSampler,
    EdgeSamplerInput,
    NegativeSampling,
    NodeSamplerInput,
    SamplerOutput,
)

from manifoldnn.data.errors import DataError
from manifoldnn.data.sampling.neighbor_index import NeighborIndex, check_fanouts
from manifoldnn.data.sampling.subgraph import Sample, attach_sample


class NeighborSampler(BaseSampler):
    """Samples neighbors uniformly, and needs neither pyg-lib nor torch-sparse.

    A batch's `edge_index` carries sampling metadata, so this library's aggregations estimate
    those of the full graph, and `GCNConv` uses the full graph's degrees. In a `LinkLoader`, no
    edge between the endpoints of a target pair carries a message in that batch.

    Args:
        data: A graph with `edge_index` `(2, E)`, and `edge_weight` `(E,)` if the model reads any.
        num_neighbors: The maximum number of neighbors per node, for each hop; -1 for all.
    """

    def __init__(self, data: Data, num_neighbors: Sequence[int]) -> None:
        if not isinstance(data, Data) or data.edge_index is None:
            raise DataError(
                "NeighborSampler needs a homogeneous PyG Data with an edge_index, such as a "
                f"Graph's .data, but got a {type(data).__name__}."
            )
        check_fanouts(num_neighbors)
        self.num_neighbors = list(num_neighbors)
        self.neighbor_index = NeighborIndex(
            data.edge_index, data.num_nodes, data.edge_weight, with_edge_indices=True
        )

    def sample_from_nodes(self, index: NodeSamplerInput, **kwargs: object) -> SamplerOutput:
        """Samples around a `NodeLoader`'s seeds, which are the first nodes of the batch."""
        _reject_time(index.time)
        sample = self.neighbor_index.sample(index.node, self.num_neighbors)
        return _build_output(sample, index.input_id, None)

    def sample_from_edges(
        self, index: EdgeSamplerInput, neg_sampling: NegativeSampling | None = None
    ) -> SamplerOutput:
        """Samples around both endpoints of a `LinkLoader`'s pairs, and of its random negatives."""
        _reject_time(index.time)
        pairs, label, size = torch.stack([index.row, index.col]), index.label, len(index.row)
        if neg_sampling is not None:
            count, node_count = math.ceil(size * neg_sampling.amount), self.neighbor_index.num_nodes
            if neg_sampling.is_binary():
                sources = neg_sampling.sample(count, "src", node_count)
                label = torch.ones(size) if label is None else label
                label = torch.cat([label, label.new_zeros(count, *label.shape[1:])])
            else:
                sources = index.row.repeat_interleave(count // size)
            negatives = torch.stack([sources, neg_sampling.sample(count, "dst", node_count)])
            pairs = torch.cat([pairs, negatives], dim=1)
        seeds, local = pairs.unique(return_inverse=True)
        sample = self.neighbor_index.sample(seeds, self.num_neighbors, masked_pairs=pairs)
        if neg_sampling is None or neg_sampling.is_binary():
            return _build_output(sample, index.input_id, local, label, None)
        negative_targets = local[1, size:].view(size, -1).squeeze(1)
        return _build_output(
            sample, index.input_id, local[0, :size], local[1, :size], negative_targets, None
        )


def _build_output(sample: Sample, *metadata: Tensor | None) -> SamplerOutput:
    source, target = sample.edge_index
    return SamplerOutput(
        node=sample.nodes,
        row=attach_sample(source, sample),
        col=target,
        edge=sample.edges,
        num_sampled_nodes=sample.node_counts,
        num_sampled_edges=sample.edge_counts,
        metadata=metadata,
    )


def _reject_time(time: Tensor | None) -> None:
    if time is not None:
        raise ValueError(
            "NeighborSampler does not sample by time, so later edges would leak into a batch. "
            "Remove input_time or edge_label_time."
        )
