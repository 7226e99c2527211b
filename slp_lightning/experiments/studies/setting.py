"""What a study is given, and the models that it trains through `compare`'s runner."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from slp_lightning.data.formats import Rows
from slp_lightning.data.module import Splits
from slp_lightning.errors import InputError
from slp_lightning.evaluation.scores import Scores
from slp_lightning.experiments.plan import Plan, make_plan
from slp_lightning.experiments.results import read_outcome
from slp_lightning.experiments.runner import Runner, read_splits
from slp_lightning.experiments.spec import Dataset, Experiment, Method
from slp_lightning.inference.model import FinishedModel
from slp_lightning.inference.predictor import default_device
from slp_lightning.models.network import Network, score_batches
from slp_lightning.reports.outcomes import Outcomes
from slp_lightning.runs.config import Config, layer
from slp_lightning.runs.folder import RunFolder

METRICS = ["map", "head/map", "medium/map", "tail/map"]

_BATCH_ROWS = 64


@dataclass
class Setting:
    """The data and the methods of a study.

    Attributes:
        name: The study's name, which its own folder gets.
        root: The folder that studies of one recipe share, so that none trains a model that another has.
        recipe: The config files of the data and the model.
        baseline: The method file to compare with.
        method: The method file under study.
        overrides: Settings for every run, by dotted key.
    """

    name: str
    root: Path
    recipe: list[Path]
    baseline: Path
    method: Path
    seeds: int | None = None
    overrides: Config = field(default_factory=dict)

    @property
    def folder(self) -> Path:
        return self.root / self.name

    @cached_property
    def splits(self) -> Splits:
        return read_splits(layer([*self.recipe, self.overrides]), self.recipe[0].stem)

    def train(self, experiment: Experiment, keep_models: bool = False) -> Plan:
        """Train an experiment's methods on this data, in place of its own. Finished runs are skipped."""
        dataset = Dataset(self.recipe[0].stem, [*self.recipe], list(range(self.seeds or 1)), [None], METRICS)
        plan = make_plan(replace(experiment, datasets=[dataset]), self.root, [self.overrides])
        Runner(plan.entries, experiment.name, keep_models, verbose=True).run()
        for run in (run for entry in plan.entries for run in entry.candidates[0]):
            if not (outcome := read_outcome(run)):
                raise InputError(f"Another process is still training {run}. Run again later.")
            if outcome.error:
                raise InputError(f"{run} has no result: {outcome.error}")
        return replace(plan, folder=self.folder)

    def pair(self) -> dict[str, Outcomes]:
        """The outcomes of the baseline and of the method."""
        if self.baseline.stem == self.method.stem:
            raise InputError(f"--baseline and --method are both named {self.method.stem}. Give two methods.")
        return {path.stem: self.outcomes(path) for path in (self.baseline, self.method)}

    def outcomes(self, method: Path) -> Outcomes:
        """A method's model, with its test scores."""
        experiment = Experiment(self.name, self.name, [], [Method(method.stem, [method])], method.stem)
        folder = RunFolder(self.train(experiment, keep_models=True).entries[0].candidates[0][0].folder)
        model = FinishedModel.load(folder.model)
        return Outcomes("test", model, Scores.load(folder.scores("test")), self.splits.present()["test"])


@torch.no_grad()
def outputs(model: FinishedModel, rows: Rows, features: bool = False) -> np.ndarray:
    """The model's logits for the rows, or else its encoder's features."""
    device = default_device()
    scorer = model.scorer.to(device)
    store = scorer.prepare(rows.inputs, cache=True)
    compute = scorer.features if features and isinstance(scorer, Network) else scorer
    return np.concatenate([*score_batches(compute, store, len(rows), _BATCH_ROWS, device)])
