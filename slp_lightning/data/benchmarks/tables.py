"""Feature-table benchmarks under the cross-validation protocol of DELA."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np
from scipy import sparse

from slp_lightning.data.benchmarks.base import Benchmark
from slp_lightning.data.benchmarks.table_sets import TABLE_SETS, Source, TableName, remote
from slp_lightning.data.downloads import fetch
from slp_lightning.data.formats.arff import read_arff
from slp_lightning.data.formats.feature_checks import warn_about_copied_labels
from slp_lightning.data.formats.matlab import read_mat
from slp_lightning.data.formats.options import ReadOptions
from slp_lightning.data.formats.rows import Rows, row_numbers
from slp_lightning.data.module import Splits
from slp_lightning.errors import InputError, did_you_mean, some_of
from slp_lightning.inputs import FeatureTable


@dataclass(kw_only=True, eq=False)
class TableBenchmark(Benchmark):
    """One fold of a public feature table. The official parts are pooled, and no row or label is removed."""

    kind = "table"

    name: TableName = "corel5k"
    """The data set."""
    fold: int = 0
    """The fold that is tested on, from 0."""
    folds: int = 10
    """The number of folds."""
    split_seed: int = 0
    """The seed of the hold-out and the folds, which does not change with the training seed."""
    batch_size: int = 128
    """The global batch, shared out over the devices."""

    def prepare_data(self) -> None:
        source = self._source()
        if source.downloadable:
            for file in source.files:
                fetch(remote(file), self.path(file), allowed=self.download)

    def read_splits(self) -> Splits:
        # Imported late, as it brings in scikit-learn.
        from slp_lightning.data.folds import cross_validation

        source, published = self._source(), TABLE_SETS[self.name]
        paths = [self.path(part) for part in source.parts]
        options = ReadOptions(label_columns=source.label_columns)
        rows = _pool(
            {path: (read_mat if path.suffix == ".mat" else read_arff)(path, options) for path in paths}
        )
        if published.reduced:
            rows = replace(rows, inputs=_commonest_features(_table(rows), published.features))
        warn_about_copied_labels(rows)
        sizes = {
            "rows": (len(rows), published.rows),
            "features": (len(_table(rows).names), published.features),
            "labels": (len(rows.label_names), published.labels),
        }
        caveats = self.check_sizes(self.name, paths[0].parent, sizes)
        train, val, test = map(rows.take, cross_validation(len(rows), self.fold, self.folds, self.split_seed))
        return Splits(train, val, test, [*caveats, source.caveat] if source.caveat else caveats)

    def _source(self) -> Source:
        """The first form of the data set that is on disk, or else one that can be downloaded."""
        if self.name not in TABLE_SETS:
            raise InputError(
                f"There is no table benchmark {self.name!r}.{did_you_mean(self.name, TABLE_SETS)} "
                f"Choose from {some_of(TABLE_SETS, limit=len(TABLE_SETS))}."
            )
        table_set = TABLE_SETS[self.name]
        present = [source for source in table_set.sources if all(self.path(f).exists() for f in source.files)]
        if usable := present or [source for source in table_set.sources if source.downloadable]:
            return usable[0]
        forms = "\n".join(f"  {' and '.join(source.files)}" for source in table_set.sources)
        raise InputError(
            f"{self.name} is not in {self.path()}, and cannot be downloaded. Get {table_set.origin}, and put "
            f"the data in that folder as one of:\n{forms}\n"
            "ARFF needs its XML file beside it. A .mat file holds X_train, Y_train, X_test and Y_test."
        )


def _table(rows: Rows) -> FeatureTable:
    return cast("FeatureTable", rows.inputs)


def _pool(parts: dict[Path, Rows]) -> Rows:
    """The rows of all parts, in order and numbered afresh."""
    (first_path, first), *others = parts.items()
    for path, rows in parts.items():
        if rows.kind != "table" or _columns(rows) != _columns(first):
            raise InputError(
                f"{path} does not have the published columns, or not those of {first_path.name}."
            )
    if not others:
        return first

    blocks = [_table(rows).values for rows in parts.values()]
    if any(map(sparse.issparse, blocks)):
        values = sparse.vstack([sparse.csr_array(block) for block in blocks], format="csr")
    else:
        values = np.vstack(blocks)
    unknown = sparse.vstack(
        [
            sparse.csr_array(rows.targets.shape, dtype=bool) if rows.unknown is None else rows.unknown
            for rows in parts.values()
        ],
        format="csr",
    )
    return replace(
        first,
        inputs=replace(_table(first), values=values),
        ids=row_numbers(values.shape[0]),
        targets=sparse.vstack([rows.targets for rows in parts.values()], format="csr"),
        unknown=unknown if unknown.nnz else None,
    )


def _columns(rows: Rows) -> tuple[list[str], dict[str, list[str]], list[str]]:
    return _table(rows).names, _table(rows).categories, rows.label_names


def _commonest_features(table: FeatureTable, count: int) -> FeatureTable:
    """The `count` terms that occur in most documents, in the file's order."""
    documents = (table.values != 0).sum(axis=0)
    kept = np.sort(np.argsort(-documents, kind="stable")[:count])
    return replace(table, values=table.values[:, kept], names=[table.names[column] for column in kept])
