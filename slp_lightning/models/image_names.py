"""Label names as evidence on images, through the text tower of an image-text model."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn.functional import normalize

from slp_lightning.errors import InputError
from slp_lightning.inputs import Inputs, Meaning
from slp_lightning.models.encoders.base import Encoder
from slp_lightning.models.encoders.image_text import ImageTextEncoder
from slp_lightning.models.frozen import FeatureCache
from slp_lightning.models.name_evidence import NameEvidence, read_descriptions
from slp_lightning.models.name_matches import name_words
from slp_lightning.models.name_trust import fit_trust
from slp_lightning.models.parts import describe

log = logging.getLogger(__name__)

IMAGE_MATCHES = ("whole", "best_cell", "best_share")
"""A name's similarity to the whole image, above the mean of all names; the highest such value over the image
and its cells; and the highest logarithm of the name's share of a softmax over all names."""

# It competes with the names, so that a cell which shows no label need not go to one of them.
_NO_LABEL = "a photo."
# About what SigLIP and CLIP multiply their cosines by.
_SHARPNESS = 100.0
_MOST_ROWS, _MOST_CELLS, _BATCH_ROWS = 2048, 1_000_000, 32


class ImageNameEvidence(NameEvidence):
    """What `NameEvidence` becomes in an image task. It keeps a vector for each label, and no text tower.

    The matches owe nothing to the training rows, so their weights are fitted on those rows directly, before
    the head takes its first step. The head then learns what the names leave over.
    """

    weights: Tensor
    offsets: Tensor

    @torch.no_grad()
    def setup(
        self,
        encoder: Any,
        texts: Inputs,
        label_names: list[str],
        counts: np.ndarray,
        meanings: Mapping[str, Meaning] | None = None,
    ) -> None:
        """A label's vector is the mean of those of its name, its synonyms and its description."""
        described = read_descriptions(self.descriptions, label_names, meanings)
        phrases = [
            phrases_for(name, (meanings or {}).get(name, Meaning()).synonyms, text)
            for name, text in zip(label_names, described, strict=True)
        ] + [[_NO_LABEL]]
        embedded = FeatureCache(encoder.text_tower()).features([one for own in phrases for one in own])
        by_label = normalize(embedded).split([len(own) for own in phrases])
        self.restore({"num_labels": len(label_names), "embedding_width": embedded.shape[1]})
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
        trust = fit_trust(matches.double().numpy(), targets.toarray(), known)
        self.weights.copy_(torch.from_numpy(trust.weights).float())
        self.offsets.copy_(torch.from_numpy(trust.offsets).float())
        if not trust.names_tell:
            log.info("The labels' names match these images no better than chance, so the head learns alone.")

    def matches(self, tokens: Tensor) -> Tensor:
        """Rows x `IMAGE_MATCHES` x labels, from rows x tokens x features with the whole image first."""
        similarities = _SHARPNESS * normalize(tokens, dim=2) @ self.label_vectors.T
        leads = similarities - similarities.mean(2, keepdim=True)
        return torch.stack([leads[:, 0], leads.amax(1), leads.log_softmax(2).amax(1)], dim=1)[:, :, :-1]

    def forward(self, tokens: Tensor) -> Tensor:  # type: ignore[override]
        return (self.matches(tokens) * self.weights).sum(1) + self.offsets


def phrases_for(name: str, synonyms: tuple[str, ...], description: str) -> list[str]:
    """What the text tower is asked about a label.

    >>> phrases_for("fire_truck", ("FireEngine",), "")
    ['a photo of a fire truck.', 'a photo of a fire engine.']
    """
    named = [f"a photo of a {' '.join(name_words(one)) or one}." for one in (name, *synonyms)]
    return [*named, description] if description else named


def evidence_for(encoder: Encoder, given: NameEvidence) -> NameEvidence:
    """The side of the evidence that suits the encoder."""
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
    return (
        given if isinstance(given, ImageNameEvidence) else ImageNameEvidence(**describe(given)["init_args"])
    )
