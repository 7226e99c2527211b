"""Scorers, which turn raw inputs into logits: a network, and an ensemble. A finished model holds one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from slp_lightning.models.encoders.base import Encoder, InputStore, SparseRows, TensorStore, TextEncoder
from slp_lightning.models.encoders.cache import FeatureCache, encode
from slp_lightning.models.heads.base import Head
from slp_lightning.models.image_names import ImageNameEvidence, evidence_for
from slp_lightning.models.name_evidence import NameEvidence
from slp_lightning.preprocessing.inputs import Inputs, Kind
from slp_lightning.preprocessing.words import Lexicon, are_blank, as_texts
from slp_lightning.utils.class_paths import describe, recreate
from slp_lightning.utils.devices import to_device


class Scorer(nn.Module, ABC):
    """`scorer(scorer.prepare(inputs).take(rows))` gives rows x labels logits."""

    kind: Kind
    is_calibrated = False
    """Whether the logits were fitted to held-out rows, and so need no calibration."""

    @abstractmethod
    def prepare(self, inputs: Inputs, cache: bool = False) -> InputStore:
        """Do the work that is the same in every pass. With `cache`, frozen features are kept on disk."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """All that `rebuild` needs, in builtins."""


class Network(Scorer):
    """An encoder and a head. With names matched in texts, a batch is the encoder's input and the matches."""

    def __init__(self, encoder: Encoder, head: Head, name_evidence: NameEvidence | None = None) -> None:
        super().__init__()
        self.kind = encoder.kind
        self.encoder, self.head, self.name_evidence = encoder, head, name_evidence
        self._cache: FeatureCache | None = None

    @property
    def text_evidence(self) -> NameEvidence | None:
        """The name evidence, if it reads the inputs themselves and not only the encoder's features."""
        return self.name_evidence if self.kind == "text" else None

    def prepare(self, inputs: Inputs, cache: bool = False) -> InputStore:
        store = self._prepare_for_encoder(inputs, cache)
        return JointStore([store, self.text_evidence.prepare(inputs)]) if self.text_evidence else store

    def _prepare_for_encoder(self, inputs: Inputs, cache: bool) -> InputStore:
        if not self.encoder.frozen:
            return self.encoder.prepare_split(inputs) if cache else self.encoder.prepare(inputs)
        self.encoder.eval()
        if not cache:
            return TensorStore(encode(self.encoder, inputs))
        self._cache = self._cache or FeatureCache(self.encoder)
        return TensorStore(self._cache.features(inputs))

    def features(self, batch: Any) -> Tensor:
        """The head's input. A frozen encoder has done its work in `prepare`."""
        inputs = batch[0] if self.text_evidence else batch
        return self.for_head(inputs if self.encoder.frozen else self.encoder(inputs))

    def for_head(self, features: Any) -> Tensor:
        """The encoder's output in a form that the head takes, so that any head fits any encoder."""
        if self.encoder.gives_tokens and not self.head.takes_tokens:
            return features.sum(1) / (features.abs().sum(2, keepdim=True) > 0).sum(1).clamp(min=1)
        if isinstance(features, SparseRows) and not self.head.takes_sparse:
            return features.dense(self.encoder.out_features)
        return features

    def with_name_evidence(self, logits: Tensor, features: Tensor, batch: Any) -> Tensor:
        """The head's logits, plus what the labels' names say."""
        if not self.name_evidence:
            return logits
        if isinstance(self.name_evidence, ImageNameEvidence):
            # Its encoder is frozen, so the batch holds the tokens, which the head may have averaged.
            return logits + self.name_evidence(batch)
        encoder: Any = self.encoder
        embeddings = encoder.embedding_in(features) if self.name_evidence.uses_embeddings else None
        return logits + self.name_evidence(batch[1], embeddings)

    def forward(self, batch: Any) -> Tensor:
        features = self.features(batch)
        return self.with_name_evidence(self.head(features), features, batch)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.head.train(mode)
        self.encoder.train(mode and not self.encoder.frozen)
        return self

    def describe(self) -> dict[str, Any]:
        description = {
            "encoder": describe(self.encoder),
            "assets": self.encoder.assets(),
            "head": describe(self.head),
        }
        if self.name_evidence:
            description["name_evidence"] = self.name_evidence.assets()
        return description

    def restored(self, description: dict[str, Any], num_labels: int) -> "Network":
        """These parts with the described preprocessing and sizes, ready for their state dict."""
        self.encoder.restore(description["assets"])
        self.head.build(self.encoder.out_features, num_labels)
        evidence = None
        if "name_evidence" in description:
            evidence = self.name_evidence or evidence_for(self.encoder, NameEvidence())
            evidence.restore(description["name_evidence"])
        # A new network, so that nothing which was prepared for this one is taken for it.
        return Network(self.encoder, self.head, evidence)


class Ensemble(Scorer):
    """The mean probability of several scorers, as a logit."""

    def __init__(self, members: Sequence[Scorer]) -> None:
        super().__init__()
        self.kind = members[0].kind
        self.members: Any = nn.ModuleList(members)

    def prepare(self, inputs: Inputs, cache: bool = False) -> InputStore:
        return JointStore([member.prepare(inputs, cache) for member in self.members])

    def forward(self, batch: list[Any]) -> Tensor:
        return mean_probability([member(part) for member, part in zip(self.members, batch, strict=True)])

    def describe(self) -> dict[str, Any]:
        return {"members": [member.describe() for member in self.members]}


def mean_probability(member_logits: list[Tensor]) -> Tensor:
    """The logit of the mean of the sigmoids, computed so that confident members do not saturate it."""
    logits = torch.stack(member_logits)
    return logsigmoid(logits).logsumexp(0) - logsigmoid(-logits).logsumexp(0)


def rebuild(description: dict[str, Any], num_labels: int) -> Scorer:
    """A scorer with the described layers and preprocessing, ready for its state dict."""
    if "members" in description:
        return Ensemble([rebuild(member, num_labels) for member in description["members"]])
    encoder = recreate(description["encoder"], Encoder)  # type: ignore[type-abstract]
    head = recreate(description["head"], Head)  # type: ignore[type-abstract]
    return Network(encoder, head).restored(description, num_labels)


@torch.no_grad()
def score_batches(
    scorer: Callable[[Any], Tensor], store: InputStore, count: int, batch_size: int, device: torch.device
) -> Iterator[np.ndarray]:
    """The logits of all `count` rows of a store, a batch at a time and without Lightning."""
    for rows in np.split(np.arange(count), range(batch_size, count, batch_size)):
        yield scorer(to_device(store.take(rows), device)).cpu().numpy()


def blank_texts(scorer: Scorer, inputs: Any) -> np.ndarray:
    """Which inputs are empty texts, or have no word that the scorer knows. Their scores are only priors."""
    if scorer.kind != "text":
        return np.zeros(inputs.shape[0] if hasattr(inputs, "shape") else len(inputs), dtype=bool)
    checks: list[Callable[[str], bool]] = []
    for module in scorer.modules():
        own = [part.knows_a_word_of for part in vars(module).values() if isinstance(part, Lexicon)]
        # A text encoder with no lexicon, such as a transformer, reads every word.
        checks += own or ([bool] if isinstance(module, TextEncoder) else [])
    return are_blank(as_texts(inputs), checks or [bool])


class JointStore:
    """Several stores of the same rows. A batch is a list, with None for a store that is None."""

    def __init__(self, stores: Sequence[InputStore | None]) -> None:
        self.stores = stores

    def take(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> list[Any]:
        return [store and store.take(indices, seeds) for store in self.stores]
