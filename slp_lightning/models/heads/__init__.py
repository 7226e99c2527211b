"""Heads: the part of a model that turns an encoder's features into logits."""

from slp_lightning.models.heads.base import DirectHead, Head, TrainingPass
from slp_lightning.models.heads.linear import LinearHead, MLPHead, NeckHead

__all__ = ["DirectHead", "Head", "LinearHead", "MLPHead", "NeckHead", "TrainingPass"]
