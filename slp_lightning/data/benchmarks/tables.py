"""The feature tables of the DELA paper, and five small ones, under that paper's cross-validation."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, cast

import numpy as np

from slp_lightning.data.benchmarks.base import Benchmark
from slp_lightning.data.benchmarks.download import Remote, fetch
from slp_lightning.data.formats.checks import warn_about_copied_labels
from slp_lightning.data.formats.options import ReadOptions
from slp_lightning.data.formats.read import read_whole
from slp_lightning.data.formats.rows import Rows, row_numbers
from slp_lightning.data.formats.sources import identify
from slp_lightning.data.module import Splits
from slp_lightning.data.new_labels import joined
from slp_lightning.errors import InputError, did_you_mean, some_of
from slp_lightning.preprocessing.inputs import FeatureTable
from slp_lightning.utils.splitter import Splitter

TableName: TypeAlias = Literal[
    "corel5k", "rcv1_s1", "corel16k_s1", "delicious", "iaprtc12", "espgame", "mirflickr", "tmc2007",
    "mediamill", "bookmarks", "emotions", "yeast", "flags", "enron", "tmc2007_500",
]  # fmt: skip

MULAN = "https://raw.githubusercontent.com/tsoumakas/mulan/43f6389095ad71984264db4387a8074b22bc7d4a/data/multi-label"
MULAN_RAR = "the RAR archive at http://mulan.sourceforge.net/datasets.html"
LEAR = "the dense SIFT features at http://lear.inrialpes.fr/people/guillaumin/data.php"
SHA256 = {
    "Corel5k.xml": "54ef6a6ccb7ca9b77524052b34b306d5d501661a5609b9d1cc7085b2b597679d",
    "Corel5k-train-sparse.arff": "19eb253c447144bea74ffa86b4731a56022addae2ba7d0aab72ad07fdc02e9b3",
    "Corel5k-test-sparse.arff": "e8f8e9cd052c43ba7bdfdf99d242f461fc8c2a03163466d921e576887b51d8a7",
    "delicious.xml": "4e0c0f93c7d86a39b9fca4aaefaa00e9428f2c80277732dfbf03ca48e2c14da2",
    "delicious-train.arff": "030186cdb542ebdd32052fcdbb1ebe30115b3a22518c1b4b198c45eb827aebe1",
    "delicious-test.arff": "2dfb01723a819914b0ca83361177ed413ce3f2169851d9f228d4692915d63944",
    "emotions.xml": "dbce8e6ccbbb2fcbfd9e9edbb230d7ed12692c6e13f59fdbc0161fa9b6cf2dc0",
    "emotions-train.arff": "bbe704106c79bb8fb99c1d1d2e9bde081d6a2daeb01f100862f11fd91a3c1f98",
    "emotions-test.arff": "f13d4b746b7b5c8eb484bd751d6ac463d4560dff998a93516a5c1fe35daf6c8f",
    "enron.xml": "ed40c92d7f613eed51714912cab10dddc4ce456262137d8fef230d44c7f4457b",
    "enron-train.arff": "2988cefc1cdf7a8004a20ef84615cc8fa1b5d7434c16687283b41454e2d9d194",
    "enron-test.arff": "2f3aad54a8f54caaab4ab01246fe9dd385ba944a2633028f52747b57eac5474e",
    "flags.xml": "7c9ed21a91b716b91f811323e20ee5a260ea2da62a5edcfeb1b91ec855a48f17",
    "flags-train.arff": "1861cdab7f8baf1aef6fb6198f304465ddfd99b7f9a435337c604119522df3c5",
    "flags-test.arff": "09f6136fae47dcc2f0f491efd6401a11072cbfb0bfbb2666c63b35bb06aeeb16",
    "tmc2007-500.xml": "cb6a67c8ae72fd9b47d89f77aa5b7f6cafb4ba9c20b1124c65a95a3f2caec38d",
    "tmc2007-500-train.arff": "edfe7b7615c6f80e54c92a214437610d1ae36560c5cc6c4253b51c434d258273",
    "tmc2007-500-test.arff": "b24f9c3f1eba77c9da0bbaff093ba41d331b7351be0167a8e1e3852c62e25e38",
    "yeast.xml": "c3056cc26444b5158b1588d1b73bec9c45429e10f0957ad085903423cb81f247",
    "yeast-train.arff": "e759dc991ff54694a4ff9c4314f3be0d6fd2b1994a4b563f57e416394c6aebbd",
    "yeast-test.arff": "4aaac102bff9669a765bf0b378602e5cc8c3b181048282e2f003117b496d552a",
}
_BINARY = "This copy of {} has binary features, not the DELA paper's term weights, so the two do not compare."
_FEWER = "{} has 500 features where the DELA paper has 981, so results cannot be compared with its own."
_NO_RESULT = "The DELA paper has no result on {} to compare with."


@dataclass(frozen=True)
class TableSet:
    """A data set's published sizes, and its files.

    Attributes:
        forms: The files of each form that it comes in, relative to the root. Earlier forms are preferred.
        origin: Where the user finds it. Without one, its first form is downloaded from Mulan's repository.
        reduced: Whether only the `features` columns that are non-zero on most rows are kept.
        label_columns: The labels, where no file declares them.
        caveat: Why results on its last form cannot be compared with the DELA paper's. `{}` is its name.
    """

    rows: int
    features: int
    labels: int
    forms: list[list[str]]
    origin: str | None = None
    reduced: bool = False
    label_columns: str | None = None
    caveat: str = ""


def _remote(file: str) -> Remote:
    """The address of a file under `mulan/`."""
    digest = SHA256.get(file.rpartition("/")[2])
    return Remote(f"{MULAN}/{file.removeprefix('mulan/')}", digest and f"sha256:{digest}")


def _mulan(stem: str, *endings: str) -> list[str]:
    return [f"mulan/{stem}.xml", *(f"mulan/{stem}{ending}.arff" for ending in endings or ("-train", "-test"))]


def _supplied(name: str) -> list[list[str]]:
    stem = f"mulan/{name}/{name}"
    return [[f"{stem}-train.arff", f"{stem}-test.arff"], [f"{stem}.arff"]]


def _lear(name: str) -> list[list[str]]:
    return [[f"mat/{name}.mat"], *_supplied(name)]


TABLE_SETS: dict[str, TableSet] = {
    "corel5k": TableSet(5000, 499, 374, [_mulan("corel5k/Corel5k", "-train-sparse", "-test-sparse")]),
    "rcv1_s1": TableSet(
        6000,
        944,
        101,
        [*_supplied("rcv1subset1"), ["mat/rcv1subset1_top944.mat"]],
        MULAN_RAR,
        reduced=True,
        caveat=_BINARY,
    ),
    "corel16k_s1": TableSet(13766, 500, 153, [_mulan("corel16k/Corel16k001", ""), ["mat/Corel16k001.mat"]]),
    "delicious": TableSet(16105, 500, 983, [_mulan("delicious/delicious")]),
    "iaprtc12": TableSet(19627, 1000, 291, _lear("iaprtc12"), LEAR),
    "espgame": TableSet(20770, 1000, 268, _lear("espgame"), LEAR),
    "mirflickr": TableSet(25000, 1000, 38, _lear("mirflickr"), LEAR),
    "tmc2007": TableSet(
        28596, 981, 22, [["mulan/tmc2007/tmc2007.arff"]], reduced=True, label_columns="class[0-9][0-9]"
    ),
    "mediamill": TableSet(43907, 120, 101, _supplied("mediamill"), MULAN_RAR),
    "bookmarks": TableSet(87856, 2150, 208, [_mulan("bookmarks/bookmarks", "")]),
    "emotions": TableSet(593, 72, 6, [_mulan("emotions/emotions")], caveat=_NO_RESULT),
    "yeast": TableSet(2417, 103, 14, [_mulan("yeast/yeast")], caveat=_NO_RESULT),
    "flags": TableSet(194, 19, 7, [_mulan("flags/flags")], caveat=_NO_RESULT),
    "enron": TableSet(1702, 1001, 53, [_mulan("enron/enron")], caveat=_NO_RESULT),
    "tmc2007_500": TableSet(28596, 500, 22, [_mulan("tmc2007/tmc2007-500")], caveat=_FEWER),
}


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
        fetch({self.path(file): _remote(file) for file in self._files()}, allowed=self.download)

    def read_splits(self) -> Splits:
        paths, published = list(map(self.path, self._files())), TABLE_SETS[self.name]
        options = ReadOptions(label_columns=published.label_columns)
        rows, *later = (read_whole(identify(path, options)) for path in paths if path.suffix != ".xml")
        for part in later:
            rows = joined(rows, part.with_labels(rows.label_names), "later")
            rows = replace(rows, ids=row_numbers(len(rows)))
        if published.reduced:
            rows = replace(rows, inputs=_commonest_features(_table(rows), published.features))
        warn_about_copied_labels(rows)
        sizes = {
            "rows": (len(rows), published.rows),
            "features": (len(_table(rows).names), published.features),
            "labels": (len(rows.label_names), published.labels),
        }
        caveats = self.check_sizes(self.name, paths[0].parent, sizes)
        if published.caveat and self._files() == published.forms[-1]:
            caveats.append(published.caveat.format(self.name))
        parts = Splitter(len(rows), rows.groups, self.split_seed).cross_validation(self.fold, self.folds)
        train, val, test = map(rows.take, parts)
        return Splits(train, val, test, caveats)

    def _files(self) -> list[str]:
        """The first form of the data set that is on disk, or else one that can be downloaded."""
        if self.name not in TABLE_SETS:
            raise InputError(
                f"There is no table benchmark {self.name!r}.{did_you_mean(self.name, TABLE_SETS)} "
                f"Choose from {some_of(TABLE_SETS, limit=len(TABLE_SETS))}."
            )
        table_set = TABLE_SETS[self.name]
        present = [files for files in table_set.forms if all(self.path(file).exists() for file in files)]
        if present or not table_set.origin:
            return (present or table_set.forms)[0]
        forms = "\n".join(f"  {' and '.join(files)}" for files in table_set.forms)
        raise InputError(
            f"{self.name} is not in {self.path()}, and cannot be downloaded. Get {table_set.origin}, and put "
            f"the data in that folder as one of:\n{forms}\n"
            "ARFF needs its XML file beside it. A .mat file holds X_train, Y_train, X_test and Y_test."
        )


def _table(rows: Rows) -> FeatureTable:
    return cast("FeatureTable", rows.inputs)


def _commonest_features(table: FeatureTable, count: int) -> FeatureTable:
    """The `count` terms that occur in most documents, in the file's order."""
    documents = (table.values != 0).sum(axis=0)
    kept = np.sort(np.argsort(-documents, kind="stable")[:count])
    return replace(table, values=table.values[:, kept], names=[table.names[column] for column in kept])
