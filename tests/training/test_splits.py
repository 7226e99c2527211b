import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from slp_lightning.data.formats import Rows
from slp_lightning.data.formats.rows import row_numbers
from slp_lightning.errors import InputError
from slp_lightning.utils.splitter import Splitter


def stratified_split(rows, fractions, seed):
    return Splitter(len(rows), rows.groups, seed).stratified_split(rows.targets, fractions)


def stratified_folds(rows, folds, seed):
    return Splitter(len(rows), rows.groups, seed).stratified_folds(rows.targets, folds)


def long_tailed(count, seed, groups=None):
    matrix = np.random.default_rng(seed).random((count, 40)) < 0.5 / np.arange(1, 41) ** 1.3
    names = [f"label {c}" for c in range(40)]
    return Rows("text", [""] * count, row_numbers(count), names, sparse.csr_array(matrix), groups=groups)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 120), st.booleans(), st.sampled_from([0, 0.1, 0.4]))
def test_parts_are_disjoint_and_every_label_is_trained_on(seed, count, grouped, test_fraction):
    groups = [f"g{g}" for g in np.random.default_rng(seed).integers(12, size=count)] if grouped else None
    rows = long_tailed(count, seed, groups)
    parts = stratified_split(rows, [0.2, test_fraction], seed)
    assert sorted(np.concatenate(parts)) == list(range(count))
    assert ((rows.take(parts[0]).label_counts > 0) == (rows.label_counts > 0)).all()
    assert test_fraction or not len(parts[2])
    assert all(map(np.array_equal, parts, stratified_split(rows, [0.2, test_fraction], seed)))
    if grouped:
        assert sum(len(set(rows.take(part).groups)) for part in parts) == len(set(groups))


def test_each_label_gets_its_share_far_closer_than_by_chance():
    rows = long_tailed(3000, 0)
    _, val, test = stratified_split(rows, [0.1, 0.2], seed=0)
    for part, fraction in ((val, 0.1), (test, 0.2)):
        assert abs(len(part) - 3000 * fraction) <= 2
        assert np.abs(rows.take(part).label_counts - fraction * rows.label_counts).max() <= 2


def test_folds_are_even_when_most_labels_have_one_row():
    common = long_tailed(3000, 0)
    targets = sparse.hstack([common.targets, sparse.eye_array(3000, 2800, dtype=bool)], format="csr")
    rows = Rows("text", common.inputs, common.ids, row_numbers(2840), targets)
    parts = stratified_folds(rows, 3, seed=0)
    assert sorted(np.concatenate(parts)) == list(range(3000))
    assert [len(part) for part in parts] == [1000] * 3


def test_folds_share_out_each_label_and_keep_groups_whole():
    rows = long_tailed(3000, 0)
    for part in stratified_folds(rows, 3, seed=0):
        assert np.abs(rows.take(part).label_counts - rows.label_counts / 3).max() <= 2
    rows = long_tailed(300, 0, [f"g{row // 5}" for row in range(300)])
    assert [len(set(rows.take(part).groups)) for part in stratified_folds(rows, 3, seed=0)] == [20] * 3


def test_the_split_of_stored_runs_stays_the_same():
    _, val, test = stratified_split(long_tailed(60, 0), [0.1, 0.1], seed=0)
    assert (val.tolist(), test.tolist()) == ([10, 25, 40, 41, 48, 59], [12, 17, 22, 27, 38, 56])


@pytest.mark.parametrize(
    "divide",
    [
        lambda splitter, targets: splitter.stratified_split(targets, [0.2, 0.2]),
        lambda splitter, targets: splitter.stratified_folds(targets, 3),
        lambda splitter, targets: splitter.random_folds(3),
        lambda splitter, targets: splitter.sampled_folds(100, 1000),
        lambda splitter, targets: splitter.cross_validation(1, 5),
    ],
)
def test_every_way_of_dividing_keeps_groups_whole(divide):
    groups = np.random.default_rng(0).integers(60, size=300).astype(str)
    parts = divide(Splitter(300, groups.tolist(), seed=0), long_tailed(300, 0).targets)
    assert len(parts) == 3
    assert all(map(len, parts))
    assert sorted(np.concatenate(parts)) == list(range(300))
    assert sum(len(set(groups[part])) for part in parts) == len(set(groups))


def test_a_sample_stops_at_its_size():
    folds = Splitter(1000, None, seed=0).sampled_folds(fold_rows=100, max_rows=250)
    assert [len(fold) for fold in folds] == [100, 100, 50]


def test_folds_follow_the_protocol_literally():
    def parts(rows):
        order = np.random.RandomState(0).permutation(len(rows))
        return [np.sort(rows[part]) for part in np.array_split(order, 10)]

    held_out = parts(np.arange(593))[0]
    rest = np.setdiff1d(np.arange(593), held_out)
    for fold, expected in enumerate(parts(rest)):
        train, val, test = Splitter(593, None, seed=0).cross_validation(fold, 10)
        assert val.tolist() == held_out.tolist()
        assert test.tolist() == expected.tolist()
        assert train.tolist() == np.setdiff1d(rest, expected).tolist()


@pytest.mark.parametrize(
    ("rows", "fold", "folds", "message"),
    [
        (100, 10, 10, "from 0 to 9"),
        (100, -1, 10, "from 0"),
        (100, 0, 1, "at least 2"),
        (11, 0, 10, "too few"),
    ],
)
def test_impossible_folds(rows, fold, folds, message):
    with pytest.raises(InputError, match=message):
        Splitter(rows, None, seed=0).cross_validation(fold, folds)
