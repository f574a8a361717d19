"""Disjoint training, validation and test sets."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from manifoldnn.data import Graph
from manifoldnn.tasks.settings import Settings

PARTS = ("train", "val", "test")
GIVEN, TEMPORAL = "given", "temporal"


@dataclass(frozen=True, eq=False)
class Split:
    """Indices of nodes, of graphs, or of columns of `edge_index`, checked to be disjoint.

    Attributes:
        train: Integer indices `(A,)`, or a boolean mask, which is converted to indices.
        val: The same. If it is empty, all epochs run and the last weights are kept.
        test: The same; it may be empty.
        origin: The source of the split, for reports.
    """

    train: Tensor
    val: Tensor
    test: Tensor
    origin: str = GIVEN

    def __post_init__(self) -> None:
        for part in PARTS:
            index = torch.as_tensor(self[part]).cpu()
            if index.dim() != 1 or (index.is_floating_point() and len(index)):
                raise ValueError(f"{part} must be a vector of indices or a boolean mask.")
            index = index.nonzero()[:, 0] if index.dtype == torch.bool else index.long()
            object.__setattr__(self, part, index)
        if not len(self.train):
            raise ValueError("The training set of the split is empty.")
        items, counts = self.all().unique(return_counts=True)
        if items[0] < 0:
            raise ValueError(f"A split cannot contain a negative index, but has {int(items[0])}.")
        if (counts > 1).any():
            raise ValueError(
                f"The training, validation and test sets must be disjoint, but item "
                f"{int(items[counts > 1][0])} occurs more than once."
            )

    def __getitem__(self, part: str) -> Tensor:
        return getattr(self, part)

    def all(self) -> Tensor:
        """Return the indices of the three parts together."""
        return torch.cat([self[part] for part in PARTS])

    def take(self, items: Tensor) -> Split:
        """Return the split of `items` `(B,)` that results from indexing them with this split."""
        return Split(items[self.train], items[self.val], items[self.test], self.origin)


def create_split(
    strata: Tensor,
    settings: Settings,
    fractions: tuple[float, float],
    masks: Sequence[Tensor | None] | None = None,
    times: Tensor | None = None,
    *,
    is_column: bool = False,
) -> Split:
    """Return the split that `settings` selects: by the masks, by time, or at random.

    Args:
        strata: The class of each item, or -1 to exclude it, `(B,)`.
        settings: The kind of split, its sizes and the seed.
        fractions: The default fractions for validation and test.
        masks: The data's training, validation and test masks, as `get_masks` returns them.
        times: The time of each item, `(B,)`.
        is_column: Whether the masks are a column of the user's table. Unlike a data set's masks,
            these are not replaced by a random split when `settings` sets a size.
    """
    has_masks = masks is not None and (is_column or not settings.resizes_split)
    available = {"public": has_masks, "time": times is not None, "random": True}
    kind: str = settings.split
    if kind == "auto":
        kind = next(name for name, is_available in available.items() if is_available)
    if masks is not None and kind == "public":
        return _split_by_masks(strata, settings, masks, GIVEN if is_column else "public")
    if times is not None and kind == "time":
        return _split_by_time(strata, settings, fractions, times)
    if kind != "random":
        raise ValueError(
            f"This task has no {kind} split in this data. Use split='auto' or 'random', or name "
            f"a column with --{'time' if kind == 'time' else 'split'}-column."
        )
    return random_split(strata, settings, fractions)


def get_masks(graph: Graph, prefix: str) -> list[Tensor | None] | None:
    """Return the mask `{prefix}{part}_mask` of each part, or `None` without a training mask."""
    masks = [graph.data.get(f"{prefix}{part}_mask") for part in PARTS]
    return None if masks[0] is None else masks


def get_times(graph: Graph, key: str) -> Tensor | None:
    """Return `graph.data[key]`, if the graph was read with a time column."""
    times = graph.data.get(key) if graph.options.time_column is not None else None
    return None if times is None else times.cpu()


def random_split(strata: Tensor, settings: Settings, fractions: tuple[float, float]) -> Split:
    """Split the items at random, each stratum in proportion. See `create_split`."""
    items = (strata >= 0).nonzero()[:, 0]
    val_count, test_count = _count_held_out(len(items), settings, fractions)
    # Consecutive seeds are the folds of one permutation, so that they test each item once.
    permutation_seed, fold = divmod(settings.seed, settings.folds or 1)
    generator = torch.Generator().manual_seed(permutation_seed)
    items = items[torch.randperm(len(items), generator=generator)]
    items = items[strata[items].argsort(stable=True)]
    if settings.folds:
        if settings.folds > len(items):
            raise ValueError(f"folds={settings.folds} exceeds the number of items, {len(items)}.")
        in_fold = torch.arange(len(items)) % settings.folds == fold
        remaining, test = _interleave_strata(items[~in_fold], strata, generator), items[in_fold]
    else:
        items = _interleave_strata(items, strata, generator)
        remaining, test = items.tensor_split([max(0, len(items) - test_count)])
    train_count = len(remaining) - val_count
    if train_count < 1:
        raise ValueError(
            f"Of {len(items)} items, the split leaves none to train on. "
            "Use more data, or a smaller val and test."
        )
    train, val = (part.sort().values for part in remaining.tensor_split([train_count]))
    origin = f"{settings.folds}-fold" if settings.folds else "random"
    return Split(train, val, test.sort().values, origin)


def hold_out_validation(
    split: Split, strata: Tensor, fraction: float, seed: int, groups: Tensor | None = None
) -> Split:
    """Return a split whose validation set is a random `fraction` of the items outside the test.

    Items with equal `groups` `(B,)` stay in one part.
    """
    items = torch.cat([split.train, split.val])
    first, group = group_by_key(items if groups is None else groups[items])
    inner = random_split(strata[items[first]], Settings(seed=seed), (fraction, 0))
    is_val = torch.isin(group, inner.val)
    return Split(items[~is_val], items[is_val], split.test, split.origin)


def encode_pairs(pairs: Tensor, node_count: int) -> Tensor:
    """Map pairs `(2, P)` to keys `(P,)` that are equal for both directions of an edge."""
    return torch.minimum(pairs[0], pairs[1]) * node_count + torch.maximum(pairs[0], pairs[1])


def group_by_key(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of each distinct key's first occurrence, and the group of each key."""
    distinct, group = keys.unique(return_inverse=True)
    first = torch.full_like(distinct, len(keys))
    return first.scatter_reduce(0, group, torch.arange(len(keys)), "amin"), group


