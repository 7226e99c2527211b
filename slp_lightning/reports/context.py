"""The labels that a model gives for their companion's sake."""

import numpy as np

from slp_lightning.evaluation.context import errors_by_cell
from slp_lightning.evaluation.matrices import defined_mean
from slp_lightning.models.heads import DirectHead
from slp_lightning.reports.figures import Axis, Chart, HeatMap, Table
from slp_lightning.reports.findings import MIN_SUPPORT, Finding
from slp_lightning.reports.outcomes import Outcomes

_PAIRS = 8
_MIN_SWAY = 0.2
_LOW_AUC = 0.8


def context_chart(outcomes: Outcomes) -> Chart | None:
    """A dot for each label that has enough rows without its companion, and its companion without it."""
    errors, judged = outcomes.context, _judged(outcomes)
    if not judged.any():
        return None
    labels, companions = outcomes.labels, errors.companions
    notes = [
        f"{name}, beside {other}" for name, other in zip(labels.names, labels.named(companions), strict=True)
    ]
    return Chart(
        key=f"{outcomes.split}/context",
        title="The label, or only its companion?",
        caption="The top left corner is best. Below the dashed line, the companion triggers the label more "
        "often than the label itself does.",
        x=Axis("given to rows with only the companion", "percent"),
        y=Axis("found in rows with only the label", "percent"),
        series=labels.series(np.where(judged, errors.given_beside, np.nan), errors.found_alone, notes),
        marks="points",
        diagonal=True,
    )


def error_map(outcomes: Outcomes) -> HeatMap:
    """The errors in the cells of SLP's cof matrix."""
    return outcomes.labels.heat_map(
        f"{outcomes.split}/errors_by_subclass",
        "Where the errors are",
        f"The share of the top label's {outcomes.split} rows that lack the left label, but are given it. On "
        "the diagonal, the share of a label's own rows in which it is missed.",
        errors_by_cell(outcomes.cells, outcomes.labels.mapped, outcomes.model.thresholds),
    )


def leaning(outcomes: Outcomes, pairs: Table) -> list[Finding]:
    """What to do, if the errors beside a companion are large. `pairs` are the `worst_pairs`."""
    auc = float(defined_mean(outcomes.context.auc[_judged(outcomes)]))
    if not (pairs[1] and auc < _LOW_AUC):
        return []
    advice = "More training rows that have one of the two without the other help most."
    head = getattr(outcomes.model.scorer, "head", None)
    has_own_loss = isinstance(head, DirectHead) or getattr(head, "replaces_loss", False)
    if (model := outcomes.model.config.get("model")) and not has_own_loss:
        perturbation = (model.get("loss") or {}).get("perturbation") or {}
        advice += (
            " A higher --model.loss.perturbation.tau lowers these errors further, at some cost in mAP."
            if perturbation.get("class_path", "").endswith("ContextShift")
            else " ContextShift lowers them a little: add --config configs/methods/context_shift.yaml."
        )
    return [
        Finding(
            "Some labels lean on a companion.", f"{pairs[1][0][2]} {advice}", [row[0] for row in pairs[1]]
        )
    ]


def worst_pairs(outcomes: Outcomes) -> Table:
    """The labels that the companion sways most: by its false alarms, plus the recall that it adds."""
    errors, names, rows = outcomes.context, outcomes.labels.names, []
    together = np.where(errors.rows_together >= MIN_SUPPORT, errors.found_together, np.nan)
    sway = errors.given_beside + np.fmax(together - errors.found_alone, 0)
    swayed = np.flatnonzero(_judged(outcomes) & (sway >= _MIN_SWAY))
    for label in swayed[np.argsort(-sway[swayed], kind="stable")][:_PAIRS]:
        name, companion = names[label], names[errors.companions[label]]
        sentence = (
            f"“{name}” is given to {errors.given_beside[label]:.0%} of the {errors.rows_beside[label]:,} "
            f"“{companion}” rows that lack it, and found in {errors.found_alone[label]:.0%} of its "
            f"{errors.rows_alone[label]:,} rows without “{companion}”"
        )
        if not np.isnan(together[label]):
            sentence += f", against {together[label]:.0%} of those with it"
        rows.append([name, companion, f"{sentence}.", float(errors.auc[label])])
    return ["label", "companion", "finding", "out_of_context_auc"], rows


def _judged(outcomes: Outcomes) -> np.ndarray:
    return np.minimum(outcomes.context.rows_beside, outcomes.context.rows_alone) >= MIN_SUPPORT
