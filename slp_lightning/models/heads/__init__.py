"""Heads: the part of a model that turns an encoder's features into logits."""

from slp_lightning.models.heads.autoencoders import C2AE, MPVAE
from slp_lightning.models.heads.base import DirectHead, Head, TrainingPass
from slp_lightning.models.heads.dela import DELA
from slp_lightning.models.heads.direct import LIFT, LLSF
from slp_lightning.models.heads.graph import CLIF, MLGCN
from slp_lightning.models.heads.linear import AttentionHead, LinearHead, MLPHead, NeckHead, SparseLinearHead
from slp_lightning.models.heads.paca import PACA

__all__ = [
    "C2AE",
    "CLIF",
    "DELA",
    "LIFT",
    "LLSF",
    "MLGCN",
    "MPVAE",
    "PACA",
    "AttentionHead",
    "DirectHead",
    "Head",
    "LinearHead",
    "MLPHead",
    "NeckHead",
    "SparseLinearHead",
    "TrainingPass",
]
