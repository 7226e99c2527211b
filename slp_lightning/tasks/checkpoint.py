"""What a task adds to its checkpoints, so that they load with no data and no other argument.

A checkpoint describes the model (labels, preprocessing, layers) and the task's arguments. Those are stored in
builtins, spelt as in a config's `model` block.
"""

import inspect
import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from slp_lightning.data.formats import Rows
from slp_lightning.data.module import MultiLabelDataModule
from slp_lightning.data.splits import held_out_keys
from slp_lightning.errors import InputError
from slp_lightning.evaluation.calibration import Calibration
from slp_lightning.inference.model import FinishedModel, scorer_weights
from slp_lightning.losses import LossPart, MultiLabelLoss
from slp_lightning.models.encoders import Encoder
from slp_lightning.models.heads import Head
from slp_lightning.models.name_evidence import NameEvidence
from slp_lightning.models.network import Network, Scorer
from slp_lightning.preprocessing.inputs import FeatureTable, short_digests
from slp_lightning.preprocessing.privacy import shared_categories
from slp_lightning.tasks.optimization import Schedule
from slp_lightning.tasks.scoring import ScoringTask
from slp_lightning.utils.checkpoints import migrate, read_any_checkpoint, stamp
from slp_lightning.utils.class_paths import builtin, describe, import_class, public_path, recreate

log = logging.getLogger(__name__)

_SETTINGS = ("loss", "encoder_lr", "decay_biases", "schedule", "average_epochs")
_FACTORIES: dict[str, Any] = {"optimizer": Optimizer, "lr_scheduler": LRScheduler}
# The start of each tensor is enough to tell two models apart.
_CHECKSUM_ENTRIES = 64


def untuned_model(scorer: Scorer, data: MultiLabelDataModule, train: Rows) -> FinishedModel:
    """A scorer of these training rows, with thresholds of 0.5 and no calibration."""
    named = {split: getattr(data, split, None) for split in ("train", "val", "test")}
    files = {key: str(Path(path).absolute()) for key, path in named.items() if isinstance(path, str | Path)}
    layout = train.layout
    if layout.get("categories") and isinstance(train.inputs, FeatureTable):
        layout = layout | {"categories": shared_categories(train.inputs)}
    return FinishedModel(
        scorer=scorer,
        label_names=train.label_names,
        label_counts=train.label_counts.tolist(),
        label_groups=data.label_groups(train),
        thresholds=np.zeros(len(train.label_names), dtype=np.float32),
        layout=layout,
        config={"data": {"class_path": public_path(type(data)), "batch_size": data.batch_size, **files}},
        data_hashes={},
        calibration=Calibration.identity(len(train.label_names)),
        num_rows=len(train),
        trained_rows=np.unique(short_digests(data.splits.digests["train"])),
        inherited_rows=data.inherited_rows,
        held_out_rows=held_out_keys(data.splits),
    )


def task_settings(task: Any) -> dict[str, Any]:
    """The task's class and arguments. One that cannot be written down, such as a lambda, is left out."""
    settings = {"class_path": public_path(type(task))}
    for name, value in _arguments(task).items():
        if name not in task.lost_arguments:
            with suppress(InputError, TypeError):
                settings[name] = json.loads(json.dumps(_described(value)))
    return settings


def add_description(task: Any, checkpoint: dict[str, Any]) -> None:
    """Add the task's model and arguments to a checkpoint that is being saved."""
    try:
        entries = stamp("training") | task.as_model().describe()
    except InputError as error:
        log.warning("The checkpoint holds weights, but does not describe the model. %s", error)
        return
    entries |= {"task": task_settings(task), "frozen_sum": _checksum(frozen_state(task))}
    # A run has put its whole config there already.
    checkpoint.update(entries | checkpoint)


