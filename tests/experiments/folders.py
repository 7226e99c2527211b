"""Experiments on disk, and runs made up of chosen scores instead of trained."""

import csv
import re
import time

import numpy as np
import yaml

from slp_lightning.evaluation.metrics import evaluate
from slp_lightning.evaluation.scores import Scores
from slp_lightning.experiments.plan import make_plan
from slp_lightning.experiments.results import Outcome
from slp_lightning.experiments.spec import read_experiment
from slp_lightning.runs.folder import RunFolder
from slp_lightning.utils.files import write_json

GROUPS = {"head": [0, 1], "medium": [2, 3], "tail": []}
TARGETS = np.random.default_rng(0).random((120, 4)) < [0.5, 0.4, 0.2, 0.2]


def write_experiment(folder, **content):
    path = folder / "experiment.yaml"
    path.write_text(
        yaml.safe_dump({"datasets": ["emotions"], "methods": ["erm"], **content}, sort_keys=False)
    )
    return path


def plan_of(folder, overrides=(), **content):
    return make_plan(read_experiment(write_experiment(folder, **content)), folder / "out", overrides)


def logits_of(skill, seed=0):
    """Scores that rank better the higher the skill."""
    noise = np.random.default_rng(seed + 1).normal(size=TARGETS.shape)
    return (skill * (2 * TARGETS - 1) + noise).astype(np.float32)


def finish(run, logits, *, val=None, caveats=(), rows="rows"):
    """Leave in the run's folder what training would."""
    folder, thresholds = RunFolder(run.folder), np.zeros(4)
    metrics = evaluate(logits, TARGETS, thresholds=thresholds, groups=GROUPS)
    write_json(folder.metrics, {f"test/{key}": value for key, value in metrics.items()} | (val or {}))
    Scores(logits, TARGETS).save(folder.scores("test"), list(map(str, range(120))), list("abcd"), thresholds)
    record = {"data_hashes": {"test": rows}, "caveats": list(caveats), "label_groups": GROUPS}
    write_json(folder.record, {**record, "train_seconds": 4.0, "test_seconds": 0.25})
    Outcome(run, time.time(), cpu_seconds=3.0).write()


def finish_all(plan, skills, **options):
    for entry in plan.entries:
        for run in entry.candidates[0]:
            finish(run, logits_of(skills[run.method], run.repeat.seed), **options)


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def markdown_of(folder):
    """results.md without the padding of its cells."""
    return re.sub(" +", " ", (folder / "results.md").read_text(encoding="utf-8"))
