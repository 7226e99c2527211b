"""The three characteristics that SLP is built on, and whether they go with low F1 under plain BCE."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from slp_lightning.callbacks.history import History, HistoryRecorder
from slp_lightning.checkpoints import read_checkpoint
from slp_lightning.experiments.studies.cells import label_variances, strongest_cooccurrence
from slp_lightning.experiments.studies.setting import Setting, outputs
from slp_lightning.reports.figures import Axis, Chart, defined
from slp_lightning.reports.label_figures import cooccurrence, label_counts
from slp_lightning.reports.outcomes import Outcomes
from slp_lightning.reports.page import write_csv
from slp_lightning.reports.pictures import save_figures
from slp_lightning.reports.training_figures import variance_curves
from slp_lightning.runs.fit import fit
from slp_lightning.runs.folder import RunFolder

# At a strength of 0, SLP measures the variances and leaves the loss as it is.
_MEASURED_BCE = {
    "model.loss": {"class_path": "MultiLabelLoss", "perturbation": {"class_path": "SLP", "delta_eps": 0}},
    "report.enabled": False,
    "trainer.devices": 1,
}
_AXES = {
    "proportion": Axis("proportion: negative rows for each positive one", "log"),
    "positive_variance": Axis("variance of the positives"),
    "negative_variance": Axis("mean variance of the negative subclasses"),
    "cooccurrence": Axis("strongest co-occurrence", "percent"),
}


def characteristics(setting: Setting) -> None:
    """Draw the label counts, co-occurrence and variances, and correlate each with the labels' test F1.

    The variance by epoch is SLP's running variance at `delta_eps: 0`, where the loss is plain BCE.
    """
    outcomes, history = _train(setting)
    labels, train, folder = outcomes.labels, setting.splits.train, setting.folder
    save_figures(folder / "labels.png", [label_counts(labels), cooccurrence(labels, train.targets, "train")])
    if curves := variance_curves(history, labels):
        save_figures(folder / "variance.png", curves)
        rows = [[curve.title, *row] for curve in curves for row in curve.table()[1]]
        write_csv(folder / "variance.csv", (["task", *curves[0].table()[0]], rows))

    values = {
        "proportion": (len(train) - labels.counts) / np.maximum(labels.counts, 1),
        **label_variances(outputs(outcomes.model, train), train),
        "cooccurrence": strongest_cooccurrence(train),
    }
    f1 = outcomes.metrics.f1
    columns: list[Any] = [
        labels.names,
        labels.groups,
        labels.counts.tolist(),
        *map(defined, [*values.values(), f1]),
    ]
    rows = [[column[label] for column in columns] for label in labels.by_frequency]
    write_csv(folder / "labels.csv", (["label", "group", "train_rows", *values, "test_f1"], rows))

    scopes = {"medium and tail": labels.groups != "head", "all": np.ones(len(f1), dtype=bool)}
    found = {
        (name, scope): rank_correlation(value[chosen], f1[chosen])
        for name, value in values.items()
        for scope, chosen in scopes.items()
    }
    header = ["characteristic", "labels", "count", "spearman", "p_value"]
    write_csv(folder / "correlation.csv", (header, [[*key, *result] for key, result in found.items()]))
    charts = [
        Chart(
            key=name,
            title=_title(*found[name, "medium and tail"]),
            x=_AXES[name],
            y=Axis("test F1", "percent"),
            series=labels.series(value, f1),
            marks="points",
        )
        for name, value in values.items()
    ]
    save_figures(folder / "correlation.png", charts, columns=2)


def rank_correlation(first: np.ndarray, second: np.ndarray) -> tuple[int, float | None, float | None]:
    """The number of whole pairs, Spearman's correlation over them, and its p-value."""
    whole = np.isfinite(first) & np.isfinite(second)
    first, second = first[whole], second[whole]
    if len(first) < 3 or not np.ptp(first) or not np.ptp(second):
        return len(first), None, None
    result = spearmanr(first, second)
    return len(first), float(result.statistic), float(result.pvalue)


def _title(count: int, correlation: float | None, p_value: float | None) -> str:
    result = (
        "no correlation is defined"
        if correlation is None
        else f"Spearman {correlation:.2f}, p = {p_value:.2g}"
    )
    return f"{count:,} medium and tail labels: {result}"


def _train(setting: Setting) -> tuple[Outcomes, History]:
    """Not through `compare`, which deletes the last.ckpt that holds the history."""
    with TemporaryDirectory() as scratch:
        fit(
            [*setting.recipe, _MEASURED_BCE, setting.overrides], ["--run_dir", scratch], splits=setting.splits
        )
        state = read_checkpoint(RunFolder(Path(scratch)).last(), "training")["callbacks"]
        return setting.outcomes(Path(scratch)), History(**state[HistoryRecorder.__name__])
