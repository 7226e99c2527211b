"""A task whose checkpoints describe its model, so that they load with no data and no other argument."""

import inspect
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slp_lightning.checkpoints import read_any_checkpoint, stamp
from slp_lightning.data.formats import Rows
from slp_lightning.data.kept_splits import held_out_keys
from slp_lightning.data.module import MultiLabelDataModule
from slp_lightning.digests import short_digests
from slp_lightning.errors import InputError
from slp_lightning.evaluation.calibration import Calibration
from slp_lightning.finished import FinishedModel, scorer_weights
from slp_lightning.losses import MultiLabelLoss
from slp_lightning.models.encoders import Encoder
from slp_lightning.models.heads import Head
from slp_lightning.models.parts import public_path, recreate
from slp_lightning.models.scorers import Network, Scorer
from slp_lightning.tasks import restoring
from slp_lightning.tasks.scoring import ScoringTask
from slp_lightning.tasks.settings import describe_settings, make_setting

log = logging.getLogger(__name__)


def untuned_model(scorer: Scorer, data: MultiLabelDataModule, train: Rows) -> FinishedModel:
    """A scorer of these training rows, with thresholds of 0.5 and no calibration."""
    named = {split: getattr(data, split, None) for split in ("train", "val", "test")}
    files = {key: str(Path(path).absolute()) for key, path in named.items() if isinstance(path, str | Path)}
    return FinishedModel(
        scorer=scorer,
        label_names=train.label_names,
        label_counts=train.label_counts.tolist(),
        label_groups=data.label_groups(train),
        thresholds=np.zeros(len(train.label_names), dtype=np.float32),
        layout=train.layout,
        config={"data": {"class_path": public_path(type(data)), "batch_size": data.batch_size, **files}},
        data_hashes={},
        calibration=Calibration.identity(len(train.label_names)),
        num_rows=len(train),
        trained_rows=np.unique(short_digests(data.splits.digests["train"])),
        inherited_rows=data.inherited_rows,
        held_out_rows=held_out_keys(data.splits),
    )


