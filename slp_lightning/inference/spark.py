"""Labelling on Spark, which does all the scheduling and retrying.

The executors get the model with today's `slp_runtime`, so they need neither torch nor this package.
"""

# Spark pickles inner functions with their annotations, which must not bring this package along.
from __future__ import annotations

import hashlib
import logging
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import pyarrow as pa

from slp_lightning.data.formats.options import given_options
from slp_lightning.errors import InputError
from slp_lightning.inference.batch import Labeller, Sources
from slp_lightning.inference.standalone import PACKAGE, write_package
from slp_lightning.runtime.model import ARRAYS, DESCRIPTION, Model, is_export

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import DataFrame, SparkSession

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_MODEL_FILES = (DESCRIPTION, ARRAYS, "model.onnx", "runtime-*.onnx")


def predict_spark(frame: DataFrame, ckpt_path: str | Path, **options: Any) -> DataFrame:
    """A Spark DataFrame with its labels: all its own columns, and then those that `predict` writes.

    Args:
        frame: Has the columns that the model was trained on. Images are bytes, or paths on the executors.
        ckpt_path: A folder from `export`, or a run's best.ckpt, which is exported first.
        options: `scores`, `top_k`, `min_probability`, `review_above`, `explain` and `batch_size`.
    """
    from pyspark.sql.pandas.types import from_arrow_schema

    context, folder = frame.sparkSession.sparkContext, Path(ckpt_path).expanduser()
    if not is_export(folder):
        folder = _exported(folder, _own_folder([folder]))
    labeller, names = Labeller(Model(folder), reading=None, keep_columns=None, **options), frame.columns
    # A blank row shows the schema, and a missing column before any task starts. An image cannot be blank.
    blank: list[Any] = [] if labeller.predictor.kind == "image" else [{}]
    no_rows = frame.sparkSession.createDataFrame([], frame.schema).limit(0).toArrow()
    (example,) = labeller.label_arrow(pa.RecordBatch.from_pylist(blank, no_rows.schema))
    schema = from_arrow_schema(example.schema)
    for field, own in zip(schema, frame.schema, strict=False):
        field.dataType = own.dataType
    make_labeller = _shipped(context, folder, options)

    def label(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        labeller = make_labeller()
        for batch in filter(len, batches):
            yield from labeller.label_arrow(batch.rename_columns(names))

    # Spark would take a dot in a column's name for a path into a struct.
    return frame.toDF(*map(str, range(len(names)))).mapInArrow(label, schema)


def label_on_spark(master: str, ckpt_path: Path, source: str, output: str | Path, options: Any) -> list[str]:
    """`predict --spark`: a task for each file, with the reader and the writer of plain `predict`.

    A file appears whole or not at all, so a task that is run again loses and repeats no row.
    """
    with TemporaryDirectory() as scratch:
        folder = ckpt_path if is_export(ckpt_path) else _exported(ckpt_path, Path(scratch))
        labeller = Labeller(Model(folder), **options)
        plan = labeller.plan(source, output)
        jobs = [
            (to.absolute(), {name: path.absolute() for name, path in of.items()}) for to, of in plan.items()
        ]
        if len(plan) == 1:
            log.warning("Spark gives each file to one core. Split this one, or use `predict_spark`.")
        reading = given_options(labeller.reading)
        if root := reading.get("image_root"):
            reading["image_root"] = str(Path(root).expanduser().absolute())
        with session(master) as spark:
            task = _file_task(_shipped(spark.sparkContext, folder, options | {"reading": reading}))
            try:
                results = spark.sparkContext.parallelize(jobs, len(jobs)).map(task).collect()
            finally:
                # A killed executor leaves its draft behind.
                for parent in {target.parent for target in plan}:
                    for draft in parent.glob(".*.part"):
                        if draft.with_name(draft.name[1:].rsplit(".", 2)[0]) in plan:
                            draft.unlink(missing_ok=True)
    for target, (counts, warnings, _) in zip(plan, results, strict=True):
        labeller.counts.update(counts)
        for warning in warnings:
            log.warning(warning)
        if counts and not target.exists():
            raise InputError(f"{target} was written on an executor's own disk. Name a folder that all share.")
        labeller.written |= {target} if counts else set()
    if errors := [error for _, _, error in results if error]:
        raise InputError(f"{len(errors):,} of {len(plan):,} files could not be labelled. {errors[0]}")
    return labeller.summary(source, output)


@contextmanager
def session(master: str) -> Iterator[SparkSession]:
    """The running session, or else a new one for this block. On one machine it listens on loopback only."""
    try:
        from py4j.protocol import Py4JError
        from pyspark.errors import PySparkException
        from pyspark.sql import SparkSession
    except ImportError as error:
        raise InputError(f"--spark needs an extra: pip install 'slp-lightning[spark]' ({error})") from None
    if running := SparkSession.getActiveSession():
        yield running
        return
    builder = SparkSession.builder.master(master).appName("slp-lightning").config("spark.ui.enabled", False)
    variables = {}
    if master.startswith("local"):
        builder.config(map={"spark.driver.host": _LOOPBACK, "spark.driver.bindAddress": _LOOPBACK})
        variables = {"SPARK_LOCAL_IP": _LOOPBACK, "PYSPARK_PYTHON": sys.executable}
    try:
        with patch.dict(os.environ, variables):
            spark = builder.getOrCreate()
    except (PySparkException, Py4JError) as error:
        raise InputError(
            f"Spark did not start with --spark {master}: {_cause(error)} It needs Java 17 or later, and a "
            "master such as 'local[2]' or spark://host:7077."
        ) from None
    with spark:
        try:
            yield spark
        except (PySparkException, Py4JError) as error:
            raise InputError(f"Spark gave up: {_cause(error)}") from None


def _cause(error: Exception) -> str:
    """The last line of a message that is no part of a traceback."""
    lines = [line for line in str(error).splitlines() if re.search(r"(Error|Exception): ", line)]
    return (lines or [str(error)])[-1].strip(": ").rstrip(".") + "."


def _exported(ckpt_path: Path, folder: Path) -> Path:
    from slp_lightning.inference.export import export

    for note in () if is_export(folder) else export(ckpt_path, folder).notes:
        log.warning(note)
    return folder


def _own_folder(files: list[Path]) -> Path:
    """A place for what is made of these files, as they are now. Spark removes it when the session ends."""
    from pyspark import SparkFiles

    state = [(one.resolve(), one.stat().st_mtime_ns, one.stat().st_size) for one in files if one.exists()]
    return Path(SparkFiles.getRootDirectory(), "slp", hashlib.sha256(repr(state).encode()).hexdigest()[:16])


def _shipped(context: SparkContext, folder: Path, options: dict[str, Any]) -> Callable[[], Labeller]:
    """Send an export to the executors, once a session. The result makes a `Labeller` there."""
    # Only the model's own files, as the folder may be a project's.
    files = [file for name in _MODEL_FILES for file in sorted(folder.glob(name))]
    name = (draft := _own_folder(files)).name
    if not draft.with_suffix(".zip").exists():
        write_package(draft)
        for file in files:
            shutil.copy(file, draft)
        context.addArchive(f"{Path(shutil.make_archive(str(draft), 'zip', draft)).as_uri()}#{name}")
        shutil.rmtree(draft)

    # Spark sends an inner function's code, and so it must name no class or function of this package.
    def make_labeller() -> Labeller:
        from pyspark import SparkFiles

        if (unpacked := SparkFiles.get(name)) not in sys.path:
            sys.path.insert(0, unpacked)
        batch = import_module(f"{PACKAGE}.inference.batch")
        reading = batch.ReadOptions(**options.get("reading", {}))
        return batch.Labeller(batch.loaded_once(unpacked), **options | {"reading": reading})

    return make_labeller


def _file_task(make_labeller: Callable[[], Labeller]) -> Callable[[Any], tuple[Any, list[str], str]]:
    def label(job: tuple[Path, Sources]) -> tuple[Any, list[str], str]:
        """The counts, the warnings and the error. A bad file is not raised, as Spark would try it again."""
        labeller, logger, held = make_labeller(), logging.getLogger(PACKAGE), BufferingHandler(sys.maxsize)
        logger.addHandler(held)
        try:
            labeller.label_files(job[1], job[0])
            return labeller.counts, [record.getMessage() for record in held.buffer], ""
        except import_module(PACKAGE).InputError as error:
            return {}, [], str(error)
        finally:
            logger.removeHandler(held)

    return label
