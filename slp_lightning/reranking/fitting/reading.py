"""Labelled rows as views, with the vocabulary and the feature space fitted on the way."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from scipy import sparse

from slp_lightning.data.formats import Rows
from slp_lightning.models.encoders.base import InputStore
from slp_lightning.models.reranked import Reranked
from slp_lightning.preprocessing.inputs import Inputs, Meaning
from slp_lightning.preprocessing.label_names import plain_name
from slp_lightning.preprocessing.phrases import hash_stems
from slp_lightning.preprocessing.privacy import distinct_rows, keeps_rows
from slp_lightning.preprocessing.tfidf import Terms
from slp_lightning.preprocessing.words import Corpus, as_texts
from slp_lightning.reranking.sources import Training
from slp_lightning.reranking.views import FeatureSpace, Views
from slp_lightning.utils.devices import to_device
from slp_lightning.utils.logging import progress
from slp_lightning.utils.matrices import slices, stacked

_TEXTS_AT_ONCE, _FEATURE_ROWS_AT_ONCE = 5000, 256
_SAMPLE_ENTRIES = 20_000_000


def read_training(scorer: Reranked, train: Rows) -> Training:
    """Fit the scorer's terms and feature space on the training rows, and view those rows."""
    scorer.row_ids = json.dumps(train.ids if keeps_rows() else [])
    fit_terms(scorer, train)
    ends, labels = (positions.astype(np.int32) for positions in (train.targets.indptr, train.targets.indices))
    targets = sparse.csr_array((train.targets.data.astype(np.float32), labels, ends), train.targets.shape)
    # A new label is unknown on most rows, and is no business of the sources.
    unknown = (
        None if train.unknown is None else sparse.csr_array(train.unknown * ~train.is_new, dtype=np.float32)
    )
    return replace(
        with_label_views(scorer, read(scorer, train.inputs), targets, train.label_names, train.meanings),
        is_new=train.is_new,
        is_distinct=distinct_rows(train.inputs, train.kind),
        unknown=unknown if unknown is not None and unknown.count_nonzero() else None,
        is_distinct_text=distinct_rows(train.inputs, "text", with_cells=False) if scorer.terms else None,
    )


def fit_terms(scorer: Reranked, train: Rows) -> None:
    """For texts: the vocabulary of the training rows, and of the labels' names and descriptions."""
    if train.kind == "text":
        full_texts = [_full_text(name, train.meanings.get(name, Meaning())) for name in train.label_names]
        scorer.terms = Terms.fit(as_texts(train.inputs), full_texts)


def with_label_views(
    scorer: Reranked, rows: Views, targets: sparse.csr_array, labels: list[str], meanings: dict[str, Meaning]
) -> Training:
    """Some rows, and if they are texts, the names and descriptions of their labels."""
    has_network = scorer.network is not None
    if not scorer.terms:
        return Training(rows, targets, None, has_network)
    own = [meanings.get(name, Meaning()) for name in labels]
    spellings = [(name, *meaning.synonyms) for name, meaning in zip(labels, own, strict=True)]
    names = [plain_name(name) for name in chain.from_iterable(spellings)]
    views = Views(len(names), _feature_views(scorer, names), {"text": scorer.terms.name_bag(names)})
    views.stems = hash_stems(Corpus.of(names))
    starts = np.cumsum([0, *map(len, spellings[:-1])]) if len(names) > len(own) else None
    is_described = any(meaning.description for meaning in own)
    descriptions = read(scorer, list(map(_full_text, labels, own))) if is_described else None
    return Training(rows, targets, views, has_network, starts, descriptions)


def _full_text(name: str, meaning: Meaning) -> str:
    return " ".join([*map(plain_name, (name, *meaning.synonyms)), meaning.description]).strip()


def read(scorer: Reranked, inputs: Inputs) -> Views:
    """The views of a whole split, but for the network's logits."""
    views = Views(len(inputs))
    if terms := scorer.terms:
        texts: Sequence[str] = as_texts(inputs)
        pieces = progress(slices(len(texts), _TEXTS_AT_ONCE), "Weighing the terms")
        views = Views.joined([Views.of_texts(texts[piece], terms) for piece in pieces])
    views.spaces |= _feature_views(scorer, inputs)
    return views


def _feature_views(scorer: Reranked, inputs: Inputs) -> dict[str, Any]:
    """The first rows to come here, which are the training rows, also fit the feature space."""
    if (featuriser := scorer.featuriser) is None:
        return {}
    store: InputStore = featuriser.eval().prepare(inputs, cache=True)
    tensors = [*featuriser.parameters(), *featuriser.buffers()]
    device, rows = tensors[0].device if tensors else torch.device("cpu"), np.arange(len(inputs))

    def features(rows: np.ndarray) -> Iterator[np.ndarray]:
        pieces = slices(len(rows), _FEATURE_ROWS_AT_ONCE)
        return (scorer.features(to_device(store.take(rows[piece]), device)) for piece in pieces)

    if scorer.space is None:
        step = len(rows) * next(features(rows[:1])).size // _SAMPLE_ENTRIES + 1
        scorer.space = FeatureSpace.fit(np.concatenate(list(features(rows[::step]))))
    return {"features": stacked([scorer.space.vectors(piece) for piece in features(rows)])}
