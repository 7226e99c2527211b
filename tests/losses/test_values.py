"""The losses other than SLP, against worked values and their formulas."""

import math

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.testing import assert_close
from torchvision.ops import sigmoid_focal_loss

from slp_lightning.losses import (
    ASL,
    BCE,
    LC,
    LDAM,
    LPL,
    LPLE,
    NTR,
    ZLPR,
    ClassBalanced,
    Focal,
    InverseFrequency,
    MultiLabelLoss,
    Rebalanced,
    TwoWay,
)
from tests.losses import worked_values
from tests.losses.samples import batch, set_up, value_and_gradient

# Four labels, on 7, 5, 3 and 1 of 12 rows.
TRAIN_TARGETS = torch.tensor(worked_values.TRAIN_TARGETS)[:, :4]
COUNTS = torch.tensor([7.0, 5, 3, 1])
LOGITS, TARGETS = (torch.tensor(matrix)[:, :4].float() for matrix in worked_values.BATCHES[-1])

SMALL_LOGITS = torch.tensor([[2, -1, 0.5], [-0.5, 1.5, -4]])
SMALL_TARGETS = torch.tensor([[1, 0, 0], [0, 1, 1]])


def assert_matches(loss, formula, logits=LOGITS, targets=TARGETS):
    """Equal in value and gradient to the mean of `formula(logits)`."""
    logits = logits.detach().requires_grad_()
    expected = formula(logits).mean()
    assert_close(
        value_and_gradient(loss, logits, targets), (expected, *torch.autograd.grad(expected, logits))
    )


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ((Focal(2.0, 0.5),), 0.0597621),
        ((Focal(2.0, 0.5), ClassBalanced(0.9)), 0.0437633),
        ((BCE(), Rebalanced(0.9)), 0.2701789),
        ((Focal(2.0, 0.5), Rebalanced(0.9)), 0.0432229),
        ((BCE(), Rebalanced(0.9), NTR(0.05, 2.0)), 0.1584735),
        ((Focal(2.0, 0.5), Rebalanced(0.9), NTR(0.05, 2.0)), 0.0343986),
    ],
)
def test_values_from_the_program_of_huang_et_al(parts, expected):
    loss = set_up(*parts, train_targets=TRAIN_TARGETS)
    assert loss(LOGITS, TARGETS).item() == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize(
    ("base", "reduction", "expected"),
    [
        (BCE(), "sum", 6.107907),
        (BCE(), "sum_labels", 6.107907 / 2),
        (BCE(), "mean", 6.107907 / 6),
        (ASL(), "sum", 4.442879),
        (ZLPR(), "mean", 2.863645),
        (ZLPR(), "sum_labels", 2.863645),
        (ZLPR(), "sum", 2.863645 * 2),
        (TwoWay(), "mean", 3.883848),
    ],
)
@pytest.mark.parametrize("scale", [1, 10])
def test_worked_values(base, reduction, scale, expected):
    loss = MultiLabelLoss(base, scale=scale, reduction=reduction)
    assert loss(SMALL_LOGITS, SMALL_TARGETS).item() == pytest.approx(scale * expected, rel=1e-6)


@pytest.mark.parametrize("gamma", [0.0, 0.5, 2.0])
def test_focal_matches_torchvision(gamma):
    assert_matches(MultiLabelLoss(Focal(gamma)), lambda z: sigmoid_focal_loss(z, TARGETS, -1, gamma))


def test_focal_sends_back_no_denormal_gradient():
    logits = torch.linspace(-80, 0, 1000)[None]
    _, gradient = value_and_gradient(MultiLabelLoss(Focal()), logits, torch.zeros_like(logits))
    assert ((gradient == 0) | (gradient > torch.finfo(torch.float32).tiny)).all()
    assert (gradient[logits > -15] > 0).all()


def test_asl_without_powers_and_margin_is_bce():
    assert_matches(MultiLabelLoss(ASL(0, 0, 0)), lambda z: bce(z, TARGETS))


