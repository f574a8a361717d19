"""Fits and applies the shift and scale of numeric features, one block of rows at a time."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from manifoldnn.data.errors import DataError
from manifoldnn.data.jit import compile_kernel

_MAX_COUNT = 100  # A sparse column with larger values is rescaled, or it would dominate the others.
_BLOCK_CELLS = 1 << 18  # A block stays in the CPU cache between passes.
_TASK_CELLS = 1 << 20  # One thread scales this many at a time.


def fit_scaling(
    numbers: Tensor | pd.DataFrame, indices: np.ndarray, item: str
) -> tuple[list[float], list[float]]:
    """Returns the shift and the scale of each column. `item` is what messages call a row."""
    count, zero_count, total, squared_error = np.zeros((4, numbers.shape[1]))
    low, high = np.full((2, numbers.shape[1]), np.nan)
    for rows, block in _iter_blocks(numbers, indices):
        _reject_infinite(block, indices[rows], item)
        count += (block == block).sum(0)
        zero_count += (block == 0).sum(0)
        total += np.nansum(block, 0, np.float64)
        low, high = np.fmin(low, np.fmin.reduce(block)), np.fmax(high, np.fmax.reduce(block))
    mean = total / count.clip(1)
    for _, block in _iter_blocks(numbers, indices):
        squared_error += np.nansum((block - mean) ** 2, 0)
    varies = (high > low) & (squared_error > 0)
    deviation = np.where(varies, np.sqrt(squared_error / count.clip(1)), np.abs(mean).clip(1))

    # In a bag of words, the columns of frequent words are dense but are scaled like the others.
    is_bag_of_words = zero_count.sum() >= 0.75 * count.sum()
    is_sparse = (low == 0) & (is_bag_of_words | (zero_count >= count / 2) | (high <= 1))
    scale = np.where(is_sparse, np.where(high > _MAX_COUNT, high, 1.0), deviation)
    return np.where(is_sparse, 0.0, mean).tolist(), scale.tolist()


def scale_rows(
    numbers: Tensor | pd.DataFrame,
    indices: np.ndarray,
    item: str,
    shift: np.ndarray,
    scale: np.ndarray,
    out: np.ndarray,
) -> None:
    """Writes `(numbers[indices] - shift) / scale` to the first columns of `out`, with NaN as 0.

    The caller ensures that `indices` are within `numbers`.
    """
    factor = 1 / scale

    def scale_block(rows: slice, block: np.ndarray, block_rows: np.ndarray) -> None:
        if _scale_block(block, block_rows, shift, factor, out[rows]):
            _reject_infinite(block[block_rows], indices[rows], item)

    if (array := _view_as_array(numbers)) is None:
        for rows, block in _iter_blocks(numbers, indices):
            scale_block(rows, block, np.arange(len(block)))
        return
    step = max(1, _TASK_CELLS // max(1, array.shape[1]))
    slices = [slice(start, start + step) for start in range(0, len(indices), step)]
    with ThreadPoolExecutor(torch.get_num_threads()) as executor:
        list(executor.map(lambda rows: scale_block(rows, array, indices[rows]), slices))


@compile_kernel
def _scale_block(
    block: np.ndarray, rows: np.ndarray, shift: np.ndarray, factor: np.ndarray, out: np.ndarray
) -> int:
    """Scales `block[rows]` in float64, and returns the number of infinite values."""
    infinite_count = 0
    for index, row in enumerate(rows):
        for column in range(block.shape[1]):
            value = block[row, column]
            infinite_count += abs(value) == np.inf
            out[index, column] = (value - shift[column]) * factor[column] if value == value else 0.0
    return infinite_count


def _view_as_array(numbers: Tensor | pd.DataFrame) -> np.ndarray | None:
    """Returns the memory of a contiguous float32 tensor on the CPU, and otherwise None."""
    if isinstance(numbers, pd.DataFrame) or numbers.layout != torch.strided:
        return None
    is_array = numbers.is_cpu and numbers.dtype == torch.float32 and numbers.is_contiguous()
    return numbers.detach().numpy() if is_array else None


def _iter_blocks(
    numbers: Tensor | pd.DataFrame, indices: np.ndarray
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yields slices of `indices`, each with its rows as a float array that may be a view."""
    is_dense_tensor = isinstance(numbers, Tensor) and numbers.layout == torch.strided
    # Each selection from a table or a sparse tensor has a high fixed cost.
    step = max(1, _BLOCK_CELLS * (1 if is_dense_tensor else 16) // max(1, numbers.shape[1]))
    is_range = is_dense_tensor and (np.diff(indices) == 1).all()
    if isinstance(numbers, Tensor):
        numbers = numbers.detach() if is_dense_tensor else numbers.detach().to_sparse_coo()
    for start in range(0, len(indices), step):
        rows = slice(start, start + step)
        selected = indices[rows]
        if isinstance(numbers, pd.DataFrame):
            yield rows, np.require(numbers.iloc[selected].to_numpy(np.float64), None, ["C", "W"])
            continue
        if is_range:
            block = numbers.narrow(0, selected[0], len(selected)).cpu()
        else:
            index = torch.as_tensor(selected, device=numbers.device)
            block = numbers.index_select(0, index).to_dense().cpu()
        fits_float32 = block.dtype == torch.float32 or block.itemsize < 4
        yield rows, (block.float() if fits_float32 else block.double()).contiguous().numpy()


def _reject_infinite(block: np.ndarray, indices: np.ndarray, item: str) -> None:
    if np.isinf(block).any():
        row, column = np.argwhere(np.isinf(block))[0]
        raise DataError(
            f"Feature {column} of {item} {indices[row]} is infinite. Use NaN for a missing value."
        )
