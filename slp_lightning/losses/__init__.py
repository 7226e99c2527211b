"""Long-tail multi-label losses in plain PyTorch: a base loss, a weighting and a perturbation, combined."""

from slp_lightning.losses.asl import ASL
from slp_lightning.losses.bce import BCE
from slp_lightning.losses.class_balanced import ClassBalanced
from slp_lightning.losses.compactness import Compactness
from slp_lightning.losses.context_shift import ContextShift
from slp_lightning.losses.focal import Focal
from slp_lightning.losses.inverse_frequency import InverseFrequency
from slp_lightning.losses.labels import TrainingLabels
from slp_lightning.losses.lc import LC
from slp_lightning.losses.ldam import LDAM
from slp_lightning.losses.lpl import LPL, LPLE
from slp_lightning.losses.multi_label import MultiLabelLoss
from slp_lightning.losses.ntr import NTR
from slp_lightning.losses.parts import BaseLoss, LossPart, Perturbation, RankingLoss, Weighting
from slp_lightning.losses.rebalanced import Rebalanced
from slp_lightning.losses.slp import SLP
from slp_lightning.losses.two_way import TwoWay
from slp_lightning.losses.zlpr import ZLPR

__all__ = [
    "ASL",
    "BCE",
    "LC",
    "LDAM",
    "LPL",
    "LPLE",
    "NTR",
    "SLP",
    "ZLPR",
    "BaseLoss",
    "ClassBalanced",
    "Compactness",
    "ContextShift",
    "Focal",
    "InverseFrequency",
    "LossPart",
    "MultiLabelLoss",
    "Perturbation",
    "RankingLoss",
    "Rebalanced",
    "TrainingLabels",
    "TwoWay",
    "Weighting",
]