def _split_by_masks(
    strata: Tensor, settings: Settings, masks: Sequence[Tensor | None], origin: str
) -> Split:
    """Masks `(B, k)` hold k splits, of which the seed selects one.

    Without a test mask, the test set is every labeled item that no other mask contains.
    """
    if settings.folds or settings.test is not None:
        raise ValueError(
            "The split column determines the test set. Omit test and folds, or set split='random'."
        )

    def select_items(mask: Tensor | None, default: Tensor) -> Tensor:
        columns = (default if mask is None else mask).cpu().reshape(len(strata), -1)
        return columns[:, settings.seed % columns.size(1)].bool() & (strata >= 0)

    empty = torch.zeros(len(strata), dtype=torch.bool)
    train, val = select_items(masks[0], empty), select_items(masks[1], empty)
    test = select_items(masks[2], ~(train | val))
    split = Split(train, empty if settings.val == 0 else val, test, origin)
    return (
        hold_out_validation(split, strata, settings.val, settings.seed) if settings.val else split
    )


def _split_by_time(
    strata: Tensor, settings: Settings, fractions: tuple[float, float], times: Tensor
) -> Split:
    """The latest items are the test set. Items with equal times stay in one part."""
    if settings.folds:
        raise ValueError("A temporal split has no folds. Omit folds, or set split='random'.")
    items = (strata >= 0).nonzero()[:, 0]
    _, periods, sizes = times[items].unique(return_inverse=True, return_counts=True)
    end_indices = [len(sizes)]
    for count in reversed(_count_held_out(len(items), settings, fractions)):
        # The latest periods whose total size is closest to `count`, and at least one.
        totals = sizes[: end_indices[0]].flip(0).cumsum(0)
        if count and len(totals) < 2:
            raise ValueError(
                f"The time column has {len(sizes)} distinct value(s), too few for this temporal "
                "split. Set val=0 or split='random'."
            )
        period_count = int((totals[:-1] - count).abs().argmin()) + 1 if count else 0
        end_indices.insert(0, end_indices[0] - period_count)
    parts = torch.bucketize(periods, torch.tensor(end_indices[:2]), right=True)
    return Split(items[parts == 0], items[parts == 1], items[parts == 2], TEMPORAL)


def _count_held_out(total: int, settings: Settings, fractions: tuple[float, float]) -> list[int]:
    """Return the sizes of the validation and test sets."""
    val = fractions[0] if settings.val is None else settings.val
    test = fractions[1] if settings.test is None else settings.test
    return [max(1, round(fraction * total)) if fraction else 0 for fraction in (val, test)]


def _interleave_strata(items: Tensor, strata: Tensor, generator: torch.Generator) -> Tensor:
    """Reorder items that are sorted by stratum so that every slice has the strata in proportion.

    One item of each stratum comes first, so that training includes a class with a single member.
    """
    _, group, sizes = strata[items].unique(return_inverse=True, return_counts=True)
    rank = torch.arange(len(items)) - (sizes.cumsum(0) - sizes)[group]
    offset = torch.rand(len(sizes), generator=generator, dtype=torch.float64)
    position = torch.where(rank == 0, 0.0, (rank + offset[group]) / sizes[group])
    return items[position.argsort(stable=True)]
