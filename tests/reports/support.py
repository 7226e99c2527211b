"""Small runs and made-up scores for the report's tests."""

import json
from types import SimpleNamespace

import numpy as np
from scipy import sparse

from slp_lightning.data.formats import Rows
from slp_lightning.data.formats.rows import row_numbers
from slp_lightning.evaluation.calibration import Calibration
from slp_lightning.evaluation.groups import frequency_groups
from slp_lightning.evaluation.scores import Scores
from slp_lightning.inference.model import FinishedModel
from slp_lightning.models.encoders import FeatureEncoder
from slp_lightning.models.heads import LinearHead
from slp_lightning.models.network import Network
from slp_lightning.reports.outcomes import Outcomes
from slp_lightning.runs.evaluate import report
from slp_lightning.runs.fit import fit
from slp_lightning.runs.folder import RunFolder, RunResult

HOSTILE = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(2)>',
    "</table></svg>{{ 7*7 }} $\\x$ &amp;",
    "=1+1",
    "退款申请",
]
CONFIG = {
    "data": {"class_path": "TextFiles", "train": "rows.csv"},
    "model": {"encoder": {"class_path": "Some"}},
    "report": {},
}


def table_recipe(folder, names=("a", "b", "c", "d")):
    """A config for a linear model with SLP, on noisy rows whose ids start with `private`."""
    rng, files = np.random.default_rng(0), {}
    for split, count in (("train", 120), ("val", 40), ("test", 40)):
        targets = rng.random((count, len(names))) < np.geomspace(0.6, 0.12, len(names))
        lines = [
            {
                "id": f"private-{split}-{row}",
                **{f"x{column}": value for column, value in enumerate(rng.normal(on, 0.5).tolist())},
                "labels": [name for name, has in zip(names, on, strict=True) if has],
            }
            for row, on in enumerate(targets)
        ]
        files[split] = str(folder / f"{split}.jsonl")
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return {
        "data": {"class_path": "TableFiles", **files, "head_min_rows": 50, "medium_min_rows": 25},
        "model": {
            "class_path": "TableTask",
            "encoder": {"class_path": "FeatureEncoder"},
            "loss": {"class_path": "MultiLabelLoss", "perturbation": {"class_path": "SLP"}},
            "optimizer": {"class_path": "torch.optim.AdamW", "lr": 0.1},
        },
        "trainer": {"max_epochs": 3, "enable_progress_bar": False, "accelerator": "cpu"},
    }


def fit_into(run_dir, *layers):
    return fit(layers, ["--run_dir", str(run_dir)])


def outcomes_of(logits, targets, names=None, counts=None, mask=None, inputs=None, kind="text"):
    """The outcomes of a model with thresholds at 0.5 that gave these logits."""
    logits, targets = np.array(logits, dtype=np.float32), np.array(targets, dtype=bool)
    names = names or [f"label {column}" for column in range(logits.shape[1])]
    counts = np.array(targets.sum(0) if counts is None else counts)
    model = FinishedModel(
        scorer=Network(FeatureEncoder(), LinearHead()),
        label_names=names,
        label_counts=counts.tolist(),
        label_groups=frequency_groups(counts),
        thresholds=np.zeros(len(names), dtype=np.float32),
        layout={},
        config=CONFIG,
        data_hashes={},
        calibration=Calibration.identity(len(names)),
    )
    inputs = inputs or [f"text {row}" for row in range(len(logits))]
    rows = Rows(kind, inputs, row_numbers(len(logits)), names, sparse.csr_array(targets))
    return Outcomes("test", model, Scores(logits, targets, mask), rows)


def random_outcomes(names, num_rows=200, **options):
    rng = np.random.default_rng(0)
    targets = rng.random((num_rows, len(names))) < 0.5 / np.arange(1, len(names) + 1) ** 0.7
    logits = rng.normal(4 * targets - 3, 1.5)
    return outcomes_of(logits, targets, names, targets.sum(0) * 2, **options)


def drawn(num_rows, seed):
    """The outcomes of one model of 100 labels, on rows of their own."""
    rng, shares = np.random.default_rng(seed), 0.4 / np.arange(1, 101)
    targets = rng.random((num_rows, 100)) < shares
    return outcomes_of(rng.normal(4 * targets - 4, 1.6), targets, counts=np.ceil(1000 * shares).astype(int))


def report_of(folder, out_of_fold=False, config=CONFIG, page=False, **splits):
    """The result of a run whose splits had these outcomes."""
    folder, model = RunFolder(folder), next(iter(splits.values())).model
    folder.update_record({"out_of_fold": out_of_fold})
    scores = {split: one.scores for split, one in splits.items() if split != "train"}
    rows, result = (
        {split: one.rows for split, one in splits.items()},
        RunResult(files={"model": folder.model}),
    )
    config = config | {"report": {"enabled": page}}
    report(SimpleNamespace(loggers=[], callbacks=[]), model, scores, rows, config, folder, result)
    return result


def write_report(folder, outcomes):
    return report_of(folder, page=True, test=outcomes).files["report"]
