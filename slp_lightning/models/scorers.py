"""Scorers: anything that turns raw inputs into logits. A finished model holds one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from slp_lightning.inputs import Inputs, Kind
from slp_lightning.models.encoders.base import Encoder, InputStore, TensorStore
from slp_lightning.models.frozen import FeatureCache, encode
from slp_lightning.models.heads.base import Head
from slp_lightning.models.parts import describe, recreate


class Scorer(nn.Module, ABC):
    """`scorer(scorer.prepare(inputs).take(rows))` gives rows x labels logits."""

    kind: Kind

    @abstractmethod
    def prepare(self, inputs: Inputs, cache: bool = False) -> InputStore:
        """Do the work that is the same in every pass. With `cache`, frozen features are kept on disk."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """All that `rebuild` needs, in builtins."""


class Network(Scorer):
    """An encoder and a head."""

    def __init__(self, encoder: Encoder, head: Head) -> None:
        super().__init__()
        self.kind = encoder.kind
        self.encoder, self.head = encoder, head
        self._cache: FeatureCache | None = None

    def prepare(self, inputs: Inputs, cache: bool = False) -> InputStore:
        if not self.encoder.frozen:
            return self.encoder.prepare(inputs)
        self.encoder.eval()
        if not cache:
            return TensorStore(encode(self.encoder, inputs))
        self._cache = self._cache or FeatureCache(self.encoder)
        return TensorStore(self._cache.features(inputs))

    def features(self, batch: Any) -> Tensor:
        """The head's input. A frozen encoder has done its work in `prepare`."""
        return batch if self.encoder.frozen else self.encoder(batch)

    def forward(self, batch: Any) -> Tensor:
        return self.head(self.features(batch))

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.head.train(mode)
        self.encoder.train(mode and not self.encoder.frozen)
        return self

    def describe(self) -> dict[str, Any]:
        return {
            "encoder": describe(self.encoder),
            "assets": self.encoder.assets(),
            "head": describe(self.head),
        }


class Ensemble(Scorer):
    """The mean probability of several scorers, as a logit."""

    def __init__(self, members: Sequence[Scorer]) -> None:
        super().__init__()
        self.kind = members[0].kind
        self.members: Any = nn.ModuleList(members)

    def prepare(self, inputs: Inputs, cache: bool = False) -> InputStore:
        return _Stores([member.prepare(inputs, cache) for member in self.members])

    def forward(self, batch: list[Any]) -> Tensor:
        return mean_probability([member(part) for member, part in zip(self.members, batch, strict=True)])

    def describe(self) -> dict[str, Any]:
        return {"members": [member.describe() for member in self.members]}


def mean_probability(member_logits: list[Tensor]) -> Tensor:
    """The logit of the mean of the sigmoids, computed so that confident members do not saturate it."""
    logits = torch.stack(member_logits)
    return logsigmoid(logits).logsumexp(0) - logsigmoid(-logits).logsumexp(0)


def rebuild(description: dict[str, Any], num_labels: int, trusted: bool) -> Scorer:
    """A scorer with the described layers and preprocessing, ready for its state dict."""
    if "members" in description:
        return Ensemble([rebuild(member, num_labels, trusted) for member in description["members"]])
    encoder = recreate(description["encoder"], Encoder, trusted)  # type: ignore[type-abstract]
    head = recreate(description["head"], Head, trusted)  # type: ignore[type-abstract]
    encoder.restore(description["assets"])
    head.build(encoder.out_features, num_labels)
    return Network(encoder, head)


class _Stores:
    def __init__(self, stores: list[InputStore]) -> None:
        self.stores = stores

    def take(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> list[Any]:
        return [store.take(indices, seeds) for store in self.stores]
