"""How the parts are joined: the inputs taken, the reductions, and the mistakes refused."""

import numpy as np
import pytest
import torch
from jsonargparse import ArgumentParser
from scipy import sparse
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.testing import assert_close

from slp_lightning.errors import InputError
from slp_lightning.losses import (
    BCE,
    LDAM,
    NTR,
    SLP,
    ZLPR,
    ClassBalanced,
    Focal,
    MultiLabelLoss,
    Rebalanced,
    TrainingLabels,
    TwoWay,
)
from tests.losses.samples import batch, long_tailed, set_up, some_known, step

FORMS = {
    "tensor": lambda matrix: matrix,
    "bfloat16": lambda matrix: matrix.bfloat16(),
    "array": lambda matrix: matrix.numpy(),
    "list": lambda matrix: matrix.tolist(),
    "csr_array": lambda matrix: sparse.csr_array(matrix.bool().numpy()),
    "coo_matrix": lambda matrix: sparse.coo_matrix(matrix.numpy()),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_setup_takes_any_form_of_matrix(form):
    targets, known = long_tailed(600), some_known((600, 6))
    labels = TrainingLabels(form(targets), form(~known))
    assert labels.label_counts.tolist() == (targets * known).sum(0).tolist()
    assert labels.negative_counts.tolist() == ((1 - targets) * known).sum(0).tolist()


def test_an_unknown_target_may_hold_a_placeholder():
    labels = TrainingLabels([[1, np.nan], [-1, 1]], unknown=[[0, 1], [1, 0]])
    assert labels.positives.toarray().tolist() == [[True, False], [False, True]]


def test_sparse_targets_stay_sparse_and_unchanged():
    targets = sparse.eye_array(300_000, dtype=bool, format="csr")  # 90 GB if it were dense.
    unknown = sparse.csr_array(([True], ([0], [0])), shape=targets.shape)
    loss = MultiLabelLoss(weighting=Rebalanced(), perturbation=NTR())
    loss.setup(targets, unknown)
    assert loss.num_labels == targets.sum() == 300_000


@pytest.mark.parametrize(("reduction", "divisor"), [("mean", None), ("sum_labels", 10), ("sum", 1)])
def test_reductions_with_a_mask(reduction, divisor):
    logits, targets = batch()
    mask = some_known(targets.shape)
    total = bce(logits[mask], targets[mask].float(), reduction="sum")
    loss = MultiLabelLoss(scale=3.0, reduction=reduction)
    assert_close(loss(logits, targets, mask), 3 * total / (divisor or mask.sum()))


def test_is_plain():
    assert MultiLabelLoss().is_plain and MultiLabelLoss(BCE()).is_plain
    others = {
        "base": Focal(),
        "weighting": Rebalanced(),
        "perturbation": NTR(),
        "scale": 2,
        "reduction": "sum",
    }
    assert not any(MultiLabelLoss(**{name: value}).is_plain for name, value in others.items())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: MultiLabelLoss(ZLPR(), perturbation=SLP()), "SLP acts on each entry's own loss, and ZLPR"),
        (lambda: MultiLabelLoss(TwoWay(), ClassBalanced()), "ClassBalanced acts on each entry"),
        (lambda: MultiLabelLoss(weighting=LDAM()), "give an instance of Weighting"),
        (lambda: MultiLabelLoss(Focal), "give an instance of BaseLoss"),
        (lambda: MultiLabelLoss(reduction="maen"), "Did you mean 'mean'"),
        (lambda: ClassBalanced(beta=1.0), "at least 0 and below 1"),
        (lambda: SLP(v=6), "v=6: .* at most 5"),
        (lambda: SLP(steps=2.5), "whole number"),
        (lambda: SLP(solver="fix"), "Did you mean 'fixed'"),
        (lambda: SLP(characteristics=["co-occurrence"]), "Did you mean 'cooccurrence'"),
        (lambda: SLP(characteristics="variance"), "give a list"),
        (lambda: SLP(characteristics=[]), "leaves nothing"),
        (lambda: SLP(characteristics=["variance"], alpha=1.0), "leaves nothing"),
        (lambda: TrainingLabels([[0, 1], [2, 0]]), r"train_targets\[1, 0\] is 2"),
        (lambda: TrainingLabels([[0, np.nan]]), r"train_targets\[0, 1\] is nan"),
        (lambda: TrainingLabels([0, 1, 1]), r"shape \(3,\)"),
        (lambda: TrainingLabels(np.zeros((0, 3))), r"shape \(0, 3\)"),
        (lambda: TrainingLabels([[0, 1], [1]]), "not a matrix of numbers"),
        (lambda: TrainingLabels([["cat", "dog"]]), "not a matrix of numbers"),
        (lambda: TrainingLabels([[0, 1]], unknown=[[0]]), "one flag for each target"),
        (lambda: set_up()(*batch(num_labels=5)), "have 5 labels, but the loss was set up with 6"),
        (lambda: MultiLabelLoss()(torch.zeros(3), torch.zeros(3)), "give rows x labels"),
        (lambda: MultiLabelLoss()(torch.zeros(2, 3), torch.zeros(2)), "shape of the targets"),
        (lambda: MultiLabelLoss()(*batch(), torch.ones(6)), "shape of the mask"),
        (lambda: step(set_up(perturbation=SLP()), *batch(rows=0)), "no rows"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


def test_a_loss_is_built_from_yaml():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--loss", type=MultiLabelLoss)
    config = parser.parse_string("""
        loss:
          class_path: MultiLabelLoss
          init_args:
            base: {class_path: Focal, init_args: {scale: 0.5}}
            weighting: Rebalanced
            perturbation: {class_path: SLP, init_args: {v: 3, solver: fixed, characteristics: [variance]}}
    """)
    parsed = parser.instantiate(parser.parse_string(parser.dump(config))).loss
    parsed.setup(long_tailed(60))
    built = set_up(Focal(scale=0.5), Rebalanced(), SLP(v=3, solver="fixed", characteristics=["variance"]))
    assert torch.equal(step(parsed, *batch()), step(built, *batch()))
