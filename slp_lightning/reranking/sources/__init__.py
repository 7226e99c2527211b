"""Sources of evidence on whether a row has a label. A new one is one file with a subclass of `Source`."""

from slp_lightning.reranking.sources.base import Evidence, Lead, Source, Training
from slp_lightning.reranking.sources.centroids import Centroids
from slp_lightning.reranking.sources.cooccurrence import Cooccurrence
from slp_lightning.reranking.sources.cues import Cues
from slp_lightning.reranking.sources.linear import Linear
from slp_lightning.reranking.sources.logits import Logits
from slp_lightning.reranking.sources.names import Names
from slp_lightning.reranking.sources.neighbours import Neighbours

__all__ = [
    "Centroids",
    "Cooccurrence",
    "Cues",
    "Evidence",
    "Lead",
    "Linear",
    "Logits",
    "Names",
    "Neighbours",
    "Source",
    "Training",
    "default_sources",
]


def default_sources() -> list[Source]:
    """All of them. The first that has something to say also gives `Cooccurrence` its likely labels."""
    return [Logits(), Neighbours(), Linear(), Centroids(), Names(), Cues(), Cooccurrence()]
