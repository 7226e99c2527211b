"""How far the matches between rows and label names can be trusted: one logistic model for all labels."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

# In standard errors. On a few images of each label, codes passed 3 in up to 8% of draws, and can then
# outweigh the head. Real names pass 4 with eight images in all.
_LEAST_SIGNIFICANCE = 4.0
# The standard deviations of the priors: of a shared weight, a label's own factor and a label's own offset.
_WEIGHT_SPREAD, _FACTOR_SPREAD, _OFFSET_SPREAD = 1.0, 0.3, 1.0
_UNTESTED_WEIGHT = 0.7


class Trust(NamedTuple):
    """`(matches * weights).sum(1) + offsets` is what the names add to the log-odds of the labels' frequency.

    Attributes:
        weights: Kinds of match x labels.
        names_tell: Whether the names match their rows better than chance. If not, only the labels that are
            unknown on every row get any weight, since they have nothing else.
    """

    weights: np.ndarray
    offsets: np.ndarray
    names_tell: bool


def fit_trust(matches: np.ndarray, targets: np.ndarray, known: np.ndarray) -> Trust:
    """From rows x kinds x labels matches, and rows x labels booleans.

    Each kind has one weight for all labels. A label scales those by a factor of its own, which stays near 1
    until its rows speak against it.
    """
    centres = matches.mean(0)
    spreads = np.sqrt(np.square(matches - centres).mean((0, 2))).clip(min=1e-6)[:, None]
    standard, known_rows = (matches - centres) / spreads, known.sum(0)
    counts = (targets & known).sum(0)
    # A label with no positive row would only teach that its best matches are wrong.
    known = known & (counts > 0)
    names_tell = _significance(standard, targets, known) > _LEAST_SIGNIFICANCE
    if names_tell:
        weights, offsets = _regress(standard, targets, known, logit((counts + 0.5) / (known_rows + 1)))
    else:
        weights, offsets = np.full(spreads.shape, _UNTESTED_WEIGHT) * (known_rows == 0), np.zeros(len(counts))
    weights = weights / spreads
    return Trust(weights, offsets - (weights * centres).sum(0), names_tell)


def _significance(matches: np.ndarray, targets: np.ndarray, known: np.ndarray) -> float:
    """The score test of the best kind of match, against each label's frequency alone."""
    rates = (targets & known).sum(0) / known.sum(0).clip(min=1)
    gains = np.einsum("rkl,rl->k", matches, known * (targets - rates))
    variances = np.einsum("rkl,rl->k", np.square(matches), known * rates * (1 - rates))
    return float((gains / np.sqrt(variances.clip(min=1e-12))).max())


def _regress(
    matches: np.ndarray, targets: np.ndarray, known: np.ndarray, priors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The most probable weights and offsets. No weight is below 0: a match never counts against a label."""
    _, num_kinds, num_labels = matches.shape
    sizes = [num_kinds, num_labels, num_labels, 1]
    means = np.repeat([0.0, 1.0, 0.0, 0.0], sizes)
    precisions = np.repeat([_WEIGHT_SPREAD**-2, _FACTOR_SPREAD**-2, _OFFSET_SPREAD**-2, 0.01], sizes)

    def parts(values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, np.cumsum(sizes)[:-1])

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        shared, factors, offsets, intercept = parts(values)
        evidence = np.einsum("rkl,k->rl", matches, shared)
        logits = priors + intercept + offsets + factors * evidence
        errors, gaps = known * (expit(logits) - targets), values - means
        loss = (known * (np.logaddexp(0, logits) - targets * logits)).sum() + precisions @ gaps**2 / 2
        by_kind = np.einsum("rkl,rl->k", matches, errors * factors)
        gradient = np.concatenate([by_kind, (errors * evidence).sum(0), errors.sum(0), [errors.sum()]])
        return loss, gradient + precisions * gaps

    bounds = [(0, None)] * (num_kinds + num_labels) + [(None, None)] * (num_labels + 1)
    best = minimize(loss_and_gradient, means, jac=True, bounds=bounds, options={"maxiter": 200}).x
    shared, factors, offsets, intercept = parts(best)
    return shared[:, None] * factors, intercept + offsets
