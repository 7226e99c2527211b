import numpy as np
import pytest
import torch
from sklearn.linear_model import Lasso
from sklearn.metrics.pairwise import cosine_distances
from sklearn.preprocessing import normalize

from slp_lightning.models.heads import LLSF
from tests.heads.support import built, make_data, make_mask


def fitted(head, features, targets, mask=None):
    built(head, features, targets).fit(features.numpy(), targets.bool().numpy(), mask)
    return head


def test_without_coupling_it_is_a_lasso_on_each_labels_known_rows():
    features, targets = make_data(num_rows=60, dtype=torch.float64)
    mask = make_mask(targets).numpy()
    head = fitted(LLSF(alpha=0.0, max_iterations=2000, tolerance=0.0), features, targets, mask)
    rows = normalize(features.numpy())
    for label, known in enumerate(mask.T):
        lasso = Lasso(0.5 / known.sum(), fit_intercept=False, tol=1e-10).fit(
            rows[known], targets[known, label]
        )
        np.testing.assert_allclose(head.weight[:, label], lasso.coef_, atol=1e-4)
        np.testing.assert_allclose(head(features)[:, label] / 4 + 0.5, lasso.predict(rows), atol=1e-4)


@pytest.mark.parametrize(("num_rows", "num_features"), [(30, 6), (8, 12)])
def test_the_first_steps_are_the_literal_ones(num_rows, num_features):
    features, targets = make_data(num_rows, num_features, dtype=torch.float64)
    head = fitted(LLSF(alpha=0.02, beta=0.05, max_iterations=5, tolerance=0.0), features, targets)

    x, y = normalize(features.numpy()), targets.numpy()
    gram, unrelated = x.T @ x, 0.02 * cosine_distances(y.T)
    lipschitz = np.sqrt(2 * (np.linalg.norm(gram, 2) ** 2 + np.linalg.norm(unrelated, 2) ** 2))
    w = w_old = np.linalg.inv(gram + 0.01 * np.eye(num_features)) @ x.T @ y
    t = t_old = 1
    for _ in range(5):
        v = w + (t_old - 1) / t * (w - w_old)
        z = v - (gram @ v - x.T @ y + v @ unrelated) / lipschitz
        w_old, w = w, np.maximum(z - 0.05 / lipschitz, 0) - np.maximum(-z - 0.05 / lipschitz, 0)
        t_old, t = t, (1 + np.sqrt(1 + 4 * t**2)) / 2
    np.testing.assert_allclose(head.weight, w, atol=1e-9)


def test_an_empty_row_scores_zero():
    features, targets = make_data()
    features[0] = 0
    assert fitted(LLSF(), features, targets)(features)[0].tolist() == [-2.0] * 4


def test_an_unbounded_objective_is_reported(caplog):
    head = fitted(LLSF(alpha=1000.0), *make_data())
    assert "Lower alpha" in caplog.text
    assert head.weight.isfinite().all()
