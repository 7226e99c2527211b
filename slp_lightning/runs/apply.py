"""Using a finished model: `validate`, `test` and `predict`."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from slp_lightning.callbacks.prediction_file import PredictionFile
from slp_lightning.data.batches import with_model_labels
from slp_lightning.data.files import FileDataModule
from slp_lightning.data.formats import Rows
from slp_lightning.data.formats.predictions import PredictionWriter
from slp_lightning.data.module import MultiLabelDataModule, Split, rows_hash
from slp_lightning.digests import row_digests, short_digests
from slp_lightning.errors import InputError
from slp_lightning.finished import FinishedModel
from slp_lightning.models.parts import require_own_class
from slp_lightning.overwrites import guarding, require_writable
from slp_lightning.predictor import Decider
from slp_lightning.runs.auto import FILE_MODULES
from slp_lightning.runs.folder import RunResult
from slp_lightning.runs.layers import Config, Layer, class_name, layer, merge
from slp_lightning.runs.parsing import RunParser
from slp_lightning.runs.quiet import quiet_libraries
from slp_lightning.runs.reporting import note_seen_rows, report
from slp_lightning.runs.tracking import closing_wandb
from slp_lightning.runs.trainers import is_rank_zero, make_trainer, run_folder
from slp_lightning.runs.training import score
from slp_lightning.tasks import ScoringTask

_TRAINING_ONLY = ("model", "preset", "selection", "thresholds", "threshold_folds", "ensemble", "rerank")


@guarding()
@quiet_libraries()
def evaluate_checkpoint(
    split: Split,
    ckpt_path: str | Path,
    layers: Sequence[Layer] = (),
    options: Sequence[str] = (),
    trust_checkpoint: bool = False,
) -> RunResult:
    """Score a labelled split with a finished model, into a new run folder.

    The rows are those of `--data.val` or `--data.test`, or else the split that the model's own run used.
    """
    model = FinishedModel.load(ckpt_path, trust_checkpoint)
    command = "validate" if split == "val" else "test"
    parser = _parse(command, split, model, layers, options, trust_checkpoint)
    with run_folder(parser.config.run_dir) as folder, closing_wandb(folder):
        data: MultiLabelDataModule = parser.make("data")
        data.inherited_rows, result = model.inherited_rows, RunResult()
        if isinstance(data, FileDataModule) and data.keep_splits_of:
            # The model knows its own splits, so the run that it took them from may be gone.
            data.keep_splits_of = str(ckpt_path)
        rows = with_model_labels(_labelled_rows(data, split, model, result), model.label_names, split)
        data.pin(split, rows)
        digests = row_digests(rows.inputs, rows.kind)
        note_seen_rows(np.isin(short_digests(digests), model.seen_rows), split, result)
        trainer = make_trainer(parser, folder, [])
        config = {**parser.full_config(), "ckpt_path": str(Path(ckpt_path).absolute())}
        if is_rank_zero():
            folder.write_config(config)
            folder.update_record({"data_hashes": {split: rows_hash(rows, digests)}})
            for logger in trainer.loggers:
                logger.log_hyperparams(config)
        scores = score(trainer, model.scorer, data, split, model.top_k)
        if is_rank_zero():
            report(trainer, model, {split: scores} if scores else {}, {split: rows}, config, folder, result)
        return result


@guarding()
@quiet_libraries()
def predict_file(
    ckpt_path: str | Path,
    layers: Sequence[Layer] = (),
    options: Sequence[str] = (),
    trust_checkpoint: bool = False,
) -> RunResult:
    """Label the rows of `--data.predict`, a batch at a time, into `--output`."""
    model = FinishedModel.load(ckpt_path, trust_checkpoint)
    parser = _parse("predict", "predict", model, layers, options, trust_checkpoint)
    settings, data = parser.config, parser.make("data")
    output = Path(settings.output).expanduser()
    require_writable(output)
    keep = settings.keep_columns
    keep = [name.strip() for name in keep.split(",")] if isinstance(keep, str) else keep

    decider = Decider(model, settings.min_probability, settings.review_above, settings.explain)
    writer = PredictionWriter(
        output,
        model.label_names,
        scores=settings.scores,
        top_k=settings.top_k,
        listed=model.top_k,
        added=decider.added_names,
    )
    file = PredictionFile(model, writer, decider)
    trainer = make_trainer(parser, None, [file] if is_rank_zero() else [])
    with writer if is_rank_zero() else nullcontext():
        batches = data.prediction_batches(model.scorer, trainer, model.layout, keep)
        trainer.predict(ScoringTask(model.scorer), batches, return_predictions=False)
    return RunResult(
        files={"predictions": output}, notes=[f"Labelled {file.rows:,} rows.", *file.decider.notes()]
    )


def _parse(
    command: str,
    file_key: str,
    model: FinishedModel,
    layers: Sequence[Layer],
    options: Sequence[str],
    trusted: bool,
) -> RunParser:
    """Parse the user's settings over the little that comes from the checkpoint."""
    if fixed := [
        option for option in options if option[2:].replace("=", ".").split(".")[0] in _TRAINING_ONLY
    ]:
        commands = "`thresholds` or `fit`" if fixed[0].startswith("--thresholds") else "`fit`"
        raise InputError(
            f"{fixed[0]} has no effect on `{command}`: a finished model is fixed. Give it to {commands}."
        )
    config = {key: value for key, value in layer(layers).items() if key not in _TRAINING_ONLY}
    own_data: Config = config.get("data", {})
    named = (f"--data.{file_key}", f"--data.init_args.{file_key}")
    has_file = own_data.get(file_key) is not None or any(
        option.partition("=")[0] in named for option in options
    )

    trained_on = {
        key: value for key, value in model.config["data"].items() if key not in ("sampler", "epoch_like")
    }
    if has_file:
        # The training file's options are not repeated: the model's layout remembers what they settled.
        data = {"class_path": FILE_MODULES[model.scorer.kind], "batch_size": trained_on["batch_size"]}
        if "class_path" in own_data and not class_name(own_data).endswith("Files"):
            del config["data"]
    elif command == "predict":
        raise InputError("Name the rows to label with --data.predict FILE.")
    elif not model.data_hashes and "class_path" not in own_data:
        raise InputError(
            f"The model has no run whose rows could be used. Name a file with --data.{file_key} FILE."
        )
    else:
        require_own_class(trained_on["class_path"], trusted)
        data = trained_on
        # A file of its own needs none of the training file's options either.
        if data.get(file_key):
            data = {
                key: data[key] for key in ("class_path", "batch_size", file_key, "image_root") if key in data
            }
    return RunParser(command, merge({"data": data}, config), options)