class DescribedTask(ScoringTask):
    """The saving and loading half of `MultiLabelTask`."""

    scorer: Network

    def __init__(self, network: Network, loss: MultiLabelLoss) -> None:
        super().__init__(network)
        self.loss = loss
        self._train_labels: restoring.TrainLabels | None = None
        self._lost_arguments: list[str] = []

    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments, by name."""
        raise NotImplementedError

    def build(self, data: MultiLabelDataModule) -> None:
        raise NotImplementedError

    def set_up_loss(self, labels: restoring.TrainLabels) -> None:
        self.loss.setup(*labels)
        self._train_labels = labels

    def as_model(self) -> FinishedModel:
        model = super().as_model()
        return replace(model, config={"model": self._settings()} | model.config)

    def trained_state(self) -> dict[str, Tensor]:
        """The state dict without a frozen encoder, which would only make each epoch's checkpoint slow."""
        frozen = restoring.frozen_state(self)
        return {key: value for key, value in self.state_dict().items() if key not in frozen}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        try:
            entries = stamp("training") | self.as_model().describe()
        except InputError as error:
            log.warning("The checkpoint holds weights, but does not describe the model. %s", error)
            return
        entries |= {"task": self._settings(), "frozen_sum": restoring.checksum(restoring.frozen_state(self))}
        if self._train_labels and not self.loss.is_plain:
            entries["train_labels"] = restoring.stored_labels(self._train_labels)
        # A run has put its whole config there already.
        checkpoint.update(entries | checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        state = checkpoint["state_dict"]
        if "scorer" not in checkpoint:
            if self.model is None:
                self.build(self.trainer.datamodule)  # type: ignore[attr-defined]
            state.update(restoring.frozen_state(self) | state)
            return
        names = checkpoint["label_names"]
        weights = {f"scorer.{key}": value for key, value in scorer_weights(checkpoint).items()}
        is_built_alike = names == self.label_names and self.scorer.describe() == checkpoint["scorer"]
        if not is_built_alike:
            self.scorer = restoring.restored_network(self.scorer, checkpoint["scorer"], len(names))
            self._train_labels = None
            if "train_labels" in checkpoint:
                self.set_up_loss(restoring.loaded_labels(checkpoint["train_labels"], len(names)))
            if restoring.frozen_state(self).keys() - weights.keys():
                weights |= restoring.pretrained_state(self, checkpoint["frozen_sum"])
        if not (is_built_alike and self._trainer and self._trainer.state.fn == "fit"):
            self.model = FinishedModel.described(checkpoint, self.scorer)
            self._share_layout()
        # The loss need not be the checkpoint's, and a finished model has none.
        others = {key: value for key, value in self.state_dict().items() if not key.startswith("scorer.")}
        others = {key: state.get(key, value) for key, value in others.items()}
        checkpoint["state_dict"] = restoring.frozen_state(self) | weights | others

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: str | torch.device | None = None,
        *,
        strict: bool | None = None,
        weights_only: bool | None = None,
        trust_checkpoint: bool = False,
        **kwargs: Any,
    ) -> ScoringTask:
        """The task of a run's `best.ckpt` or `last.ckpt`, or of a checkpoint that a Trainer has saved.

        An ensemble or a reranked model, which cannot be trained further, comes as a `ScoringTask`.

        Args:
            map_location: The device to put it on. By default, the CPU.
            weights_only: Accepted as Lightning has it. No pickled code is ever run.
            trust_checkpoint: Let it import classes of your own. Those that are imported already need none.
            kwargs: Constructor arguments to use instead of the stored ones.
        """
        checkpoint = read_any_checkpoint(Path(checkpoint_path))
        if "scorer" not in checkpoint:
            raise InputError(
                f"{checkpoint_path} is from a release that described the model only in best.ckpt. Use that."
            )
        parts = checkpoint["scorer"]
        settings = (checkpoint["config"].get("model") or {}) | checkpoint.get("task", {})
        trusted = trust_checkpoint or restoring.needs_no_import([parts, settings])
        if "head" not in parts:
            model = FinishedModel.from_checkpoint(checkpoint, trusted)
            return ScoringTask(model.scorer, model).to(map_location or "cpu")

        given: dict[str, Any] = {
            "encoder": recreate(parts["encoder"], Encoder, trusted),  # type: ignore[type-abstract]
            "head": recreate(parts["head"], Head, trusted),  # type: ignore[type-abstract]
        } | kwargs
        task_class = cls.for_kind(given["encoder"].kind)
        for name in settings.keys() - {"class_path", "init_from", *given}:
            given[name] = make_setting(name, settings[name], trusted)
        parameters = inspect.signature(task_class).parameters.values()
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
            given = {one.name: given[one.name] for one in parameters if one.name in given} | kwargs
        task = task_class(**given)
        if "lr_scheduler" in settings or "task" in checkpoint:
            task._lost_arguments = sorted(task.arguments().keys() - {*settings, *kwargs})
        with torch.random.fork_rng(devices=[]):
            task.on_load_checkpoint(checkpoint)
        task.load_state_dict(checkpoint["state_dict"], strict=strict is not False)
        return task.to(map_location or "cpu")

    @classmethod
    def for_kind(cls, kind: str) -> Any:
        """This class; or, if it is for no kind of data in particular, its subclass for that kind."""
        if hasattr(cls, "kind"):
            return cls
        return next(subclass for subclass in cls.__subclasses__() if getattr(subclass, "kind", None) == kind)

    def _settings(self) -> dict[str, Any]:
        arguments = {
            name: value for name, value in self.arguments().items() if name not in self._lost_arguments
        }
        return {"class_path": public_path(type(self)), **describe_settings(arguments)}
