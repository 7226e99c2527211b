"""The commands that use a finished model. Each imports torch only once its options are known to be right."""

import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

# A class can be given by its short name only once it has been imported.
import slp_lightning.evaluation.balanced_f1  # noqa: F401
from slp_lightning.cli.output import show_diff, show_result, show_run
from slp_lightning.cli.training import finished_model
from slp_lightning.data.formats import ReadOptions
from slp_lightning.errors import InputError
from slp_lightning.evaluation.thresholds import ThresholdRule
from slp_lightning.runs.folder import RunResult
from slp_lightning.runs.predict import load_predictor
from slp_lightning.runs.predict import predict as predict_without_trainer
from slp_lightning.runtime.model import is_export
from slp_lightning.runtime.options import PredictOptions, ServeOptions
from slp_lightning.utils.class_paths import is_trusted
from slp_lightning.utils.logging import launcher_rank

# Set by torchrun, SLURM, LSF and MPI, whose processes have to share the rows.
_LAUNCHER_VARIABLES = ("WORLD_SIZE", "SLURM_NTASKS", "JSM_NAMESPACE_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_FEW_ROWS = 100


def predict(
    *,
    ckpt_path: Path | None = None,
    data_predict: str | None = None,
    output: str | None = None,
    columns: PredictOptions,
    spark: str | None = None,
    config: Sequence[str] = (),
    data_batch_size: int | None = None,
    data: ReadOptions,
    options: list[str],
) -> None:
    """Label new rows with a finished model.

    Args:
        ckpt_path: A run's best.ckpt, or a folder from `export`.
        data_predict: The rows to label: a file, a folder of files, or a glob in quotes.
        output: A .csv, .tsv, .jsonl or .parquet file. Default: predictions.csv. A folder, such as tags/,
            gets a file for each input file.
        spark: Share the files out over a Spark cluster with this master, such as 'local[2]'.
        config: Files of settings. Lightning's options work too: --trainer.devices 4 uses four GPUs.
        data_batch_size: How many rows are scored at once.
        data: How to read the rows, where that differs from training.
    """
    ckpt_path = finished_model("predict", ckpt_path, config, options)
    # Only what was given, so that a config file can set the rest.
    given = {name: value for name, value in vars(columns).items() if value != getattr(PredictOptions, name)}
    given |= {} if output is None else {"output": output}
    if spark or is_export(ckpt_path):
        if config or options:
            raise InputError(
                f"{(options or ['--config'])[0]} cannot be used with an export or with --spark, which have "
                "no Trainer. `predict --help` lists the options."
            )
        if launcher_rank():
            return
    elif config or options or any(name in os.environ for name in _LAUNCHER_VARIABLES):
        from slp_lightning.runs.evaluate import predict_file

        rows = vars(data) | {"predict": data_predict, "batch_size": data_batch_size}
        given["data"] = {name: value for name, value in rows.items() if value is not None}
        show_run(predict_file(ckpt_path, [*config, given], options))
        return
    if data_predict is None:
        raise InputError("Name the rows to label with --data.predict FILE.")
    given |= {"reading": data, "batch_size": data_batch_size, "spark": spark}
    # One device needs no Trainer, which saves importing Lightning.
    show_result(predict_without_trainer(ckpt_path, data_predict, **given))


def serve(*, ckpt_path: Path, settings: ServeOptions) -> None:
    """Answer requests for labels over HTTP, until the process is interrupted.

    Args:
        ckpt_path: A run's best.ckpt, or a folder from `export`.
    """
    from slp_lightning.runtime.server import run_server

    # Other workers' processes do not inherit the trust.
    run_server(partial(load_predictor, trust_checkpoint=is_trusted.get()), ckpt_path, settings)


def thresholds(
    *, ckpt_path: Path, output: Path, thresholds: ThresholdRule, scores_from: Path | None = None
) -> None:
    """Fit another rule on a run's held-out scores, and write the model with those thresholds.

    Args:
        ckpt_path: A run's best.ckpt.
        output: The new checkpoint.
        thresholds: The rule, as in --thresholds OverallPrecision --thresholds.precision 0.9.
        scores_from: The run whose val_scores.npz to use. Default: the checkpoint's folder.
    """
    from slp_lightning.tools.thresholds import refit_thresholds

    show_result(refit_thresholds(ckpt_path, output, thresholds, scores_from=scores_from))


def audit(
    *,
    run_dir: Path,
    data_predict: str | None = None,
    output: Path | None = None,
    top: int = 1000,
    data: ReadOptions,
) -> None:
    """List a run's training labels that are probably wrong or missing, or else the rows to label next.

    Args:
        run_dir: The folder of a finished fit.
        data_predict: Rows that have no labels yet. With it, those most worth labelling are listed.
        output: A .csv file. Default: suspects.csv, or to_label.csv.
        top: The most lines to write.
        data: How to read those rows, where that differs from training.
    """
    from slp_lightning.tools.audit import audit

    show_result(audit(run_dir, data_predict, output, top=top, reading=data))


def diff(
    old: Path,
    new: Path,
    *,
    data_test: str,
    fail_if_worse: bool = False,
    output: Path | None = None,
    json: bool = False,
    data: ReadOptions,
) -> int:
    """Compare two finished models on the rows that neither has seen.

    Args:
        old: A run's folder, or its best.ckpt.
        new: The same for the model that may replace it.
        data_test: Labelled rows.
        fail_if_worse: Exit with status 1 if micro-F1, macro-F1 or mAP has fallen beyond chance.
        output: A .csv file for all the rows whose labels have changed.
        json: Print everything as one JSON object.
        data: How to read the rows, where that differs from training.
    """
    from slp_lightning.tools.diff import diff_models

    found = diff_models(old, new, data_test, reading=data, output=output)
    show_diff(found, output, as_json=json)
    if found.rows < _FEW_ROWS:
        print(f"Only {found.rows} row(s) were compared, which can hide a large change.", file=sys.stderr)
    if fail_if_worse and found.worse:
        print(f"The new model is worse in {', '.join(found.worse)}.", file=sys.stderr)
        return 1
    return 0


def export(*, ckpt_path: Path, output: Path) -> None:
    """Write a finished model as a folder that works without torch.

    Args:
        ckpt_path: A run's best.ckpt.
        output: The folder to write to.
    """
    from slp_lightning.inference.export import export

    show_result(RunResult(**export(ckpt_path, output)._asdict()))
