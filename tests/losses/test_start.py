"""A loss's starting logits, against its real gradient on the whole training set."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from slp_lightning.errors import InputError
from slp_lightning.losses import (
    ASL,
    LDAM,
    LPL,
    NTR,
    SLP,
    ZLPR,
    Focal,
    MultiLabelLoss,
    Perturbation,
    Rebalanced,
)
from tests.losses.samples import long_tailed, set_up, some_known, value_and_gradient

PARTS = {
    "focal": lambda: (Focal(),),
    "ASL": lambda: (ASL(),),
    "R-BCE": lambda: (None, Rebalanced()),
    "LDAM": lambda: (None, None, LDAM(2.0)),
    "LPL": lambda: (Focal(), None, LPL()),
    "NTR": lambda: (Focal(), Rebalanced(), NTR(kappa=0.2, neg_scale=5)),
    "SLP": lambda: (Focal(), Rebalanced(), SLP(characteristics=["proportion", "cooccurrence"])),
    "SLP bound": lambda: (None, None, SLP(1.0, 3, "bound", characteristics=["proportion", "cooccurrence"])),
}


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", PARTS)
def test_the_gradient_changes_sign_there(name, masked):
    targets = long_tailed(400)
    known = some_known(targets.shape) | (not masked)
    loss = MultiLabelLoss(*PARTS[name]())
    loss.setup(targets, ~known)
    start = loss.starting_logits(targets, ~known)
    for side in (-1, 1):
        _, gradient = value_and_gradient(loss, (start + 0.08 * side).repeat(400, 1), targets, known)
        assert (gradient.sum(0).sign() == side).all()


@pytest.mark.parametrize("base", [None, ZLPR()])
def test_bce_and_the_ranking_losses_start_at_the_log_odds(base):
    targets = [[1, 0, 1], [0, 0, 1], [0, 0, 1], [0, 0, 1]]
    start = set_up(base, train_targets=targets).starting_logits(targets)
    assert_close(start.sigmoid(), torch.tensor([0.3, 0.1, 0.9]))


@pytest.mark.parametrize("name", PARTS)
def test_labels_on_no_row_on_every_row_and_never_known_start_on_their_side(name):
    targets, unknown = long_tailed(40), np.zeros((40, 6), dtype=bool)
    targets[:, 0], targets[:, 5], unknown[:, 4] = 1, 0, True
    loss = MultiLabelLoss(*PARTS[name]())
    loss.setup(targets, unknown)
    with torch.no_grad():
        start = loss.starting_logits(targets, unknown)
    assert start.abs().max() < 10 and start[0] > start[5]


def test_a_perturbation_that_may_need_real_rows_is_not_called():
    class NeedsRows(Perturbation):
        def forward(self, base, logits, targets):
            raise AssertionError

    start = set_up(Focal(), None, NeedsRows()).starting_logits(long_tailed(60))
    assert torch.equal(start, set_up(Focal()).starting_logits(long_tailed(60)))


def test_it_asks_for_setup():
    with pytest.raises(InputError, match="NTR needs the training labels"):
        MultiLabelLoss(perturbation=NTR()).starting_logits(long_tailed(9))
