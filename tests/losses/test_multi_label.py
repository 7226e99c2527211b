"""How the parts are joined: the inputs taken, the reductions, and the mistakes refused."""

import numpy as np
import pytest
import torch
from jsonargparse import ArgumentParser
from scipy import sparse
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.testing import assert_close
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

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
    "sparse tensor": lambda matrix: matrix.float().to_sparse(),
    "smoothed": lambda matrix: 0.05 + 0.9 * matrix,
    "csr_array": lambda matrix: sparse.csr_array(matrix.bool().numpy()),
    "coo_matrix": lambda matrix: sparse.coo_matrix(matrix.numpy()),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_setup_takes_any_form_of_matrix(form):
    targets, known = long_tailed(600), some_known((600, 6))
    labels = TrainingLabels(form(targets), form(~known))
    assert labels.label_counts.tolist() == (targets * known).sum(0).tolist()
    assert labels.negative_counts.tolist() == ((1 - targets) * known).sum(0).tolist()


@pytest.mark.parametrize(
    ("rows", "num_labels", "expected"),
    [
        ([[2, 0], [], [1]], None, [[1, 0, 1], [0, 0, 0], [0, 1, 0]]),
        ([{0, 1}, torch.tensor([1, 2])], 4, [[1, 1, 0, 0], [0, 1, 1, 0]]),
        ([[0], [1]], 2, [[1, 0], [0, 1]]),
        ([[0, 1], [1, 0]], None, [[0, 1], [1, 0]]),
    ],
)
def test_setup_takes_label_ids_unless_they_are_a_matrix(rows, num_labels, expected):
    loss = MultiLabelLoss()
    loss.setup(rows, num_labels=num_labels)
    assert loss.train_labels.positives.toarray().tolist() == expected


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"batch_size": 16, "shuffle": True, "drop_last": True}, 50),
        ({"batch_size": 16, "sampler": WeightedRandomSampler(torch.arange(50.0) + 1, 200)}, 50),
        ({"batch_size": 16, "sampler": SubsetRandomSampler(range(30))}, 30),
        ({"batch_sampler": [[2, 0], [1, 2]]}, 3),
    ],
)
def test_setup_counts_each_row_of_a_loader_once_and_draws_no_random_number(options, rows):
    targets, known = long_tailed(50), some_known((50, 6))
    loader = DataLoader(TensorDataset(torch.zeros(50), targets, known), **options)
    random_state = torch.get_rng_state()
    labels = set_up(train_targets=loader).train_labels
    assert labels.positives.toarray().tolist() == (targets * known)[:rows].tolist()
    assert labels.unknown.toarray().tolist() == (~known)[:rows].tolist()
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("item", [lambda row: {"input_ids": 0, "labels": row}, lambda row: ("text", row, 7)])
def test_setup_finds_the_targets_in_dicts_and_beside_row_numbers(item):
    targets = long_tailed(50)
    labels = set_up(train_targets=DataLoader(list(map(item, targets)), batch_size=8)).train_labels
    assert labels.label_counts.tolist() == targets.sum(0).tolist() and not labels.unknown.nnz


def test_a_state_dict_restores_unknown_labels_but_does_not_replace_those_of_setup():
    first, loaded, other = (MultiLabelLoss(weighting=Rebalanced()) for _ in range(3))
    first.setup(long_tailed(60), ~some_known((60, 6)))
    other.setup(long_tailed(9))
    for loss in (loaded, other):
        loss.load_state_dict(first.state_dict())
    assert loaded.train_labels.negative_counts.tolist() == first.train_labels.negative_counts.tolist()
    assert other.train_labels.positives.shape == (9, 6)
    assert not set_up(Focal()).state_dict()


def test_a_state_dict_of_an_earlier_release_loads_after_setup():
    first, resumed = set_up(perturbation=SLP()), set_up(perturbation=SLP())
    step(first, *batch())
    resumed.load_state_dict({k: v for k, v in first.state_dict().items() if k.startswith("perturbation.")})
    assert torch.equal(step(resumed, *batch(seed=2)), step(first, *batch(seed=2)))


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
        (lambda: TrainingLabels(np.array([[0, 1], [2, 0]])), r"train_targets\[1, 0\] is 2"),
        (lambda: TrainingLabels([[0, np.nan]]), r"train_targets\[0, 1\] is nan"),
        (lambda: TrainingLabels([0, 1, 1]), r"shape \(3,\)"),
        (lambda: TrainingLabels(np.zeros((0, 3))), r"shape \(0, 3\)"),
        (lambda: TrainingLabels([[0, 1, 0], [1, 0]]), "not a matrix of numbers"),
        (lambda: TrainingLabels([[0, 7], [1]], num_labels=5), "has 8 labels, but num_labels is 5"),
        (lambda: TrainingLabels(DataLoader(torch.ones(4, 2))), "give the training labels as a matrix"),
        (lambda: TrainingLabels(DataLoader([])), "gave no batch"),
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


def test_a_mask_is_found_in_a_batch_that_is_a_dict():
    rows = [{"labels": torch.tensor([1.0, 0]), "mask": torch.tensor([True, False])}] * 3
    assert TrainingLabels(DataLoader(rows, 2)).negative_counts.tolist() == [0, 0]


def test_a_loop_that_trains_in_evaluation_mode_is_told_so():
    slp = set_up(perturbation=SLP(), train_targets=torch.eye(3)).eval().perturbation
    with pytest.warns(UserWarning, match="SLP is off"):
        slp.update(torch.zeros(3, 3, requires_grad=True), torch.eye(3))
