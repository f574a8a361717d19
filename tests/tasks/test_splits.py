import pandas as pd
import pytest
import torch

from manifoldnn.data import load
from manifoldnn.tasks import TASKS, Settings, Split
from manifoldnn.tasks.definitions.splits import create_split, random_split

FRACTIONS = (0.15, 0.15)


@pytest.mark.parametrize("seed", range(5))
def test_random_split_partitions_the_labeled_items_with_stratification(seed):
    labels = torch.tensor([0] * 159 + [1] * 40 + [2] + [-1] * 30)
    split = random_split(labels, Settings(seed=seed), FRACTIONS)
    assert split.all().sort().values.tolist() == list(range(200))
    assert [len(split.train), len(split.val), len(split.test)] == [140, 30, 30]
    assert abs(int((labels[split.test] == 1).sum()) - 6) <= 1
    assert 199 in split.train


def test_seed_determines_the_split():
    labels = torch.arange(100) % 2
    first, repeated, other = (random_split(labels, Settings(seed=s), FRACTIONS) for s in (1, 1, 2))
    assert torch.equal(first.test, repeated.test)
    assert not torch.equal(first.test, other.test)


def test_consecutive_seeds_test_each_item_once():
    labels = torch.arange(103) % 3
    folds = [random_split(labels, Settings(folds=10, seed=seed), FRACTIONS) for seed in range(10)]
    assert torch.cat([fold.test for fold in folds]).sort().values.tolist() == list(range(103))
    assert all(len(fold.all()) == 103 and len(fold.val) == 15 for fold in folds)


def test_overlapping_parts_are_rejected():
    with pytest.raises(ValueError, match="item 2 occurs more than once"):
        Split([0, 1, 2], [3], [2, 4])


def test_too_few_items_are_rejected():
    with pytest.raises(ValueError, match="none to train on"):
        random_split(torch.tensor([0, 1]), Settings(), FRACTIONS)


def to_lists(split):
    return [split.train.tolist(), split.val.tolist(), split.test.tolist()]


def test_public_split_selects_a_column_by_seed_and_tests_on_the_remaining_items():
    masks = [torch.eye(4, 2).bool(), torch.eye(4, 2).bool().flip(0), None]
    split = create_split(torch.tensor([0, 1, 0, -1]), Settings(seed=3), FRACTIONS, masks)
    assert to_lists(split) == [[1], [2], [0]]


def test_sizes_replace_public_masks_but_not_a_split_column():
    strata, masks = torch.zeros(30).long(), list(torch.eye(3).bool().repeat_interleave(10, 1))
    assert to_lists(create_split(strata, Settings(val=0), FRACTIONS, masks))[1] == []
    assert create_split(strata, Settings(test=0.3), FRACTIONS, masks).origin == "random"
    resized = create_split(strata, Settings(val=0.25), FRACTIONS, masks, is_column=True)
    assert resized.test.tolist() == list(range(20, 30)) and len(resized.val) == 5
    with pytest.raises(ValueError, match="determines the test set"):
        create_split(strata, Settings(test=0.3), FRACTIONS, masks, is_column=True)


def test_temporal_split_orders_the_parts_and_does_not_separate_equal_times():
    times = torch.randint(30, (200,)).double()
    split = create_split(torch.zeros(200).long(), Settings(), FRACTIONS, times=times)
    assert times[split.train].max() < times[split.val].min()
    assert times[split.val].max() < times[split.test].min()
    assert len(split.all()) == 200 and abs(len(split.test) - 30) <= 6
    with pytest.raises(ValueError, match="2 distinct value"):
        create_split(torch.zeros(200).long(), Settings(), FRACTIONS, times=times % 2)


def test_split_column_of_a_node_table_is_the_split(tmp_path):
    parts = ["train", "val", "test"] * 10
    nodes = pd.DataFrame({"id": range(30), "label": list("ab") * 15, "split": parts})
    nodes.to_csv(tmp_path / "nodes.csv", index=False)
    (tmp_path / "edges.csv").write_text("source,target\n0,1\n1,2\n")
    graph = load(tmp_path / "edges.csv", nodes=tmp_path / "nodes.csv")
    assert to_lists(TASKS["node"](graph, Settings()).split) == [
        list(range(i, 30, 3)) for i in range(3)
    ]


@pytest.mark.parametrize("option", ["time_column", "split_column"])
def test_edge_splits_from_columns_keep_held_out_rows_out_of_training(option, tmp_path):
    source, target = torch.randint(40, (2, 300)).tolist()
    column = range(300) if option == "time_column" else ["train"] * 200 + ["val", "test"] * 50
    table = pd.DataFrame(
        {"source": source, "target": target, "kind": list("ab") * 150, "c": column}
    )
    table.drop_duplicates(["source", "target"]).to_csv(tmp_path / "edges.csv", index=False)
    graph = load(tmp_path / "edges.csv", directed=True, edge_label="kind", **{option: "c"})
    task, data = TASKS["edge"](graph, Settings()), graph.data
    if option == "time_column":
        is_past = data.edge_time < data.edge_time[task.split.val].min()
        assert data.edge_time[task.split.val].max() < data.edge_time[task.split.test].min()
        assert is_past[task.split.train].all()
        assert torch.equal(task.full_batch.edge_index, data.edge_index[:, is_past])
    else:
        assert data.edge_train_mask[task.split.train].all()
        assert torch.equal(task.split.test, data.edge_test_mask.nonzero()[:, 0])
