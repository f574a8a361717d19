"""Exact top-k search over a score matrix that is computed one block at a time."""

import math
from collections.abc import Callable, Iterator
from itertools import combinations_with_replacement, product
from numbers import Integral
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch_geometric.utils import to_dense_batch

_BLOCK_SIZE = 2048
# Where more than this many times k scores per row exceed the best so far, `topk` preselects them.
_MAX_SORTED_RATIO = 4


def split_range(count: int, step: int) -> Iterator[slice]:
    """Yield consecutive slices of at most `step` indices that cover `range(count)`."""
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def find_true_entries(mask: np.ndarray) -> Tensor:
    """Return the `[2, P]` rows and columns of a sparse mask, several times faster than torch."""
    # Scanning in memory order is also several times faster for a transposed matrix.
    layout: Literal["C", "F"] = "F" if mask.flags.f_contiguous else "C"
    entries = np.stack(np.unravel_index(np.flatnonzero(mask.ravel(layout)), mask.shape, layout))
    return torch.from_numpy(entries[:, entries[0].argsort(kind="stable")])


@torch.no_grad()
def find_top_k(
    score_block: Callable[[slice, slice], Tensor],
    row_count: int,
    column_count: int,
    top: int,
    *,
    is_symmetric: bool = False,
) -> tuple[Tensor, Tensor]:
    """Find the `top` largest scores of each row. Ties go to the lower column.

    Args:
        score_block: Maps a slice of the rows and a slice of the columns to their scores. An entry
            with the score minus infinity is never returned.
        row_count: The number of rows.
        column_count: The number of columns.
        top: The maximum number of results per row.
        is_symmetric: Whether the matrix is symmetric, so that only its upper triangle is scored.

    Returns:
        The `[2, P]` rows and columns and their `[P]` float64 scores, on the CPU. They are sorted
        by row, and within a row by descending score.

    Raises:
        ValueError: If `top` is not a positive integer, or a score is NaN.
    """
    if not isinstance(top, Integral) or top < 1:
        raise ValueError(f"top must be an integer of at least 1, but is {top!r}.")
    k = min(int(top), column_count)
    best_scores = torch.full((row_count, k), -math.inf, dtype=torch.float64)
    best_columns = torch.zeros(row_count, k, dtype=torch.long)

    def merge_block(scores: Tensor, rows: slice, columns: slice) -> None:
        scores, indices = _select_above(scores, best_scores[rows, -1:].to(scores), k)
        scores, order = torch.cat([best_scores[rows], scores], 1).sort(descending=True, stable=True)
        indices = torch.cat([best_columns[rows], indices + columns.start], 1)
        best_scores[rows], best_columns[rows] = scores[:, :k], indices.gather(1, order[:, :k])

    # Each row receives its columns in ascending order, which the stable sort keeps in a tie.
    row_blocks = split_range(row_count, _BLOCK_SIZE)
    column_step = _BLOCK_SIZE**2 // max(1, min(row_count, _BLOCK_SIZE))
    blocks = (
        combinations_with_replacement(row_blocks, 2)
        if is_symmetric
        else product(row_blocks, split_range(column_count, column_step))
    )
    for rows, columns in blocks:
        scores = score_block(rows, columns)
        scores = scores.to("cpu", torch.promote_types(scores.dtype, torch.float32))
        merge_block(scores, rows, columns)
        if is_symmetric and rows != columns:
            merge_block(scores.T, columns, rows)
    is_found = best_scores > -math.inf
    return torch.stack([is_found.nonzero()[:, 0], best_columns[is_found]]), best_scores[is_found]


def _select_above(scores: Tensor, thresholds: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the scores that exceed their row's threshold and may be among its `k` largest.

    Also return their columns, which ascend. Rows are padded with minus infinity.
    """
    is_selected = ~(scores.numpy() <= thresholds.numpy())
    if np.count_nonzero(is_selected) > _MAX_SORTED_RATIO * k * len(scores):
        is_selected &= ~(scores.numpy() < scores.topk(k).values[:, -1:].numpy())
    rows, columns = find_true_entries(is_selected)
    if (selected := scores[rows, columns]).isnan().any():
        raise ValueError("The scores contain NaN, so the candidates cannot be ranked.")
    return (
        to_dense_batch(selected, rows, -math.inf, batch_size=len(scores))[0],
        to_dense_batch(columns, rows, batch_size=len(scores))[0],
    )
