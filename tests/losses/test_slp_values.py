"""SLP against worked values, and against its definition written out in loops."""

import math

import pytest
import torch
from torch.testing import assert_close

from benchmarks.slp_readings import InsideNegativeScale, OppositeSign
from slp_lightning.errors import InputError
from slp_lightning.losses import BCE, SLP, Focal, MultiLabelLoss, Rebalanced
from slp_lightning.losses.slp import coefficients, perturbation
from tests.losses.samples import batch, long_tailed, set_up, some_known, step, value_and_gradient
from tests.losses.slow_slp import SlowSLP
from tests.losses.worked_values import BATCHES, SLP_CASES, TRAIN_TARGETS


def close(actual, expected, tolerance=1e-9):
    assert_close(actual.double(), torch.as_tensor(expected).double(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("case", SLP_CASES, ids=lambda case: str(case["settings"]))
def test_worked_values(case):
    slp = SLP(**{"relax": 1.0} | case["settings"])
    loss = set_up(perturbation=slp, train_targets=TRAIN_TARGETS)
    for logits, targets in BATCHES:
        value = step(loss, torch.tensor(logits), torch.tensor(targets))

    close(value, case["loss"], 1e-6)
    for name in ("cof", "eta", "hardness", "shifts"):
        close(getattr(slp, name), case[name], 2e-6)
    close(slp.bounds, torch.tensor(case["hardness"]) * (1 - 2 * torch.eye(5)), 2e-6)


def bce(z, y):
    return torch.log1p(z.exp()) - y * z


def focal(z, y):
    return 0.5 * (1 - z.sigmoid() if y else z.sigmoid()) ** 2 * bce(z, y)


def rebalanced(counts):
    def weight(present, c):
        if not present:
            return 1.1
        ratio = (1 / counts[c]) / sum(1 / counts[j] for j in present)
        return 0.1 + 1 / (1 + math.exp(-10 * (ratio - 0.3)))

    return weight


def check_against_loops(
    settings, weighted=False, masked=False, seed=0, dtype=torch.float64, tolerance=1e-9, kind=SLP
):
    settings = {"relax": 1.0} | settings  # So that the cells below the threshold are checked too.
    train_targets = long_tailed(50, 7, seed)
    train_targets[:, 5] = 0  # On no training row, though it may turn up in a batch.
    train_targets[:, 0] |= train_targets[:, 4]  # Leaves cell (0, 4) empty.
    train_known = some_known(train_targets.shape, seed) if masked else torch.ones_like(train_targets).bool()
    counts = (train_targets * train_known).sum(0).clamp(min=1).tolist()

    slow = SlowSLP(train_targets.tolist(), train_known.tolist(), **settings)
    slp = kind(**settings)
    parts = (Focal(2.0, 0.5), Rebalanced(0.3)) if weighted else (BCE(), None)
    loss = MultiLabelLoss(*parts, slp).to(dtype)
    loss.setup(train_targets, ~train_known if masked else None)

    for number, rows in enumerate([12, 1, 9], start=10 * seed + 1):
        logits, targets = batch(rows, 7, number, dtype)
        targets[1:2] = 0
        mask = some_known(targets.shape, number) if masked else None
        known = mask.tolist() if masked else None
        value, gradient = value_and_gradient(loss, logits, targets, mask)
        slow.update(logits.tolist(), targets.tolist(), known)
        close(slp.shifts, slow.matrix(slow.shifts), tolerance)

    definition = (focal, rebalanced(counts)) if weighted else (bce, lambda present, c: 1.0)
    expected = slow.loss(logits.double(), targets.tolist(), known, *definition)
    close(value, expected.detach(), tolerance)
    close(gradient, torch.autograd.grad(expected, logits)[0], tolerance)
    close(slp.eta, torch.tensor(slow.eta, dtype=torch.float64), tolerance)
    for name in ("cof", "hardness", "variance"):
        close(getattr(slp, name), slow.matrix(getattr(slow, name)), tolerance)
    return slp, slow


@pytest.mark.parametrize("masked", [False, True], ids=["known", "masked"])
@pytest.mark.parametrize("weighted", [False, True], ids=["bce", "r_focal"])
@pytest.mark.parametrize("v", [None, 3])
@pytest.mark.parametrize("solver", ["pgd", "fixed", "bound"])
def test_matches_the_loops(solver, v, weighted, masked):
    _, slow = check_against_loops({"solver": solver, "v": v}, weighted, masked, seed=2 * weighted + masked)
    assert len(slow.shifts) < len(slow.live) < 7 * 7, "some cells should be absent, and some dead"


@pytest.mark.parametrize(
    "settings",
    [
        {"characteristics": ["proportion"]},
        {"characteristics": ["variance"]},
        {"characteristics": ["cooccurrence"]},
        {"characteristics": ["cooccurrence"], "v": 2},
        {"characteristics": ["proportion", "variance"]},
        {"characteristics": ["proportion", "cooccurrence"]},
        {"characteristics": ["variance", "cooccurrence"]},
        {"log_proportion": True, "relax": 0.0},
        {"relax": 0.4, "solver": "fixed", "steps": 3},
        {"alpha": 0.6, "beta": 0.2, "step": 0.03, "delta_eps": 1.0},
        {"unbiased_variance": True},
        {"v": 0},
        {"v": 5},
    ],
    ids=str,
)
def test_options_match_the_loops(settings):
    check_against_loops(settings, weighted=True, seed=4)


@pytest.mark.parametrize("v", [None, 5])
def test_coefficients_below_the_floor(v):
    _, slow = check_against_loops({"floor": 0.2, "v": v}, seed=5)
    assert min(slow.cof.values()) < 0.2 < max(slow.cof.values())


def test_float32_matches_the_loops():
    check_against_loops({"solver": "fixed"}, weighted=True, dtype=torch.float32, tolerance=1e-5)


@pytest.mark.parametrize("masked", [False, True], ids=["known", "masked"])
@pytest.mark.parametrize("solver", ["pgd", "fixed", "bound"])
def test_the_padded_pairs_of_an_accelerator_match_the_loops(solver, masked, monkeypatch):
    monkeypatch.setattr(perturbation, "should_pad", lambda targets: True)
    check_against_loops({"solver": solver}, weighted=True, masked=masked)


def test_a_table_read_in_several_blocks_matches_the_loops(monkeypatch):
    monkeypatch.setattr(coefficients, "BLOCK_CELLS", 21)
    check_against_loops({"v": 2}, masked=True)


@pytest.mark.parametrize("solver", ["pgd", "fixed"])
def test_cells_solved_in_several_blocks_match_the_loops(solver, monkeypatch):
    monkeypatch.setattr("slp_lightning.losses.slp.solver.CACHED_ENTRIES", 1)
    monkeypatch.setattr("slp_lightning.losses.slp.solver.MIN_TASKS", 3)
    check_against_loops({"solver": solver}, weighted=True, masked=True)


def test_the_ingredients_and_the_summary_match_the_loops():
    slp, slow = check_against_loops({}, masked=True, seed=6)
    for name, values in slow.ingredients.items():
        close(getattr(slp, f"scaled_{name}"), slow.matrix(values))
    assert sorted(map(tuple, slp.live.nonzero().tolist())) == sorted(slow.live)

    positive = [shift for (c, j), shift in slow.shifts.items() if c == j]
    negative = [shift for (c, j), shift in slow.shifts.items() if c != j]
    bounds = [abs(slow.hardness[c, j]) for c, j in slow.shifts if c in (1, 2)]
    summary = slp.summary({"some": [1, 2], "none": []})
    assert {name: value.item() for name, value in summary.items()} == pytest.approx(
        {
            "some/bound": sum(bounds) / len(bounds),
            "some/shift": (slow.shifts[1, 1] + slow.shifts[2, 2]) / 2,
            "eta": slow.eta,
            "harder_share": sum(slow.hardness[cell] > 0 for cell in slow.shifts) / len(slow.shifts),
            "positive_shift": sum(positive) / len(positive),
            "negative_shift": sum(negative) / len(negative),
        }
    )


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_non_finite_logits_stay_out_of_the_statistics(bad):
    slp, slow = SLP(solver="fixed"), SlowSLP(long_tailed(60).tolist(), solver="fixed", relax=0.0)
    loss = set_up(perturbation=slp)
    logits, targets = batch(12)
    logits = logits.detach()
    logits[0], logits[3, 1] = bad, bad

    assert not step(loss, logits, targets).isfinite(), "a gradient scaler must still see the overflow"
    slow.update(logits.tolist(), targets.tolist())
    close(slp.variance, slow.matrix(slow.variance), 1e-5)
    close(slp.shifts, slow.matrix(slow.shifts), 1e-5)
    assert step(loss, *batch(seed=2)).isfinite()


def test_by_default_no_cell_is_made_easier():
    default, eased = (set_up(perturbation=slp).perturbation for slp in (SLP(), SLP(relax=1)))
    assert eased.hardness.min() < 0
    assert torch.equal(default.hardness, eased.hardness.clamp(min=0))


@pytest.mark.parametrize("settings", [{}, {"v": 2}, {"characteristics": ["cooccurrence"]}], ids=str)
def test_the_public_formulas_match_the_loops(settings):
    class Same(SLP):
        def threshold(self, cof):
            return super().threshold(cof)

    check_against_loops(settings, weighted=True, masked=True, kind=Same)
    starts = [set_up(Focal(), None, kind(**settings)).starting_logits() for kind in (SLP, Same)]
    close(*starts, 1e-4)


class NoVariance(SLP):
    def coefficient(self, proportion, variance, cooccurrence):
        return proportion + cooccurrence


class FixedThreshold(SLP):
    def threshold(self, cof):
        return 1 / 6


class Linear(SLP):
    def bound(self, cof, eta):
        return cof - eta


@pytest.mark.parametrize(
    ("kind", "positive", "negative"),
    [
        (SLP, math.log(2), math.log(2)),
        (NoVariance, math.log(4 / 3), math.log(8 / 3)),
        (FixedThreshold, math.log(4), math.log(4)),
        (Linear, 1 / 3, 1 / 3),
    ],
)
def test_overriding_a_formula_changes_the_loss_by_the_worked_value(kind, positive, negative):
    # The scaled proportion is 1 in the cells (1, 1) and (0, 1), and the co-occurrence in (0, 1). All else is
    # 0, so cof is 2/3 in those two cells, and eta is 1/3. The batch has one entry in each of them.
    train_targets = [[1, 0]] * 4 + [[1, 1], [0, 1], [0, 0]]
    loss = set_up(perturbation=kind(delta_eps=1.0, solver="bound"), train_targets=train_targets)
    value = step(loss, torch.zeros(1, 2), torch.tensor([[0, 1]]))
    close(value, (math.log1p(math.exp(positive)) + math.log1p(math.exp(negative))) / 2, 1e-6)
    close(loss.perturbation.bounds[:, 1], [negative, -positive], 1e-6)


def test_overriding_a_view_is_refused():
    with pytest.raises(InputError, match=r"overrides `cof`.* override the method `coefficient`"):
        type("Mine", (SLP,), {"cof": property(lambda self: 0)})


@pytest.mark.parametrize("low", [0.05, 0.3])
@pytest.mark.parametrize("base", [bce, focal])
def test_soft_targets_get_the_shifts_of_their_nearer_side(low, base):
    logits, hard = batch(12, dtype=torch.float64)
    slow = SlowSLP(long_tailed(60).tolist(), relax=0.0)
    slow.update(logits.tolist(), hard.tolist())
    expected = slow.loss(
        logits, hard.tolist(), None, lambda z, y: (1 - low) * base(z, y) + low * base(z, 1 - y), lambda *_: 1
    )
    loss = MultiLabelLoss(BCE() if base is bce else Focal(2.0, 0.5), None, SLP()).double()
    loss.setup(long_tailed(60))
    close(step(loss, logits, (hard.double() - low).abs()), expected)
    assert loss.perturbation.shifts.abs().max() > 0.1


def test_the_two_other_readings_of_the_paper():
    train_targets, row = [[1, 0]] * 4 + [[1, 1], [0, 1], [0, 0]], (torch.zeros(1, 2), torch.tensor([[0, 1]]))
    # As above, both bounds are log 2. NTR's scale doubles the negative's logit, and halves its loss.
    inside = set_up(None, None, InsideNegativeScale(delta_eps=1, solver="bound"), train_targets=train_targets)
    close(step(inside, *row), (math.log(3) + math.log(5) / 2) / 2, 1e-6)
    opposite = set_up(None, None, OppositeSign(1, solver="bound", relax=1), train_targets=train_targets)
    close(step(opposite, *row), math.log(1.5), 1e-6)
