"""Label names as evidence on images, through the text tower of an image-text model."""

import logging
from typing import Any

import numpy as np
import scipy
import torch
from scipy import sparse
from scipy.special import expit, logit
from torch import Tensor, nn
from torch.nn.functional import normalize

from slp_lightning.errors import InputError
from slp_lightning.models.encoders.base import Encoder
from slp_lightning.models.encoders.cache import FeatureCache
from slp_lightning.models.encoders.vision_transformer import ImageTextEncoder
from slp_lightning.models.name_evidence import Meanings, NameEvidence
from slp_lightning.preprocessing.inputs import Inputs, Meaning
from slp_lightning.preprocessing.label_names import name_words
from slp_lightning.utils.class_paths import describe

log = logging.getLogger(__name__)

IMAGE_MATCHES = ("whole", "best_cell", "best_share")
"""A name's similarity to the whole image, above the mean of all names; the highest such value over the image
and its cells; and the highest logarithm of the name's share of a softmax over all names."""

# It competes with the names, so that a cell which shows no label need not go to one of them.
_NO_LABEL = "a photo."
# About what SigLIP and CLIP multiply their cosines by.
_LOGIT_SCALE = 100.0
_MOST_ROWS, _MOST_CELLS, _BATCH_ROWS = 2048, 1_000_000, 32
# In standard errors. On a few images of each label, codes passed 3 in up to 8% of draws, and can then
# outweigh the head. Real names pass 4 with eight images in all.
_LEAST_SIGNIFICANCE = 4.0
# The standard deviations of the priors: of a shared weight, a label's own factor and a label's own offset.
_WEIGHT_SPREAD, _FACTOR_SPREAD, _OFFSET_SPREAD = 1.0, 0.3, 1.0
_UNTESTED_WEIGHT = 0.7


