"""The labels and the split that the node task and the graph task have in common."""

from torch import Tensor

from manifoldnn.tasks.definitions.base import Task
from manifoldnn.tasks.definitions.splits import Split, create_split, get_masks, get_times


class NodeOrGraphTask(Task):
    """A task with one row of `data.y` per item."""

    def _load_labels(self) -> tuple[Tensor, list[str]]:
        return self._require_labels("y", self.graph.classes)

    def _get_target_type(self) -> str:
        return self.graph.target_type or "class"

    def _create_split(self) -> Split:
        masks, times = get_masks(self.graph, ""), get_times(self.graph, "time")
        # A set of graphs may have masks of its nodes, which do not split the graphs.
        if masks and masks[0] is not None and len(masks[0]) != len(self.strata):
            masks = None
        fractions, is_column = self.default_fractions, bool(self.graph.options.split_column)
        return create_split(
            self.strata, self.settings, fractions, masks, times, is_column=is_column
        )
