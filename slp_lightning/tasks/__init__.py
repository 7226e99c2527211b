"""The LightningModules."""

from slp_lightning.tasks.base import MultiLabelTask
from slp_lightning.tasks.kinds import ImageTask, TableTask, TextTask
from slp_lightning.tasks.labelwise import LabelwiseAdamW
from slp_lightning.tasks.optimization import Schedule
from slp_lightning.tasks.scoring import ScoringTask

__all__ = [
    "ImageTask",
    "LabelwiseAdamW",
    "MultiLabelTask",
    "Schedule",
    "ScoringTask",
    "TableTask",
    "TextTask",
]
