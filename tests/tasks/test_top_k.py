import math

import pytest
import torch

from manifoldnn.tasks import top_k
from manifoldnn.tasks.top_k import find_top_k


@pytest.mark.parametrize("is_symmetric", [False, True])
@pytest.mark.parametrize("block_size", [3, 10, 100])
@pytest.mark.parametrize("top", [1, 5, 40])
@pytest.mark.parametrize("distinct_score_count", [3, 10_000])
def test_top_k_equals_a_stable_sort(
    is_symmetric, block_size, top, distinct_score_count, monkeypatch
):
    monkeypatch.setattr(top_k, "_BLOCK_SIZE", block_size)
    generator = torch.Generator().manual_seed(0)
    # The scores differ by less than float32 resolves.
    matrix = 1e12 + torch.randint(distinct_score_count, (23, 23), generator=generator).double()
    matrix[torch.rand(23, 23, generator=generator) < 0.3] = -math.inf
    matrix[4] = -math.inf
    matrix = torch.minimum(matrix, matrix.T) if is_symmetric else matrix[:11]

    def score_block(rows, columns):
        assert matrix[rows, columns].numel() <= block_size**2
        assert not is_symmetric or rows.start <= columns.start
        return matrix[rows, columns]

    pairs, scores = find_top_k(score_block, *matrix.shape, top, is_symmetric=is_symmetric)

    expected = [
        [row, column]
        for row, values in enumerate(matrix.tolist())
        for column in sorted(range(23), key=values.__getitem__, reverse=True)[:top]
        if values[column] > -math.inf
    ]
    assert pairs.T.tolist() == expected
    assert scores.equal(matrix[*pairs])


@pytest.mark.parametrize("is_symmetric", [False, True])
@pytest.mark.parametrize("block_size", [6, 20])
def test_top_k_rejects_nan_scores(is_symmetric, block_size, monkeypatch):
    monkeypatch.setattr(top_k, "_BLOCK_SIZE", block_size)
    matrix = torch.ones(20, 20)
    matrix[10, 15] = matrix[15, 10] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        find_top_k(lambda *block: matrix[block], 20, 20, 2, is_symmetric=is_symmetric)


@pytest.mark.parametrize("top", [0, 2.5, None, "3"])
def test_top_must_be_a_positive_integer(top):
    with pytest.raises(ValueError, match=f"top must be an integer of at least 1, but is {top!r}"):
        find_top_k(lambda *_: torch.ones(1, 4), 1, 4, top)


def test_top_k_of_no_rows_is_empty():
    pairs, scores = find_top_k(lambda *_: pytest.fail("no block exists"), 0, 4, 2)
    assert (pairs.shape, scores.shape) == ((2, 0), (0,))
