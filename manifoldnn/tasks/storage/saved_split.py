"""The split of a model's training graph, in the compact form that the model file stores."""

import zlib
from dataclasses import dataclass

import numpy as np

from manifoldnn.data import Graph
from manifoldnn.tasks.definitions.base import Task
from manifoldnn.tasks.definitions.splits import PARTS
from manifoldnn.tasks.storage.fingerprint import compute_structure_digest


@dataclass(frozen=True)
class SavedSplit:
    """The part of each node, graph or `edge_index` column. It contains no ids and no edges.

    Attributes:
        structure_digest: Identifies the graph whose items are indexed.
        compressed_codes: A zlib stream of one `int8` per item: its index in `PARTS`, or -1.
    """

    structure_digest: str
    compressed_codes: bytes

    @classmethod
    def from_task(cls, task: Task) -> SavedSplit:
        """Records the task's split."""
        codes = np.full(len(task.labels), -1, np.int8)
        for code, part in enumerate(PARTS):
            codes[task.split[part].numpy()] = code
        return cls(compute_structure_digest(task.graph), zlib.compress(codes.data, 1))

    def get_part_codes(self, graph: Graph) -> np.ndarray | None:
        """Returns each item's index in `PARTS` or -1; None if `graph` is not the training graph."""
        if compute_structure_digest(graph) != self.structure_digest:
            return None
        # No graph has more items than this, so a damaged stream cannot exhaust the memory.
        max_length = max(graph.num_nodes, graph.data.edge_index.size(1))
        codes = zlib.decompressobj().decompress(self.compressed_codes, max_length)
        return np.frombuffer(codes, np.int8)