def restore_task(task: Any, checkpoint: dict[str, Any]) -> None:
    """Give the task the checkpoint's layers and labels, and make the checkpoint's state dict fit the task."""
    migrate(checkpoint)
    state = checkpoint["state_dict"]
    if "scorer" not in checkpoint:
        if task.model is None:
            task.build(task.trainer.datamodule)
        state.update(frozen_state(task) | state)
        return
    names = checkpoint["label_names"]
    weights = {f"scorer.{key}": value for key, value in scorer_weights(checkpoint).items()}
    is_built_alike = names == task.label_names and task.scorer.describe() == checkpoint["scorer"]
    if not is_built_alike:
        _require_same_parts(task.scorer, checkpoint["scorer"])
        task.scorer = task.scorer.restored(checkpoint["scorer"], len(names))
        if task.scorer.encoder.frozen:
            task.scorer.encoder.requires_grad_(False).eval()
        _restore_loss(task.loss, checkpoint)
        if frozen_state(task).keys() - weights.keys():
            weights |= _pretrained_state(task, checkpoint["frozen_sum"])
    if not (is_built_alike and task._trainer and task._trainer.state.fn == "fit"):
        task.model = FinishedModel.described(checkpoint, task.scorer)
        task.share_layout()
    # The loss need not be the checkpoint's, and a finished model has none.
    others = {key: value for key, value in task.state_dict().items() if not key.startswith("scorer.")}
    others = {key: state.get(key, value) for key, value in others.items()}
    checkpoint["state_dict"] = frozen_state(task) | weights | others


def load_task(cls: Any, path: Path, strict: bool, kwargs: dict[str, Any]) -> ScoringTask:
    """A new task from a checkpoint, as `load_from_checkpoint` describes."""
    checkpoint = read_any_checkpoint(path)
    if "scorer" not in checkpoint:
        raise InputError(f"{path} is from a release that described the model only in best.ckpt. Use that.")
    parts = checkpoint["scorer"]
    settings = (checkpoint["config"].get("model") or {}) | checkpoint.get("task", {})
    if "head" not in parts:
        model = FinishedModel.from_checkpoint(checkpoint)
        return ScoringTask(model.scorer, model)

    given: dict[str, Any] = {
        "encoder": recreate(parts["encoder"], Encoder),  # type: ignore[type-abstract]
        "head": recreate(parts["head"], Head),  # type: ignore[type-abstract]
    } | kwargs
    task_class = _class_for_kind(cls, given["encoder"].kind)
    for name in settings.keys() - {"class_path", "init_from", "metrics", *given}:
        given[name] = _make_setting(name, settings[name])
    parameters = inspect.signature(task_class).parameters.values()
    if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        given = {one.name: given[one.name] for one in parameters if one.name in given} | kwargs
    task = task_class(**given)
    if "lr_scheduler" in settings or "task" in checkpoint:
        task.lost_arguments = sorted(_arguments(task).keys() - {*settings, *kwargs})
    with torch.random.fork_rng(devices=[]):
        task.on_load_checkpoint(checkpoint)
    task.load_state_dict(checkpoint["state_dict"], strict=strict)
    return task


def frozen_state(task: nn.Module) -> dict[str, Tensor]:
    """The weights that never change, and that a run's checkpoints therefore leave out."""
    state: dict[str, Tensor] = {}
    for prefix, encoder in _encoders(task):
        state |= encoder.fixed_state(prefix)
    return state


def _arguments(task: Any) -> dict[str, Any]:
    """The constructor's arguments that a checkpoint stores, by name."""
    parts = {name: getattr(task.scorer, name) for name in ("encoder", "head", "name_evidence")}
    settings = {name: getattr(task, name) for name in _SETTINGS}
    return parts | settings | {"optimizer": task.make_optimizer, "lr_scheduler": task.make_scheduler}


def _class_for_kind(cls: Any, kind: str) -> Any:
    """The class itself; or, if it is for no kind of data in particular, its subclass for that kind."""
    if hasattr(cls, "kind"):
        return cls
    return next(subclass for subclass in cls.__subclasses__() if getattr(subclass, "kind", None) == kind)


