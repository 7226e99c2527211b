"""What a user can say about a file, the record of how one was read, and a file that is about to be."""

import re
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from slp_lightning.data.formats.names import character
from slp_lightning.preprocessing.cells import loose_name
from slp_lightning.preprocessing.inputs import Kind
from slp_lightning.preprocessing.schema import Schema


@dataclass(kw_only=True, eq=False)
class ReadOptions:
    """How to read a file. Whatever is left unset is found from the file, if it has one sensible reading."""

    text_columns: list[str] | str | None = None
    """The columns that hold the text; several are joined. A list, or names separated by commas."""
    image_column: str | None = None
    """The column that holds image paths."""
    feature_columns: list[str] | str | None = None
    """Numbers, categories, dates and lists to read beside the text. Of a feature table, all by default."""
    nominal_columns: list[str] | str | None = None
    """Feature columns whose values are categories although they look like numbers, such as postcodes."""
    label_columns: list[str] | str | None = None
    """One column of delimited or listed labels, or one yes/no column for each label."""
    label_separator: str | None = None
    """What stands between the labels in a cell."""
    unclear_labels: str | bool | None = None
    """What -1, NaN or a blank means as a label's value: yes, no or unknown, or `unknown=-1,no=blank`."""
    label_cutoff: float | None = None
    """The least share or count of votes that is a yes, such as 0.5."""
    id_column: str | None = None
    """The column that names each row."""
    group_column: str | None = None
    """Rows with the same value in this column stay in the same split."""
    time_column: str | None = None
    """A column of dates. The latest rows test, and thresholds come from rows later than the scorer saw."""
    image_root: str | None = None
    """The folder that image paths are relative to. By default, the file's own."""
    label_aliases: str | None = None
    """A file that maps label names to the names they are merged into."""
    header: bool | None = None
    """Whether the table has a row of column names. Without one, the columns are called 1, 2, 3 and so on."""
    delimiter: str | None = None
    """What stands between the cells of a CSV file."""
    encoding: str | None = None
    """The encoding of text files that are not Unicode, such as `gbk`. By default, Windows-1252."""
    sheet: str | None = None
    """The sheet of a workbook that holds the table."""


@dataclass
class Layout(Schema):
    """The choices made for a file, with the schema of its rows. As a dict, this is `Rows.layout`.

    Attributes:
        format: The file's format.
        options: The reading options that were set.
        header: Whether the table had column names.
        num_columns: How many columns it had.
        image_column: The column of image paths.
        id_column: The column of ids.
        group_column: The column of group keys.
        time_column: The column of dates by which the rows were split.
        time_day_first: Whether the day stood before the month in those, if they showed it.
        label_columns: The columns of labels.
        yes_no: Whether each of them stood for one label, rather than holding label names.
        label_separator: What stood between the names in a cell.
        label_names: The labels as the file spelt them, before any were merged.
        aliases: Each merged label, and the name that it took.
        unused_columns: The columns that had no role.
        vector_length: The length of the label cells, if each was a vector.
    """

    format: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    header: bool = True
    num_columns: int = 0
    image_column: str | None = None
    id_column: str | None = None
    group_column: str | None = None
    time_column: str | None = None
    time_day_first: bool | None = None
    label_columns: list[str] = field(default_factory=list)
    yes_no: bool = False
    label_separator: str | None = None
    label_names: list[str] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)
    unused_columns: list[str] = field(default_factory=list)
    vector_length: int | None = None

    @classmethod
    def from_dict(cls, layout: dict[str, Any] | None) -> "Layout":
        names = {item.name for item in fields(cls)}
        return cls(**{name: value for name, value in (layout or {}).items() if name in names})

    def columns_in_use(self) -> list[str]:
        single = [self.image_column, self.id_column, self.group_column, self.time_column]
        return [*self.text_columns, *filter(None, single), *self.label_columns, *self.feature_names]


def given_options(options: ReadOptions | None) -> dict[str, Any]:
    """The options that are set, in JSON types. A config file may have made numbers or paths of some."""
    values = {item.name: getattr(options, item.name, None) for item in fields(ReadOptions)}
    given = {name: value for name, value in values.items() if value is not None}
    return {name: float(value) if name == "label_cutoff" else _plain(value) for name, value in given.items()}


def _plain(value: object) -> bool | str | list[str]:
    if isinstance(value, list | tuple):
        return [str(item) for item in value]
    return value if isinstance(value, bool) else str(value)


@dataclass
class InputFile:
    """A file, folder or DataFrame, with all that is known about how to read it.

    Attributes:
        given: The options that are set, with those of training, which ARFF and .mat files need.
        kind: The kind of input that the model takes, if there is a model.
        before: The layout of the training file; an empty one if this is it.
        need_labels: If false, the labels are skipped and may be absent, and a table may be streamed.
        document: The content, if it is a DataFrame, or JSON that had to be parsed to tell the format.
    """

    path: Path
    given: dict[str, Any]
    kind: Kind | None = None
    before: Layout = field(default_factory=Layout)
    need_labels: bool = True
    format: str = ""
    encoding: str = "utf-8"
    document: Any = None

    @cached_property
    def options(self) -> ReadOptions:
        """The options that were set for this file in particular.

        Those of training come back with the checkpoint, but a later file need not fit them: what they led to
        is in `before`, and is used where it applies. Three are harmless where they are not needed, and stay.
        """
        own = {name: value for name, value in self.given.items() if value != self.before.options.get(name)}
        for name in ("encoding", "unclear_labels", "label_cutoff"):
            own.setdefault(name, self.before.options.get(name))
        if not self.need_labels:
            own |= dict.fromkeys(("label_columns", "group_column", "time_column"))
        return ReadOptions(**own)

    @property
    def may_be_lines(self) -> bool:
        """Whether a text file may be no table, but one input a line."""
        return not self.need_labels and self.kind != "table"

    @property
    def tabs_between_labels(self) -> bool:
        """Whether the user has said, now or in training, that tabs separate the labels."""
        return character((self.before.options | self.given).get("label_separator", "")) == "\t"

    @cached_property
    def expected_names(self) -> set[str]:
        """The loose names of the columns that the options or the training file lead us to expect."""
        names = self.before.columns_in_use() if self.before.header else []
        for option, setting in given_options(self.options).items():
            if option.endswith(("_column", "_columns")):
                names += [setting, *re.split(r",|\.\.", setting)] if isinstance(setting, str) else setting
        return {loose_name(name) for name in names if loose_name(name) and not name.strip().isdigit()}
