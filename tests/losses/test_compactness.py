"""The compactness penalty, on a worked value."""

import pytest
import torch

from slp_lightning.losses import Compactness, MultiLabelLoss


def test_each_side_is_drawn_to_the_mean_of_its_known_entries():
    logits = torch.tensor([[1.0], [3.0], [-2.0], [-6.0], [9.0]])
    targets = torch.tensor([[1], [1], [0], [0], [0]])
    mask = torch.arange(5)[:, None] < 4
    loss = MultiLabelLoss(perturbation=Compactness(k=30), reduction="sum")
    loss.setup(targets)
    penalty = loss(logits, targets, mask) - loss.eval()(logits, targets, mask)
    assert penalty.item() == pytest.approx(30 / (2 * 5) * (1 + 1 + 4 + 4))