def _make_setting(name: str, setting: Any) -> Any:
    """One argument of a task, from its description."""
    if name == "schedule":
        return Schedule(**setting)
    if name in _FACTORIES and isinstance(setting, str):
        setting = {"class_path": setting}
    if not (isinstance(setting, dict) and "class_path" in setting):
        return setting
    arguments = {key: value for key, value in setting.items() if key not in ("class_path", "dict_kwargs")}
    arguments |= setting.get("dict_kwargs") or {}
    path = setting["class_path"]
    if name in _FACTORIES:
        return partial(import_class(path, _FACTORIES[name]), **arguments)
    parts = {key: _make_setting(key, value) for key, value in arguments.items()}
    # A loss of the user's own may hold plain layers.
    bases = [nn.Module] if path.startswith("torch.nn.") else [MultiLabelLoss, LossPart, NameEvidence]
    return import_class(path, *bases)(**parts)


def _described(value: Any) -> Any:
    if isinstance(value, Schedule):
        return asdict(value)
    if isinstance(value, type):
        value = partial(value)
    if isinstance(value, partial) and isinstance(value.func, type) and not value.args:
        class_path, arguments = public_path(value.func), value.keywords
    elif isinstance(value, nn.Module):
        class_path, arguments = describe(value).values()
    else:
        return builtin(value)
    return {"class_path": class_path, **{name: _described(item) for name, item in arguments.items()}}


def _require_same_parts(own: Network, description: dict[str, Any]) -> None:
    """Refuse a checkpoint of another encoder or head than the task's."""
    if "head" not in description:
        raise InputError("The checkpoint is not of one plain network. Open it with load_from_checkpoint.")
    for name in ("encoder", "head"):
        stored, given = description[name]["class_path"].rpartition(".")[2], type(getattr(own, name)).__name__
        if stored != given:
            raise InputError(
                f"The checkpoint's {name} is a {stored}, but the task's is a {given}. load_from_checkpoint "
                "makes the task that fits."
            )


def _restore_loss(loss: MultiLabelLoss, checkpoint: dict[str, Any]) -> None:
    """Set the loss up with the checkpoint's training labels, if it has any."""
    loss.train_labels = None
    if stored := checkpoint.get("train_labels"):
        # Stored files of format 2 hold them beside the state dict, as the indices and pointers of CSR.
        shape = (len(stored[0][1]) - 1, len(checkpoint["label_names"]))
        matrices = [(np.ones(len(indices)), indices.cpu(), ends.cpu()) for indices, ends in stored]
        loss.setup(*(sparse.csr_array(matrix, shape=shape) for matrix in matrices))
    state = checkpoint["state_dict"]
    own = {key.removeprefix("loss."): value for key, value in state.items() if key.startswith("loss.")}
    loss.load_state_dict(own, strict=False)


def _pretrained_state(task: nn.Module, expected_checksum: float) -> dict[str, Tensor]:
    """The `frozen_state`, from where the run itself got it."""
    state: dict[str, Tensor] = {}
    for prefix, encoder in _encoders(task):
        if encoder.fixed_state():
            pretrained = type(encoder)(**describe(encoder)["init_args"])
            pretrained.setup([])
            pretrained.begin_training()
            state |= pretrained.fixed_state(prefix)
    if not np.isclose(_checksum(state), expected_checksum, rtol=1e-9):
        raise InputError(
            "This checkpoint leaves out the frozen weights, and the pretrained weights are not the ones that "
            "it was trained with. Use the run's best.ckpt, which holds them."
        )
    return state


def _checksum(state: dict[str, Tensor]) -> float:
    return sum(
        float(tensor.flatten()[:_CHECKSUM_ENTRIES].cpu().double().abs().sum()) for tensor in state.values()
    )


def _encoders(task: nn.Module) -> Iterator[tuple[str, Encoder]]:
    for name, module in task.named_modules():
        if isinstance(module, Encoder):
            yield f"{name}.", module
