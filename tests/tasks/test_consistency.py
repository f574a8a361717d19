"""The loss on unlabeled nodes."""

import pytest
import torch
from torch.testing import assert_close

from manifoldnn.tasks import Split, train
from manifoldnn.tasks.training.consistency import sharpen_probabilities

FEW_LABELS = Split(torch.arange(6), [], torch.arange(6, 120))
OPTIONS = {"items": FEW_LABELS, "conv": "gcn", "input_dropout": 0.5, "progress": False}


@pytest.mark.parametrize("balance", [0, 0.5, 1])
def test_sharpening_raises_confidence_and_keeps_class_frequencies(balance):
    logits = torch.randn(4000, 3) / 2 + torch.tensor([0.5, 0, -0.5])
    sharpened, before = (
        sharpen_probabilities(logits, torch.tensor([0, 1, 2, 2]), balance),
        logits.softmax(1),
    )
    frequencies = (1 - balance) * before.mean(0) + balance * torch.tensor([0.25, 0.25, 0.5])
    assert_close(sharpened.sum(1), torch.ones(4000))
    assert_close(sharpened.mean(0), frequencies, atol=0.06, rtol=0)
    assert sharpened.amax(1).mean() > before.amax(1).mean() + 0.15


def test_class_that_is_never_predicted_gives_no_nan():
    assert (
        sharpen_probabilities(torch.tensor([[500.0, -500], [400, -400]]), torch.arange(2), 1)
        .isfinite()
        .all()
    )


def test_consistency_makes_unlabeled_nodes_more_confident(data):
    def compute_confidence(weight):
        model = train(data, consistency=weight, epochs=60, weight_decay=0.1, **OPTIONS)
        return model.predict(data).filter(like="p_").max(axis=1)[6:].mean()

    assert compute_confidence(5) > compute_confidence(0) + 0.02


def test_consistency_reads_no_label_outside_the_training_set(data, have_equal_weights):
    options = OPTIONS | {"consistency": 1, "balance": 1}
    before = train(data, epochs=5, **options)
    data.y[6:] = 0
    assert have_equal_weights(before, train(data, epochs=5, **options))
