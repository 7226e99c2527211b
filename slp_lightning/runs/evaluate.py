"""Scoring labelled rows with a finished model, for `validate`, `test` and the end of `fit`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
from lightning import Trainer
from lightning.pytorch.loggers import WandbLogger

from slp_lightning.callbacks.logging import HistoryRecorder
from slp_lightning.data.files import FileDataModule
from slp_lightning.data.formats import ReadOptions, Rows
from slp_lightning.data.formats.write import write_table
from slp_lightning.data.loader import with_model_labels
from slp_lightning.data.module import MultiLabelDataModule, Split, Splits, rows_hash
from slp_lightning.errors import InputError, survivable
from slp_lightning.evaluation.bootstrap import intervals
from slp_lightning.evaluation.cells import Cells
from slp_lightning.evaluation.scores import Scores
from slp_lightning.inference.model import FinishedModel
from slp_lightning.preprocessing.inputs import row_digests, short_digests
from slp_lightning.preprocessing.words import are_blank
from slp_lightning.reports.contents import Report, ReportOptions, gather_report
from slp_lightning.reports.page import render
from slp_lightning.runs.auto import FILE_MODULES
from slp_lightning.runs.config import Config, Layer, class_name, layer, merge
from slp_lightning.runs.estimate import add_estimate, as_used
from slp_lightning.runs.finish import new_label_notes
from slp_lightning.runs.folder import Detail, RunFolder, RunResult, command_line
from slp_lightning.runs.networks import score
from slp_lightning.runs.parser import RunParser, parsing_stored_config
from slp_lightning.runs.predict import predict
from slp_lightning.runs.trainer import is_rank_zero, make_trainer, run_folder
from slp_lightning.runs.wandb import closing_wandb
from slp_lightning.runtime.options import PredictOptions
from slp_lightning.utils.checkpoints import read_checkpoint
from slp_lightning.utils.files import guarding, write_json, write_text
from slp_lightning.utils.logging import quiet_libraries, silenced_log, stage
from slp_lightning.utils.options import split_options

_LABEL_GROUPS = ("data.head_min_rows", "data.medium_min_rows")
_TRAINING_ONLY = (
    "model",
    "preset",
    "selection",
    "thresholds",
    "threshold_folds",
    "ensemble",
    "rerank",
    "keep_rows",
)


def report(
    trainer: Trainer,
    model: FinishedModel,
    scores_by_split: dict[Split, Scores],
    rows_by_split: dict[Split, Rows],
    config: Config,
    folder: RunFolder,
    result: RunResult,
) -> None:
    """Compute the metrics, add them to `result`, and write them and the report to the folder and loggers."""
    out_of_fold, scores_by_split = folder.read_record().get("out_of_fold", False), dict(scores_by_split)
    for split, raw in scores_by_split.items():
        rows = rows_by_split[split]
        scores, unseen = as_used(model, raw, rows, config, out_of_fold and split == "val")
        scores_by_split[split] = scores
        with stage(f"Computing the {split} metrics"):
            metrics = model.metrics(scores, unseen)
            metrics |= intervals(scores, model.thresholds, model.calibration, model.label_groups)
        result.metrics.update({f"{split}/{key}": value for key, value in metrics.items()})
        scores.save(folder.scores(split), rows.ids, model.label_names, model.thresholds, model.companions)
        result.notes += _split_notes(scores, len(rows), split)
        if (overall := metrics.get("hierarchical_f1")) is not None:
            levels = (one for key, one in metrics.items() if re.fullmatch(r"level_\d+/micro_f1", key))
            shown = ", ".join("n/a" if one is None else f"{100 * one:.1f}" for one in levels)
            result.notes.append(
                f"Hierarchical F1 on {split}: {100 * overall:.1f}. By level, from the top: {shown}."
            )
    result.notes += new_label_notes(model)
    result.notes += dict.fromkeys(
        str(part.caveat) for part in model.scorer.modules() if getattr(part, "caveat", "")
    )
    result.group_sizes = {group: len(labels) for group, labels in model.label_groups.items()}
    add_estimate(result, model, scores_by_split, config, out_of_fold)

    said = {"notes": result.notes, "evidence": result.evidence, "estimate": result.estimate}
    folder.update_record({"label_groups": model.label_groups, **said})
    write_json(folder.metrics, result.metrics)
    result.files.update(metrics=folder.metrics, config=folder.config)
    if trainer.loggers:
        result.files["logs"] = folder.logs

    # The model and its metrics are safe by now, and nothing below may take them away.
    options = ReportOptions(**config["report"])
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    recorder = next((one for one in callbacks if isinstance(one, HistoryRecorder)), HistoryRecorder())
    contents = None
    if options.enabled:
        with survivable("Writing the report"), stage("Writing the report"):
            name, record = folder.path.resolve().name, folder.read_record()
            contents = gather_report(
                model,
                scores_by_split,
                rows_by_split,
                recorder,
                name,
                record,
                result.metrics,
                options.mistakes,
                command_line("thresholds", "--ckpt_path", str(folder.model))
                if "model" in result.files
                else "",
            )
            _write_report(contents, folder, result)
    defined = {key: value for key, value in result.metrics.items() if value is not None}
    covered = {f"{split}/covered_labels": result.covered_labels(split)[0] or 0 for split in scores_by_split}
    for logger in trainer.loggers:
        with survivable("Logging the results"), stage("Logging the results"):
            if isinstance(logger, WandbLogger):
                # Imported late, as it brings in W&B and matplotlib.
                from slp_lightning.reports.wandb import log_metrics, log_report

                run, step = logger.experiment, trainer.global_step
                log_metrics(run, step, defined | covered, recorder)
                # Lightning's `log_model` knows only the files of a ModelCheckpoint.
                if "model" in result.files and (options.upload_model or logger._log_model):
                    run.log_artifact(str(folder.model), f"model-{run.id}", "model", aliases=["best"])
                if contents:
                    log_report(run, step, contents, options.upload_rows)
            else:
                logger.log_metrics(defined, step=trainer.global_step)
            logger.finalize("success")


def _split_notes(scores: Scores, num_rows: int, split: Split) -> Iterator[str]:
    support = scores.targets.sum(axis=0)
    if absent := np.count_nonzero(support == 0):
        yield Detail(
            f"{absent:,} of {len(support):,} labels are on no {split} row, and are left out of its "
            "macro averages."
        )
    if scores.top_k and (cells := Cells(scores.logits, scores.targets, scores.mask)).truth.nnz:
        yield (
            f"Each {split} row lists only its {scores.top_k} best labels, which hold "
            f"{cells.hits.sum() / cells.truth.nnz:.1%} of the true ones. The others count as missed, and as "
            "ranked last."
        )
    if len(scores.logits) < num_rows:
        yield f"The trainer's limits let only {len(scores.logits)} {split} rows be scored."


def note_seen_rows(seen: np.ndarray, split: Split, result: RunResult) -> None:
    if seen.any():
        result.notes.append(
            f"The model, or one that it was started from, was trained on {seen.sum():,} of the {len(seen):,} "
            f"{split} rows, which flatters the {split} metrics."
        )


def _write_report(contents: Report, folder: RunFolder, result: RunResult) -> None:
    if contents.label_table:
        write_table(folder.label_table, *contents.label_table)
        result.files["labels"] = folder.label_table
    write_text(folder.report, render(contents))
    result.files["report"] = folder.report


@guarding()
@quiet_libraries()
def evaluate_checkpoint(
    split: Split,
    ckpt_path: str | Path,
    layers: Sequence[Layer] = (),
    options: Sequence[str] = (),
) -> RunResult:
    """Score a labelled split with a finished model, into a new run folder.

    The rows are those of `--data.val` or `--data.test`, or else the split that the model's own run used.
    """
    model = FinishedModel.load(ckpt_path)
    parser = _parse(split, model, layers, options)
    with run_folder(parser.config.run_dir) as folder, closing_wandb(folder):
        data, result = _make_data(parser, ckpt_path, model), RunResult()
        rows = with_model_labels(_labelled_rows(data, split, model, result), model.label_names, split)
        data.pin(split, rows)
        digests = row_digests(rows.inputs, rows.kind)
        seen = np.isin(short_digests(digests), model.seen_rows)
        if rows.kind == "text" and not (blank := are_blank(rows.inputs, [bool])).all():  # type: ignore[arg-type]
            # All blank texts have one digest, so they are taken for new rows where most of the others are.
            seen[blank] &= seen[~blank].mean() > 0.5
        note_seen_rows(seen, split, result)
        rows = replace(rows, repeats=seen)
        config = {**parser.full_config(), "ckpt_path": str(Path(ckpt_path).absolute())}
        if is_rank_zero():
            folder.start(config, {"data_hashes": {split: rows_hash(rows, digests)}})
        trainer = make_trainer(parser, folder, [])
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
) -> RunResult:
    """`predict` with a config, or with the options of a Trainer, which may have several devices."""
    stored = read_checkpoint(Path(ckpt_path), "model")["config"]["data"]
    config, has_file = _user_config("predict", "predict", layers, options)
    if not has_file:
        raise InputError("Name the rows to label with --data.predict FILE.")
    # Only its options for reading are used, which are the same for every kind of input.
    data = {"class_path": "TextFiles", "batch_size": stored["batch_size"]}
    parser = RunParser("predict", merge({"data": data}, config), options)
    files = parser.make("data")
    return predict(
        ckpt_path,
        files.predict,
        parser.config.output,
        reading=files,
        batch_size=files.batch_size,
        trainer=make_trainer(parser, None, []),
        **{one.name: parser.config[one.name] for one in fields(PredictOptions)},
    )


def rebuild_splits(model: FinishedModel, ckpt_path: Path) -> Splits:
    """The splits of the run that made a model, from its files as they are now."""
    with quiet_libraries():
        parser = RunParser("validate", {"data": _training_data(model.config)})
        data = _make_data(parser, ckpt_path, model)
    # The training has said all that there is to say about these files.
    with silenced_log():
        data.prepare_data()
        return data.splits


def _training_data(config: Config, *own_settings: object) -> Config:
    data = {key: value for key, value in config["data"].items() if key not in ("sampler", "epoch_like")}
    with parsing_stored_config(*own_settings):
        RunParser("validate", {"data": data})
    return data


def _make_data(parser: RunParser, ckpt_path: str | Path, model: FinishedModel) -> MultiLabelDataModule:
    data: MultiLabelDataModule = parser.make("data")
    data.inherited_rows, data.stored_hashes = model.inherited_rows, model.data_hashes
    if isinstance(data, FileDataModule) and data.keep_splits_of:
        # The model knows its own splits, so the run that it took them from may be gone.
        data.keep_splits_of = str(ckpt_path)
    return data


def _user_config(
    command: str, file_key: str, layers: Sequence[Layer], options: Sequence[str]
) -> tuple[Config, bool]:
    """The layered config without what only training uses, and whether it or the options name a file."""
    names = [option.name.replace(".init_args", "") for option in split_options(options)]
    if fixed := [name for name in names if name.partition(".")[0] in _TRAINING_ONLY or name in _LABEL_GROUPS]:
        commands = "`thresholds` or `fit`" if fixed[0].startswith("thresholds") else "`fit`"
        raise InputError(
            f"--{fixed[0]} has no effect on `{command}`: a finished model is fixed. Give it to {commands}."
        )
    if command == "test" and "data.val" in names:
        raise InputError("`test` does not read --data.val. Give the file as --data.test, or run `validate`.")
    config = {key: value for key, value in layer(layers).items() if key not in _TRAINING_ONLY}
    own_data: Config = config.get("data", {})
    has_file = own_data.get(file_key) is not None or f"data.{file_key}" in names
    if has_file and "class_path" in own_data and not class_name(own_data).endswith("Files"):
        # A benchmark takes no file, so only what is said of the file stays.
        of_the_file = (file_key, *(one.name for one in fields(ReadOptions)))
        config["data"] = {key: value for key, value in own_data.items() if key in of_the_file}
    return config, has_file


def _parse(split: Split, model: FinishedModel, layers: Sequence[Layer], options: Sequence[str]) -> RunParser:
    """Parse the user's settings over the little that comes from the checkpoint."""
    command = "validate" if split == "val" else "test"
    config, has_file = _user_config(command, split, layers, options)
    if has_file:
        # The training file's options are not repeated: the model's layout remembers what they settled.
        data = {
            "class_path": FILE_MODULES[model.scorer.kind],
            "batch_size": model.config["data"]["batch_size"],
        }
    elif not model.data_hashes and "class_path" not in config.get("data", {}):
        raise InputError(
            f"The model has no run, or no .private file beside it to find the run's rows by. "
            f"Name a file with --data.{split} FILE."
        )
    elif (data := _training_data(model.config, config, options)).get(split):
        # A file of its own needs none of the training file's options either.
        data = {key: data[key] for key in ("class_path", "batch_size", split, "image_root") if key in data}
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
