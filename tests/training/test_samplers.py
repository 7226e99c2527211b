import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from slp_lightning.data.formats import Rows
from slp_lightning.data.formats.rows import row_numbers
from slp_lightning.data.loader import Batches
from slp_lightning.data.samplers import ClassAware, CopyDecoupling, Matched, Shuffled

SAMPLERS = [Shuffled(), ClassAware(), CopyDecoupling()]


def rows_of(matrix):
    names = [f"label {c}" for c in range(matrix.shape[1])]
    return Rows("text", list(range(len(matrix))), row_numbers(len(matrix)), names, sparse.csr_array(matrix))


def skewed():
    """100 rows: 90 with label 0, two of which have label 1 as well; 6 with label 2; 4 with none."""
    matrix = np.zeros((100, 8), dtype=bool)
    matrix[:90, 0] = matrix[:2, 1] = matrix[90:96, 2] = True
    return matrix


def test_class_aware_visits_every_label_and_the_unlabelled_rows_equally():
    draws = ClassAware().draw(rows_of(skewed()).targets, np.random.default_rng(0)).rows
    assert len(draws) == 90 * 8 // 4
    counts = np.bincount(draws, minlength=100)
    assert counts[90:96].sum() == counts[96:].sum() == 45
    assert counts[:2].sum() >= 45
    assert np.ptp(counts[90:96]) <= 1 and counts[2:90].max() == 1


def test_copy_decoupling_masks_the_other_true_labels():
    batch = Batches(rows_of(skewed()), "train", 100, CopyDecoupling())[0]
    counted = batch.targets * batch.mask
    assert counted.sum(1).tolist() == [1] * 100 and counted.sum(0)[:3].min() > 20
    assert batch.targets.sum(1).max() == 2
    assert batch.mask[batch.targets == 0].all()


@pytest.mark.parametrize("sampler", SAMPLERS, ids=lambda sampler: type(sampler).__name__)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 30), st.integers(1, 9), st.integers(1, 4))
def test_the_ranks_together_draw_the_stream_of_one_process(sampler, seed, count, batch_size, world_size):
    matrix = np.random.default_rng(seed).random((count, 5)) < 0.25
    matrix[0, 0] = True
    rows = rows_of(matrix)
    draws, other = (sampler.draw(rows.targets, np.random.default_rng(s)) for s in (seed, seed + 1))
    assert len(draws.rows) == len(other.rows) > 0
    alone, *ranks = (Batches(rows, "train", batch_size, sampler) for _ in range(world_size + 1))
    for rank, batches in enumerate(ranks):
        batches.rank, batches.world_size = rank, world_size
    stream = []
    for step in range(len(ranks[0])):
        batches = [rank[step] for rank in ranks]
        assert all(len(batch.inputs) for batch in batches)
        assert sum(batch.share.weight for batch in batches) == pytest.approx(world_size)
        stream += [row for batch in batches for row in batch.inputs[: len(batch.positions)]]
    assert stream == [row for batch in alone for row in batch.inputs]
    assert len(stream) == len(draws.rows)


@pytest.mark.parametrize("like", SAMPLERS[:2])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_matched_stream_begins_as_its_own_and_is_as_long_as_the_other(sampler, like):
    targets = sparse.csr_array(skewed())
    own, other, matched = (
        one.draw(targets, np.random.default_rng(1)) for one in (sampler, like, Matched(sampler, like))
    )
    assert len(matched.rows) == len(other.rows)
    assert matched.rows[: len(own.rows)].tolist() == own.rows[: len(other.rows)].tolist()
    if own.only_label is not None:
        assert targets[matched.rows, matched.only_label].all()
