"""The scorer of a reranked model: a network, if there is one, and the stage over it."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from slp_lightning.models.encoders import Encoder, TfidfEncoder
from slp_lightning.models.encoders.base import InputStore
from slp_lightning.models.heads import Head
from slp_lightning.models.network import Ensemble, JointStore, Network, Scorer, rebuild
from slp_lightning.preprocessing.column_terms import ColumnTerms
from slp_lightning.preprocessing.inputs import Inputs, Kind
from slp_lightning.preprocessing.tfidf import Terms, Vocabulary
from slp_lightning.preprocessing.words import as_texts
from slp_lightning.reranking.new_labels import NewLabelModel, Prototypes
from slp_lightning.reranking.sources import Source
from slp_lightning.reranking.stage import Fallback, Reranker, Stage
from slp_lightning.reranking.views import FeatureSpace, Views
from slp_lightning.utils.class_paths import current_state, describe, recreate
from slp_lightning.utils.devices import to_device

# Past this size an array is evidence on rows or labels, for which half the precision is plenty.
_EXACT_ENTRIES = 100_000


class Reranked(Scorer):
    """Shortlists labels for each row and scores them again. The stage itself runs on the CPU.

    Args:
        network: The first stage, or None where the sources do without one.
        encoder: The stage's own source of features, which is not trained. With none, the features are the
            network's, if training left them as they were.

    Attributes:
        row_ids: With --keep_rows, the training rows' ids in JSON. As a list, they would take seconds to load.
    """

    stage: Stage

    def __init__(self, kind: Kind, network: Scorer | None, encoder: Encoder | None) -> None:
        super().__init__()
        self.kind, self.network = kind, network
        self.own = None if encoder is None else Network(encoder.requires_grad_(False), _IdentityHead())
        self.terms: Terms | None = None
        self.space: FeatureSpace | None = None
        self.row_ids = "[]"
        # Moves with the model, which may have no other tensor to say where its logits belong.
        self.anchor = nn.Buffer(torch.empty(0), persistent=False)

    def set_stage(self, stage: Stage) -> None:
        # By way of the stored form, which is rounded, so that the model is the same before and after saving.
        # New sources, as the fitted ones still hold what they noted of each training row.
        sources = [type(source)(**describe(source)["init_args"]) for source in stage.sources]
        self.stage = _restore_stage(_describe_stage(stage), sources)

    @property
    def is_calibrated(self) -> bool:  # type: ignore[override]
        return self.stage.reranker is not None

    @property
    def featuriser(self) -> Network | None:
        """The network whose encoder gives features that training has not fitted to the training rows."""
        network: Any = self.network.members[0] if isinstance(self.network, Ensemble) else self.network
        if self.own or not isinstance(network, Network):
            return self.own
        return network if network.encoder.frozen or getattr(network.encoder, "embedder", None) else None

    def features(self, batch: Any) -> np.ndarray:
        """One vector a row, from a batch of the featuriser's."""
        network: Any = self.featuriser
        with torch.no_grad():
            features = network.features(batch)
        if isinstance(network.encoder, TfidfEncoder):
            features = network.encoder.embedding_in(features)
        return (features.mean(1) if features.ndim == 3 else features).float().cpu().numpy()

    def prepare(self, inputs: Inputs, cache: bool = False) -> InputStore:
        network, own = (part.prepare(inputs, cache) if part else None for part in (self.network, self.own))
        return JointStore([network, own, _Texts(as_texts(inputs) if self.terms else None)])

    def forward(self, batch: list[Any]) -> Tensor:
        def view(texts: list[str]) -> Views:
            return self.views(to_device(self.prepare(texts).take(np.arange(len(texts))), self.anchor.device))

        logits = self.stage.with_passages(self.views(batch), batch[-1].texts, view)
        return torch.from_numpy(logits).to(self.anchor.device)

    def views(self, batch: list[Any]) -> Views:
        for_network, for_own, texts = batch
        views = Views.of_texts(texts.texts, self.terms) if self.terms else Views(len(texts.texts))
        if self.network:
            views.logits = self.network(for_network).detach().float().cpu().numpy()
        if self.space:
            borrowed = for_network[0] if isinstance(self.network, Ensemble) else for_network
            views.spaces["features"] = self.space.vectors(self.features(for_own if self.own else borrowed))
        return views

    def describe(self) -> dict[str, Any]:
        encoder = self.own and self.own.encoder
        return {
            "kind": self.kind,
            "network": self.network and self.network.describe(),
            "encoder": encoder and {"part": describe(encoder), "assets": encoder.assets()},
            "terms": pack(self.terms),
            "space": pack(self.space),
            "stage": _describe_stage(self.stage),
            "row_ids": self.row_ids,
        }


