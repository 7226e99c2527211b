"""The metrics that an experiment can name, and their column titles. It needs no torch."""

from slp_lightning.errors import InputError, did_you_mean

_GROUPS = ("head", "medium", "tail")
_OF_DECISIONS = {
    "micro_f1": "micro-F1",
    "macro_f1": "macro-F1",
    "micro_precision": "precision",
    "micro_recall": "recall",
    "jaccard": "Jaccard",
}
_OF_RANKS = {
    "ranking_ap": "ranking AP",
    "macro_auc": "macro AUC",
    "one_error": "one-error",
    "coverage": "coverage",
    "ranking_loss": "ranking loss",
}


def _with_groups(titles: dict[str, str]) -> dict[str, str]:
    return titles | {
        f"{group}/{key}": f"{group} {title}" for key, title in titles.items() for group in _GROUPS
    }


_THRESHOLDED = _with_groups(_OF_DECISIONS) | {"hamming_loss": "Hamming loss"}

METRIC_TITLES = {
    **_THRESHOLDED,
    **_with_groups({"map": "mAP"}),
    **_OF_RANKS,
    **{f"at_half/{key}": f"{title} at 0.5" for key, title in _THRESHOLDED.items()},
}
"""Those that follow from scores, targets and thresholds alone."""

_OF_TOP_LABELS = {
    f"{key}_at_{k}": f"{title}@{k}"
    for key, title in (("precision", "precision"), ("recall", "recall"), ("ndcg", "nDCG"))
    for k in (1, 3, 5)
}
_WITH_UNSEEN = {"micro_f1": "micro-F1", "macro_f1": "macro-F1", **_OF_TOP_LABELS}

ALL_TITLES = {
    **METRIC_TITLES,
    "out_of_context_auc": "out-of-context AUC",
    "companion_error": "companion error",
    **_OF_TOP_LABELS,
    **{f"ps_{key}": f"PS {title}" for key, title in _OF_TOP_LABELS.items() if "recall" not in key},
    "calibration_error": "calibration error",
    "raw_calibration_error": "raw calibration error",
    **{f"with_unseen/{key}": f"{title} with unseen tags" for key, title in _WITH_UNSEEN.items()},
}
DEFAULT_METRICS = (
    "map",
    "micro_f1",
    "macro_f1",
    *(f"{group}/macro_f1" for group in _GROUPS),
    "at_half/micro_f1",
    "at_half/macro_f1",
)


def require_metric(key: object, where: str) -> str:
    if not isinstance(key, str) or key not in ALL_TITLES:
        hint = did_you_mean(str(key), ALL_TITLES) or " Metrics look like map or at_half/tail/macro_f1."
        raise InputError(f"{where}: there is no metric {key!r}.{hint}")
    return key
