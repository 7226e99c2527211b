"""Multi-label classifiers for long-tailed text, images and tables."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slp_lightning.callbacks.slp import SLPCallback
    from slp_lightning.callbacks.transformers import SLPTrainer
    from slp_lightning.estimator import MultiLabelClassifier
    from slp_lightning.evaluation.torchmetrics import LongTailMetrics
    from slp_lightning.inference.predictor import Predictor
    from slp_lightning.inference.spark import predict_spark
    from slp_lightning.preprocessing.privacy import keep_rows
    from slp_lightning.runs.finish import finish_task as finish

__version__ = "0.3.0.dev0"
__all__ = [
    "LongTailMetrics",
    "MultiLabelClassifier",
    "Predictor",
    "SLPCallback",
    "SLPTrainer",
    "__version__",
    "finish",
    "keep_rows",
    "predict_spark",
]

_HOMES = {
    "LongTailMetrics": ("evaluation.torchmetrics", "LongTailMetrics"),
    "MultiLabelClassifier": ("estimator", "MultiLabelClassifier"),
    "Predictor": ("inference.predictor", "Predictor"),
    "SLPTrainer": ("callbacks.transformers", "SLPTrainer"),
    "SLPCallback": ("callbacks.slp", "SLPCallback"),
    "finish": ("runs.finish", "finish_task"),
    "keep_rows": ("preprocessing.privacy", "keep_rows"),
    "predict_spark": ("inference.spark", "predict_spark"),
}


def __getattr__(name: str) -> Any:
    # Lazy, so that commands which need no torch do not wait for it.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, own_name = _HOMES[name]
    return getattr(import_module(f"{__name__}.{module}"), own_name)