def _describe_stage(stage: Stage) -> dict[str, Any]:
    sources = [
        {"part": describe(source), "state": {name: getattr(source, name) for name in source.stored}}
        for source in stage.sources
    ]
    return pack(vars(stage) | {"sources": sources})


def _restore_stage(description: dict[str, Any], sources: Sequence[Source]) -> Stage:
    """The described stage, whose state goes into these sources."""
    state = current_state(unpack(description))
    for source, stored in zip(sources, state["sources"], strict=True):
        vars(source).update({name: value for name, value in stored["state"].items() if name in source.stored})
    new_labels = None
    if own := current_state(state.get("new_labels") or {}):
        new_labels = NewLabelModel(own["labels"], Prototypes(**own["prototypes"]), own["weights"])
    reranker = state["reranker"] and Reranker(**state["reranker"])
    return Stage(list(sources), reranker, Fallback(**state["fallback"]), state["label_counts"], new_labels)


def rebuild_scorer(description: dict[str, Any], num_labels: int) -> Scorer:
    """Any described scorer, reranked or not, ready for its state dict."""
    if "stage" not in description:
        return rebuild(description, num_labels)
    encoder = None
    if own := description["encoder"]:
        encoder = recreate(own["part"], Encoder)  # type: ignore[type-abstract]
        encoder.restore(own["assets"])
    network = description["network"] and rebuild(description["network"], num_labels)
    scorer = Reranked(description["kind"], network, encoder)
    scorer.row_ids = description.get("row_ids", scorer.row_ids)
    if terms := unpack(description["terms"]):
        words, grams = Vocabulary(**terms["words"]), Vocabulary(**terms["grams"])
        columns = ColumnTerms(**terms["columns"]) if terms.get("columns") else None
        scorer.terms = Terms(words, grams, terms["has_openings"], columns, terms.get("has_parts", False))
    scorer.space = description["space"] and FeatureSpace(**unpack(description["space"]))
    sources = [recreate(one["part"], Source) for one in description["stage"]["sources"]]  # type: ignore[type-abstract]
    scorer.stage = _restore_stage(description["stage"], sources)
    return scorer


def pack(value: Any) -> Any:
    """Dataclasses, arrays and sparse matrices as builtins and tensors, which `weights_only` loads."""
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, dict):
        return {key: pack(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [pack(item) for item in value]
    if sparse.issparse(value):
        value = value.tocsr()
        columns = value.indices.astype(np.uint16).view(np.int16) if value.shape[1] <= 2**16 else value.indices
        return {"csr": pack([value.data, columns, value.indptr]), "shape": list(map(int, value.shape))}
    if isinstance(value, np.ndarray):
        is_large = value.dtype == np.float32 and value.size > _EXACT_ENTRIES
        is_halved = is_large and max(value.max(), -value.min()) <= np.finfo(np.float16).max
        return torch.from_numpy(np.ascontiguousarray(value, np.float16 if is_halved else None))
    return value.item() if isinstance(value, np.generic) else value


def unpack(value: Any) -> Any:
    """What `pack` was given, with dicts for its dataclasses and lists for its tuples."""
    if isinstance(value, dict) and "csr" in value:
        data, columns, ends = unpack(value["csr"])
        columns = columns.view(np.uint16).astype(np.int32) if columns.dtype == np.int16 else columns
        matrix = sparse.csr_array((data, columns, ends), tuple(value["shape"]))
        # SciPy's products trust the indices, and would read outside the arrays of a damaged file.
        matrix.check_format()
        return matrix
    if isinstance(value, dict):
        return {key: unpack(item) for key, item in value.items()}
    if isinstance(value, list):
        return [unpack(item) for item in value]
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.float16 else value).cpu().numpy()
    return value


class _IdentityHead(Head):
    def build(self, in_features: int, num_labels: int) -> None:
        """It has no layers."""

    def forward(self, features: Tensor) -> Tensor:
        return features


class _Texts:
    """A store or batch of texts, or of None for other inputs. Lightning would search a list for tensors."""

    def __init__(self, texts: Any) -> None:
        self.texts = texts

    def take(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> "_Texts":
        return _Texts([self.texts and self.texts[row] for row in indices.tolist()])
