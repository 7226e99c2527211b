"""Multi-label classifiers for long-tailed text, images and tables."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slp_lightning.predictor import Predictor

__version__ = "0.1.0"
__all__ = ["Predictor", "__version__"]


def __getattr__(name: str) -> Any:
    # Lazy, so that commands which need no torch do not wait for it.
    if name == "Predictor":
        from slp_lightning.predictor import Predictor

        return Predictor
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