def _labelled_rows(data: MultiLabelDataModule, split: Split, model: FinishedModel, result: RunResult) -> Rows:
    if data.kind != model.scorer.kind:
        raise InputError(
            f"The model takes {model.scorer.kind} data, but {type(data).__name__} holds {data.kind}."
        )
    name_a_file = f"Name a labelled file with --data.{split} FILE."
    if isinstance(data, FileDataModule) and (path := getattr(data, split)) is not None:
        return data.read(path, model.layout)
    try:
        data.prepare_data()
        splits = data.splits
    except InputError as error:
        raise InputError(
            f"The run's own {split} rows cannot be read again. {name_a_file}\n{error}"
        ) from error
    if split not in splits.present():
        raise InputError(f"The model's run had no {split} rows. {name_a_file}")
    if isinstance(data, FileDataModule) and splits.hashes[split] != model.data_hashes.get(split):
        raise InputError(
            f"{data.train} or its split has changed since training, so its {split} part may hold rows that "
            f"the model was trained on. {name_a_file}"
        )
    if (
        split == "val"
        and (model.config.get("threshold_folds") or model.config.get("model", True) is None)
        and splits.among("val", model.trained_rows).all()
    ):
        raise InputError(
            "With --threshold_folds or no network, the model was trained on its validation rows too. Its "
            "out-of-fold scores are in its run's val_scores.npz, and their metrics in metrics.json. "
            f"{name_a_file}"
        )
    result.notes += splits.caveats
    return splits.present()[split]