def test_asl_has_no_gradient_through_its_powers():
    def formula(z):
        p = z.sigmoid()
        q = (p - 0.1).clamp(min=0)
        return -TARGETS * (1 - p.detach()) * p.log() - (1 - TARGETS) * q.detach() ** 3 * (1 - q).log()

    assert_matches(MultiLabelLoss(ASL(1, 3, 0.1)), formula)


@pytest.mark.parametrize("base", [ZLPR(), TwoWay()])
def test_masking_a_label_is_like_dropping_it(base):
    logits, targets = batch()
    mask = (torch.arange(6) > 0).expand_as(targets)
    loss = MultiLabelLoss(base)
    assert_close(loss(logits, targets, mask), loss(logits[:, 1:], targets[:, 1:]))


def test_two_way_ignores_a_constant_and_is_zero_without_positives():
    loss = MultiLabelLoss(TwoWay())
    assert_close(loss(LOGITS + 5, TARGETS), loss(LOGITS, TARGETS))
    assert loss(LOGITS, torch.zeros_like(TARGETS)) == 0


def test_inverse_frequency():
    weights = (12 / COUNTS).sqrt()
    loss = set_up(weighting=InverseFrequency(), train_targets=TRAIN_TARGETS)
    assert_matches(loss, lambda z: bce(z, TARGETS, weights / weights.max()))


def test_rebalanced_finds_mu_between_the_mean_and_the_median():
    # Counts 3 and 1: the positives have r = 1, 1, 1/4 and 3/4.
    train_targets = [[1, 0], [1, 0], [1, 1], [0, 0]]
    found = set_up(weighting=Rebalanced(), train_targets=train_targets)
    given = set_up(weighting=Rebalanced(mu=(0.75 + 0.875) / 2), train_targets=train_targets)
    assert found.weighting.midpoint == pytest.approx(0.8125)
    assert_close(found(*batch(num_labels=2)), given(*batch(num_labels=2)))


def test_ntr_counts_only_the_rows_where_a_label_is_known():
    loss = MultiLabelLoss(perturbation=NTR(kappa=1.0, neg_scale=1.0))
    loss.setup([[1], [0], [0], [0], [1]], unknown=[[0], [0], [0], [1], [1]])
    assert loss(torch.zeros(1, 1), torch.ones(1, 1)).item() == pytest.approx(math.log(3))


def test_ldam():
    loss = set_up(perturbation=LDAM(), train_targets=TRAIN_TARGETS)
    assert_matches(loss, lambda z: bce(z - 0.5 * COUNTS**-0.25 * TARGETS, TARGETS))


def test_lc_starts_as_the_identity_and_treats_the_two_sides_apart():
    loss = set_up(perturbation=LC(lr_factor=0.02), train_targets=TRAIN_TARGETS)
    assert loss.perturbation.lr_factor == 0.02
    assert_matches(loss, lambda z: bce(z, TARGETS))
    for name, value in {"pos_scale": 2, "pos_shift": -1, "neg_scale": 0.5, "neg_shift": 3}.items():
        getattr(loss.perturbation, name).data.fill_(value)
    assert_matches(loss, lambda z: bce(TARGETS * (2 * z - 1) + (1 - TARGETS) * (z / 2 + 3), TARGETS))


@pytest.mark.parametrize(
    ("head_share", "bounds"),
    [
        (0.5, [-2.1, -0.1 - 10 / 7, 0.1 + 2 / 3, 2.1]),
        (0.0, [0.1 + 2 / 7, 0.1 + 2 / 5, 0.1 + 2 / 3, 2.1]),
        (1.0, [-2.1, -0.1 - 10 / 7, -0.1 - 6 / 7, -0.1 - 2 / 7]),
    ],
)
def test_lpl_and_lple(head_share, bounds):
    # With the labels reversed, so that the head is not simply the first columns.
    bounds, train_targets = torch.tensor(bounds).flip(0), TRAIN_TARGETS.flip(1)
    lpl, lple = (
        set_up(perturbation=kind(head_share, eps=0.1, delta_eps=2.0), train_targets=train_targets)
        for kind in (LPL, LPLE)
    )
    assert_matches(lpl, lambda z: bce(z + bounds * (z.sigmoid() - TARGETS).detach(), TARGETS))
    assert_matches(lple, lambda z: bce(z - bounds, TARGETS))
