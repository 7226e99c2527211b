"""The options of the second stage, and fitting it."""

import logging
from copy import deepcopy
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from slp_lightning.data.formats import Rows
from slp_lightning.errors import InputError
from slp_lightning.evaluation.calibration import Calibration
from slp_lightning.evaluation.metrics import per_label
from slp_lightning.evaluation.scores import Scores
from slp_lightning.evaluation.top_logits import TopLogits
from slp_lightning.models.encoders import Encoder, FeatureEncoder, TransformerEncoder
from slp_lightning.models.network import Scorer
from slp_lightning.models.reranked import Reranked
from slp_lightning.preprocessing.inputs import Kind
from slp_lightning.reranking.fitting.held_out import HeldOut, cross_fit, hold_out
from slp_lightning.reranking.fitting.reading import read, read_training
from slp_lightning.reranking.sources import Source, default_sources
from slp_lightning.reranking.stage import Fallback, Stage

log = logging.getLogger(__name__)

_NETWORK_SHARES = (0.0, 0.3, 0.6, 0.85)
_CALIBRATION_PAIRS = 500_000


class Fitted(NamedTuple):
    """A reranked scorer, with held-out scores of the rows at `positions` from it and from its network."""

    scorer: Reranked
    positions: np.ndarray
    scores: Scores
    network_scores: Scores | None
    shortlist_size: float
    shortlist_recall: float


class Reranking:
    """A second stage that all labels share, so that frequent labels teach rare ones what to trust.

    Args:
        sources: The sources of evidence. By default, each that has something to say on the data.
        sentence_encoder: For texts: a frozen transformer, whose similarities join the evidence.
        max_length: The tokens in each of the windows in which it reads a text.
        truncate: It reads only the first window.
    """

    def __init__(
        self,
        sources: list[Source] | None = None,
        sentence_encoder: str | None = None,
        max_length: int = 128,
        truncate: bool = False,
    ) -> None:
        self.sources, self.sentence_encoder, self.max_length = sources, sentence_encoder, max_length
        self.truncate = truncate

    def check(self, kind: Kind, has_network: bool) -> None:
        """Refuse what cannot work, before anything is trained."""
        if self.sentence_encoder and kind != "text":
            raise InputError(
                f"--rerank.sentence_encoder reads texts, but this is {kind} data. Set it to null."
            )
        if kind == "image" and not has_network:
            raise InputError("Images need a model, whose encoder reads them. Use configs/image_fast.yaml.")
        if self.sources == []:
            raise InputError("--rerank.sources is empty. Name at least one, or set it to null for all.")
        _ = self._sentence_encoder

    def fit(
        self,
        network: Scorer | None,
        train: Rows,
        val: Rows | None,
        network_scores: Scores | None,
        seed: int = 0,
        device: torch.device | None = None,
    ) -> Fitted | None:
        """Fit the sources on the training rows, and the reranker on held-out ones.

        None if no held-out row has a label on its shortlist, and the network must do alone.

        Args:
            val: The rows to hold out. With None, folds of the training rows are.
            network_scores: The network's held-out scores of those rows.
            device: Where frozen encoders run.
        """
        self.check(train.kind, network is not None)
        scorer = Reranked(train.kind, network, self.encoder(train)).to(device).eval()
        training = read_training(scorer, train)
        sources = [source for source in deepcopy(self.sources) or default_sources() if source.setup(training)]
        # Recipes for texts list these for the sake of --keep_rows, sentence encoders and long texts.
        used = {"Neighbours", "Mentions", "WordParts", *(type(one).__name__ for one in sources)}
        if idle := {type(one).__name__ for one in self.sources or ()} - used:
            log.warning("These of --rerank.sources have nothing to go on here: %s.", ", ".join(sorted(idle)))
        views = training.views if val is None else read(scorer, val.inputs)
        held_out = hold_out(sources, training, val or train, views, network_scores, seed)
        label_counts = training.label_counts()
        del training, views

        pairs = held_out.pairs
        if not (held_out.hits & held_out.known).any():
            if network:
                return None
            raise InputError(
                "The reranker has nothing to learn from: no held-out row has one of its labels on its "
                "shortlist. It needs labels that are on several rows, and a source that suits the data."
            )
        groups = held_out.groups[pairs.rows]
        reranker, logits = cross_fit(pairs.features, held_out.hits, held_out.known, groups, seed)
        fallback, scores = _best_fallback(held_out, logits, label_counts / len(train.inputs))
        scorer.set_stage(Stage(sources, reranker, fallback, label_counts))
        scores = scores.without(train.is_new)
        before = None if held_out.network is None else held_out.scores_of(held_out.network)
        size = len(logits) / len(held_out.positions)
        return Fitted(scorer, held_out.positions, scores, before, size, held_out.recall)

    def encoder(self, train: Rows) -> Encoder | None:
        """The stage's own source of features, if it needs one."""
        if train.kind != "table":
            return self._sentence_encoder
        encoder = FeatureEncoder()
        encoder.setup(train.inputs)
        return encoder

    @cached_property
    def _sentence_encoder(self) -> TransformerEncoder | None:
        if not self.sentence_encoder:
            return None
        try:
            encoder = TransformerEncoder(
                self.sentence_encoder, self.max_length, frozen=True, truncate=self.truncate
            )
            encoder.setup([])
        except InputError as error:
            # Its messages name the options of a network's encoder.
            message = str(error).replace("--model.encoder.name", "--rerank.sentence_encoder")
            raise InputError(message.replace("--model.encoder.max_length", "--rerank.max_length")) from error
        return encoder


def _mean_ap(scores: Scores) -> float:
    return float(np.nanmean(per_label(scores.logits, scores.targets, mask=scores.mask).ap))


def _best_fallback(held_out: HeldOut, reranked: np.ndarray, rates: np.ndarray) -> tuple[Fallback, Scores]:
    """With few held-out rows the reranker is noisy, and a mean with the network's logit ranks better."""
    if held_out.network is None:
        missed = max(1 - held_out.recall, 0.01)
        fallback = Fallback(0.0, np.log(missed * rates.clip(min=1e-9)).astype(np.float32))
        return fallback, held_out.scores(fallback, reranked)

    network, places = held_out.network, (held_out.pairs.rows, held_out.pairs.labels)
    logits = network.at(*places) if isinstance(network, TopLogits) else network[places]
    used = np.flatnonzero(held_out.known & np.isfinite(logits))[:_CALIBRATION_PAIRS]
    shared = Calibration.fit(logits[used, None], held_out.hits[used, None], np.ones(1))
    slope, offsets = float(shared.slopes[0]), np.full(len(rates), shared.offsets[0], dtype=np.float32)
    best = None
    for share in _NETWORK_SHARES:
        fallback = Fallback(slope, offsets, share)
        scores = held_out.scores(fallback, reranked)
        quality = _mean_ap(scores)
        if best and quality <= best[0]:
            break
        best = quality, fallback, scores
    assert best is not None
    return best[1:]