class ImageNameEvidence(NameEvidence):
    """What `NameEvidence` becomes in an image task. It keeps a vector for each label, and no text tower.

    The matches owe nothing to the training rows, so their weights are fitted on those rows directly, before
    the head takes its first step. The head then learns what the names leave over.
    """

    weights: Tensor
    offsets: Tensor

    @torch.no_grad()
    def setup(self, encoder: Any, texts: Inputs, labels: Meanings, counts: np.ndarray) -> None:
        """A label's vector is the mean of those of its name, its synonyms and its description."""
        phrases = [*map(_prompts, labels, labels.values()), [_NO_LABEL]]
        embedded = FeatureCache(encoder.text_tower()).features([one for own in phrases for one in own])
        by_label = normalize(embedded).split([len(own) for own in phrases])
        self.restore({"num_labels": len(labels), "embedding_width": embedded.shape[1]})
        self.label_vectors.copy_(normalize(torch.stack([vectors.mean(0) for vectors in by_label])))

    def assets(self) -> dict[str, Any]:
        return {"num_labels": len(self.offsets), "embedding_width": self.label_vectors.shape[1]}

    def restore(self, assets: dict[str, Any]) -> None:
        num_labels = assets["num_labels"]
        self.label_vectors = nn.Buffer(torch.zeros(num_labels + 1, assets["embedding_width"]))
        self.weights = nn.Buffer(torch.zeros(len(IMAGE_MATCHES), num_labels))
        self.offsets = nn.Buffer(torch.zeros(num_labels))

    def rows_to_fit(self, num_rows: int) -> np.ndarray:
        """A few shared weights need no more than a sample."""
        most = int(np.clip(_MOST_CELLS // len(self.offsets), _BATCH_ROWS, _MOST_ROWS))
        return np.sort(np.random.default_rng(0).permutation(num_rows)[:most])

    @torch.no_grad()
    def fit(self, tokens: Tensor, targets: sparse.csr_array, unknown: sparse.csr_array | None) -> None:
        """Learn the weights from the encoder's tokens of some training rows."""
        known = np.ones(targets.shape, dtype=bool) if unknown is None else ~unknown.toarray()
        device = self.offsets.device
        matches = torch.cat([self.matches(batch.to(device)).cpu() for batch in tokens.split(_BATCH_ROWS)])
        weights, offsets = fit_match_weights(matches.double().numpy(), targets.toarray(), known)
        self.weights.copy_(torch.from_numpy(weights).float())
        self.offsets.copy_(torch.from_numpy(offsets).float())

    def matches(self, tokens: Tensor) -> Tensor:
        """Rows x `IMAGE_MATCHES` x labels, from rows x tokens x features with the whole image first."""
        similarities = _LOGIT_SCALE * normalize(tokens, dim=2) @ self.label_vectors.T
        centred = similarities - similarities.mean(2, keepdim=True)
        return torch.stack([centred[:, 0], centred.amax(1), centred.log_softmax(2).amax(1)], dim=1)[:, :, :-1]

    def forward(self, tokens: Tensor) -> Tensor:  # type: ignore[override]
        return (self.matches(tokens) * self.weights).sum(1) + self.offsets


def _prompts(name: str, meaning: Meaning) -> list[str]:
    """What the text tower is asked about a label.

    >>> _prompts("fire_truck", Meaning(synonyms=("FireEngine",)))
    ['a photo of a fire truck.', 'a photo of a fire engine.']
    """
    named = [f"a photo of a {' '.join(name_words(one)) or one}." for one in (name, *meaning.synonyms)]
    return [*named, meaning.description] if meaning.description else named


def evidence_for(encoder: Encoder, given: NameEvidence) -> NameEvidence:
    """The given evidence for a text encoder, or the same options as `ImageNameEvidence`."""
    if encoder.kind == "text":
        return given
    if encoder.kind == "table":
        raise InputError(
            "Label names can only be matched with texts and images. Pass --model.name_evidence null."
        )
    if not isinstance(encoder, ImageTextEncoder):
        raise InputError(
            f"Matching label names with images takes ImageTextEncoder, not {type(encoder).__name__}. "
            "Use --config configs/image_names.yaml, or pass --model.name_evidence null."
        )
    if not given.similarity:
        raise InputError(
            "Images are matched with names by similarity alone, which --model.name_evidence.similarity false "
            "turns off. To do without names, pass --model.name_evidence null."
        )
    if isinstance(given, ImageNameEvidence):
        return given
    return ImageNameEvidence(**describe(given)["init_args"])


def fit_match_weights(
    matches: np.ndarray, targets: np.ndarray, known: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Kinds x labels weights and the labels' offsets, from rows x kinds x labels matches and boolean targets.

    `(matches * weights).sum(1) + offsets` is what the names add to the log-odds of the labels' frequency.
    Each kind has one weight for all labels. A label scales those by a factor of its own, which stays near 1
    until its rows speak against it.
    """
    centres = matches.mean(0)
    spreads = np.sqrt(np.square(matches - centres).mean((0, 2))).clip(min=1e-6)[:, None]
    standard, known_rows = (matches - centres) / spreads, known.sum(0)
    counts = (targets & known).sum(0)
    # A label with no positive row would only teach that its best matches are wrong.
    known = known & (counts > 0)
    if _significance(standard, targets, known) > _LEAST_SIGNIFICANCE:
        weights, offsets = _regress(standard, targets, known, logit((counts + 0.5) / (known_rows + 1)))
    else:
        log.info("The labels' names match these images no better than chance, so the head learns alone.")
        # The labels that are unknown on every row still get a weight, since they have nothing else.
        weights, offsets = np.full(spreads.shape, _UNTESTED_WEIGHT) * (known_rows == 0), np.zeros(len(counts))
    weights = weights / spreads
    return weights, offsets - (weights * centres).sum(0)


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
    best = scipy.optimize.minimize(
        loss_and_gradient, means, jac=True, bounds=bounds, options={"maxiter": 200}
    ).x
    shared, factors, offsets, intercept = parts(best)
    return shared[:, None] * factors, intercept + offsets
