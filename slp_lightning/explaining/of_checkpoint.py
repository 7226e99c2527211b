"""The explainer of a finished model, which runs on the device that its scorer is on."""

from itertools import chain
from typing import Any

import numpy as np
import torch

from slp_lightning.explaining.explainer import Explainer
from slp_lightning.explaining.linear import LinearText, is_linear_table
from slp_lightning.explaining.names import NameMatches
from slp_lightning.explaining.similar import SimilarRows
from slp_lightning.finished import FinishedModel
from slp_lightning.inputs import Inputs
from slp_lightning.models.encoders import FeatureEncoder
from slp_lightning.models.name_evidence import NameEvidence
from slp_lightning.models.scorers import Scorer, score_batches
from slp_lightning.reranking.scorer import Reranked
from slp_lightning.reranking.views import Views
from slp_lightning.runtime.feeds import ColumnFeed
from slp_lightning.tensors import to_device

_BATCH_SIZE = 32


def reads_names(scorer: Scorer) -> bool:
    """Whether a network of this scorer looks for the labels' names in a text."""
    return scorer.kind == "text" and any(isinstance(part, NameEvidence) for part in scorer.modules())


def columns_of(scorer: Scorer) -> ColumnFeed | None:
    """The columns that a table model reads."""
    table = next((part.assets() for part in scorer.modules() if isinstance(part, FeatureEncoder)), None)
    return ColumnFeed(table["columns"], table["categories"]) if table else None


def explainer_of(model: FinishedModel) -> Explainer:
    scorer: Any = model.scorer
    device = next(chain(scorer.parameters(), scorer.buffers(), [torch.empty(0)])).device

    @torch.no_grad()
    def logits(inputs: Inputs) -> np.ndarray:
        return np.concatenate(
            [*score_batches(scorer, scorer.prepare(inputs), len(inputs), _BATCH_SIZE, device)]
        )

    @torch.no_grad()
    def views_of(one_input: Inputs) -> Views:
        return scorer.views(to_device(scorer.prepare(one_input).take(np.array([0])), device))

    stage, linear = scorer.stage if isinstance(scorer, Reranked) else None, LinearText.of(scorer)
    return Explainer(
        kind=scorer.kind,
        label_names=model.label_names,
        slopes=model.calibration.slopes,
        logits=logits,
        columns=columns_of(scorer),
        names=NameMatches.of(model.label_names, stage, reads_names(scorer)),
        similar=SimilarRows.of(views_of, stage, scorer.row_ids) if stage else None,
        linear=torch.no_grad()(linear.weights) if linear else None,
        is_exact=linear is not None or is_linear_table(scorer),
    )
