"""Label names as evidence: a label with two training rows still has a name."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor, nn
from torch.nn.functional import normalize

from slp_lightning.errors import InputError, did_you_mean, some_of
from slp_lightning.models.encoders.base import SparseStore, TextEncoder
from slp_lightning.preprocessing.inputs import Inputs, Meaning, take_inputs
from slp_lightning.preprocessing.label_names import MATCHES, NameMatcher, name_words, weigh_words

__all__ = ["NameEvidence"]

log = logging.getLogger(__name__)

_SAMPLE_ROWS = 64
_INITIAL_WEIGHT = 0.25

Meanings = dict[str, Meaning]


class NameEvidence(nn.Module):
    """Adds to each logit how well the text matches the label's name, with any text encoder and head.

    The matches are lexical, plus the similarity of the embeddings where the encoder has them. The weight of a
    kind of match is u + 2 v / sqrt(1 + the label's training rows), with u and v learned and shared by all
    labels. So frequent labels teach rare ones how far a name can be trusted, and names that say nothing get
    no weight. On images it needs `ImageTextEncoder`, and works as `ImageNameEvidence` describes.

    Args:
        descriptions: A YAML or JSON file that gives some or all of the labels a few words about them.
        similarity: Use the similarity of the embeddings, if the encoder has them.
        lr: The learning rate of the shared weights on texts. On images they are fitted directly.
    """

    rarity: Tensor
    label_vectors: Tensor
    centre: Tensor

    def __init__(self, descriptions: str | None = None, similarity: bool = True, lr: float = 0.1) -> None:
        super().__init__()
        self.descriptions, self.similarity, self.lr = descriptions, similarity, lr

    @torch.no_grad()
    def setup(self, encoder: TextEncoder, texts: Inputs, labels: Meanings, counts: np.ndarray) -> None:
        """Take the labels' words and embeddings, once the encoder is set up."""
        phrases = [
            f"{', '.join([' '.join(name_words(name)), *one.synonyms])}: {one.description}".removesuffix(": ")
            for name, one in labels.items()
        ]
        vectors = encoder.embed(phrases) if self.similarity else None
        width = 0 if vectors is None else vectors.shape[1]
        self.restore({"shares": weigh_words(labels, texts), "embedding_width": width})
        self.rarity.copy_(torch.from_numpy(2 / np.sqrt(1 + counts)))
        if vectors is not None:
            # Encoders differ widely in how similar any two texts are, so similarities are standardised.
            rows = np.unique(np.linspace(0, len(texts) - 1, _SAMPLE_ROWS).astype(int))
            sample = normalize(encoder.embed(take_inputs(texts, rows)))  # type: ignore[arg-type]
            vectors = normalize(vectors)
            self.centre.copy_(sample.mean(0))
            spread = ((sample - self.centre) @ vectors.T).square().mean().sqrt()
            self.label_vectors.copy_(vectors / (3 * spread.clamp(min=1e-3)))

    def assets(self) -> dict[str, Any]:
        return {"shares": self.matcher.shares, "embedding_width": len(self.centre)}

    def restore(self, assets: dict[str, Any]) -> None:
        self.matcher = NameMatcher(assets["shares"])
        num_labels, width = self.matcher.num_labels, assets["embedding_width"]
        self.weight = nn.Parameter(torch.full((2, len(MATCHES) + bool(width)), _INITIAL_WEIGHT))
        self.rarity = nn.Buffer(torch.zeros(num_labels))
        self.label_vectors = nn.Buffer(torch.zeros(num_labels, width))
        self.centre = nn.Buffer(torch.zeros(width))

    @property
    def uses_embeddings(self) -> bool:
        return bool(len(self.centre))

    def prepare(self, texts: Inputs) -> SparseStore:
        return SparseStore(self.matcher.matches(texts), (len(MATCHES), -1))

    def label_weights(self) -> Tensor:
        """The kinds of match, with the similarity last if it is used, x labels."""
        return self.weight[0, :, None] + self.weight[1, :, None] * self.rarity

    def forward(self, matches: Tensor, embeddings: Tensor | None) -> Tensor:
        """Rows x labels, from rows x `MATCHES` x labels and, if they are used, the rows' embeddings."""
        weights = self.label_weights()
        evidence = (matches * weights[: len(MATCHES)]).sum(1)
        if embeddings is None:
            return evidence
        return evidence + weights[-1] * ((normalize(embeddings) - self.centre) @ self.label_vectors.T)


def read_meanings(path: str | None, label_names: list[str], meanings: Meanings | None = None) -> Meanings:
    """Every label's meaning, in order, with the descriptions in this file added."""
    known = {name: (meanings or {}).get(name, Meaning()) for name in label_names}
    if path is None:
        return known
    try:
        # Read as strings throughout, or YAML would take a label called "no" or "007" for something else.
        given = yaml.load(Path(path).expanduser().read_bytes(), yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read the label descriptions in {path}: {error}") from error
    if not (isinstance(given, dict) and all(isinstance(text, str) for text in given.values())):
        raise InputError(f"{path} must hold one `label: description` a line, or the same as a JSON object.")
    if strangers := [name for name in given if name not in known]:
        problem = f"{path} describes {some_of(strangers)}, which no training row has as a label."
        if len(strangers) == len(given):
            raise InputError(f"{problem} The labels are {some_of(label_names)}.")
        log.warning("%s%s", problem, did_you_mean(strangers[0], label_names))
    return {
        name: one._replace(description=f"{one.description} {given.get(name, '')}".strip())
        for name, one in known.items()
    }
