"""Which columns hold the inputs, the ids and the groups."""

import logging
from collections.abc import Callable

from slp_lightning.data.formats.columns.marks import looks_yes_no
from slp_lightning.data.formats.image_files import folders_holding
from slp_lightning.data.formats.names import (
    ID_NAMES,
    IMAGE_NAMES,
    LABEL_NAMES,
    TEXT_NAMES,
    has_image_suffix,
    is_called,
    is_role_name,
    name_words,
)
from slp_lightning.data.formats.options import InputFile, Layout
from slp_lightning.data.formats.tables.table import Block
from slp_lightning.errors import InputError, some_of
from slp_lightning.preprocessing.cells import loose_name
from slp_lightning.preprocessing.inputs import EmbeddedImage, Kind

log = logging.getLogger(__name__)


class Roles:
    """The roles of a table's columns, as they are settled: by the options, by training, or by the content.

    Attributes:
        block: The rows to judge by.
        before: The layout of the training file; an empty one if this is it.
        layout: The choices so far. At first, those of the options, and the single columns that training had.
    """

    def __init__(self, block: Block, source: InputFile) -> None:
        table, options = block.table, source.options
        self.block, self.before = block, source.before
        self.layout = layout = Layout(header=table.has_header, num_columns=len(table.columns))
        for role in ("image_column", "id_column", "group_column", "time_column"):
            column = table.select_one(getattr(options, role), f"--data.{role}")
            setattr(layout, role, column or self.remembered(getattr(self.before, role)))
        layout.text_columns = table.select(options.text_columns, "--data.text_columns")
        layout.label_columns = table.select(options.label_columns, "--data.label_columns")
        layout.feature_names = table.select(options.feature_columns, "--data.feature_columns")
        inputs = {*layout.text_columns, layout.image_column, *layout.feature_names}
        if both := [column for column in layout.label_columns if column in inputs]:
            raise InputError(f"{some_of(both)} cannot be both input and labels. Change --data.label_columns.")

    def free_columns(self) -> list[str]:
        """The columns that have no role yet, and could be given one."""
        table = self.block.table
        unnamed = table.unnamed if table.has_header else ()
        taken = {*self.layout.columns_in_use(), *table.bookkeeping, *unnamed}
        return [column for column in table.columns if column not in taken]

    def remembered(self, name: str | None) -> str | None:
        """This table's column for one of the training file. A position means nothing in another layout."""
        table = self.block.table
        if name is None or (not table.has_header and len(table.columns) != self.before.num_columns):
            return None
        return table.find(name) if table.has_header == self.before.header else None

    def choose_id(self) -> None:
        """The id column, if one is plain to see. Ids do not shape the model, so doubt is no error."""
        layout, block = self.layout, self.block
        if layout.id_column:
            return
        trained_on = set(map(loose_name, self.before.columns_in_use()))
        free = [column for column in self.free_columns() if loose_name(column) not in trained_on]
        exact = [column for column in free if loose_name(column) in ID_NAMES and block.counts(column)]
        named = [column for column in free if is_called(column, ID_NAMES) and block.is_unique(column)]
        if exact or len(named) == 1 or block.table.columns[0] in named:
            layout.id_column = (exact or named)[0]
        if self.before.id_column:
            instead = f"come from {layout.id_column!r}" if layout.id_column else "are row numbers"
            log.info(f"{block.table.path} has no column {self.before.id_column!r}, so the ids {instead}.")

    def find_kind(self) -> Kind:
        """What kind of input a table holds, for when no model says."""
        layout, block = self.layout, self.block
        if layout.text_columns or layout.image_column or layout.feature_names:
            return "text" if layout.text_columns else "image" if layout.image_column else "table"
        inputs, texts = self._input_candidates(), self._text_candidates()
        images = list(filter(self._holds_images, inputs))
        if images and texts:
            log.info(
                f"{block.table.path} has both images ({some_of(images)}) and text ({some_of(texts)}). "
                "--data.image_column or --data.text_columns chooses between them."
            )
        if images or texts:
            return "image" if images and "text" not in map(loose_name, texts) else "text"
        measures = list(filter(block.is_numeric, inputs))
        # Names of images with no suffix. Beside numbers, they are just ids.
        if any(loose_name(column) in IMAGE_NAMES for column in inputs) or (
            not measures and any(map(self._names_images, [*inputs[:3], *self._spare_columns()]))
        ):
            return "image"
        words = [column for column in inputs if block.is_unique(column) and block.mean_words(column) > 0.5]
        are_flags = not inputs and any(looks_yes_no(block, column) for column in self.free_columns())
        return "table" if len(measures) > len(words) or are_flags else "text"

    def choose_text(self) -> None:
        block, before = self.block, self.before.text_columns
        found = list(filter(None, map(self.remembered, before)))
        if not self.layout.text_columns and 0 < len(found) < len(before):
            missing = [name for name in before if not self.remembered(name)]
            raise InputError(
                f"{block.table.path} has no column {some_of(missing)}, but the model was trained on "
                f"{some_of(before)} joined. Add it, or say which columns to use with --data.text_columns."
            )
        self.layout.text_columns = self.layout.text_columns or found
        if self.layout.text_columns:
            return
        # Short texts under an unusual name will do; but not one of the nominal columns of a feature table.
        others = self._input_candidates()
        wordy = [name for name in others if block.mean_words(name) > 0.5]
        candidates = self._text_candidates() or [n for n in wordy if len(others) == 1 or block.is_unique(n)]
        candidates = _preferring(candidates, lambda name: loose_name(name) == "text")
        named = [column for column in candidates if is_called(column, TEXT_NAMES)]
        if len(named) > 1 or (named and named[0] == max(candidates, key=block.mean_words)):
            candidates = named
        hint = f" (to join several: --data.text_columns {','.join(candidates)!r})" * (len(candidates) > 1)
        self.layout.text_columns = [self._the_only(candidates, "text", f"--data.text_columns{hint}", before)]

    def choose_image(self) -> None:
        if self.layout.image_column:
            return
        # A file's name often serves as its id too.
        columns = [*self._input_candidates(), *self._spare_columns()]
        named = [column for column in columns if IMAGE_NAMES.intersection(name_words(column))]
        candidates = _preferring(
            list(filter(self._holds_images, columns)) or named or list(filter(self._names_images, columns)),
            lambda column: "://" not in self.block.texts(column)[0],
            lambda column: column in named,
            lambda column: column != self.layout.id_column,
        )
        before = list(filter(None, [self.before.image_column]))
        self.layout.image_column = self._the_only(candidates, "image paths", "--data.image_column", before)

    def finish(self) -> None:
        """Record the columns that are left, and refuse a choice between two of the same name."""
        table, used = self.block.table, set(self.layout.columns_in_use())
        if repeated := sorted(used & table.repeated):
            raise InputError(f"{table.path} has more than one column called {some_of(repeated)}. Rename one.")
        unused = [column for column in table.columns if column not in used]
        self.layout.unused_columns = [n for n in unused if n not in table.unnamed or self.block.counts(n)]

    def _holds_images(self, column: str) -> bool:
        if any(isinstance(cell, EmbeddedImage) for cell in self.block.cells(column)[:100]):
            return True
        texts = self.block.sample(column)
        return (
            sum(has_image_suffix(text) or text.startswith("data:image/") for text in texts) > len(texts) / 2
        )

    def _names_images(self, column: str) -> bool:
        """Whether a column may be the names of images without their suffix."""
        block = self.block
        if IMAGE_NAMES.intersection(name_words(column)) and block.is_unique(column):
            return not block.is_numeric(column)
        return self._holds_images(column) or bool(
            folders_holding(block.table.path.parent, block.texts(column))
        )

    def _spare_columns(self) -> list[str]:
        """The ids, and a first column without a name. They are the input only for want of another."""
        table = self.block.table
        unnamed = table.columns[0] if table.has_header and table.columns[0] in table.unnamed else None
        return list(dict.fromkeys(filter(None, [self.layout.id_column, unnamed])))

    def _input_candidates(self) -> list[str]:
        labels = {*map(self.remembered, self.before.label_columns), *self.block.table.label_candidates}
        free = [
            name for name in self.free_columns() if name not in labels and not is_called(name, LABEL_NAMES)
        ]
        return [name for name in free if loose_name(name) == "text" or not looks_yes_no(self.block, name)]

    def _text_candidates(self) -> list[str]:
        block = self.block

        def is_named(column: str) -> bool:
            is_wordy = (
                block.mean_words(column) > 0.5 or loose_name(column) == "text" or not block.counts(column)
            )
            return is_called(column, TEXT_NAMES) and is_wordy

        def is_text(column: str) -> bool:
            return is_named(column) or (block.mean_words(column) >= 3 and not self._holds_images(column))

        found = [*filter(is_text, self._input_candidates())] or [*filter(is_text, self._spare_columns())]
        # A column that is empty, or repeats a few phrases, is the text only for want of another.
        return _preferring(
            found,
            lambda name: bool(block.counts(name)),
            lambda name: is_named(name) or len(block.counts(name)) > min(50, len(block) / 3),
        )

    def _the_only(self, candidates: list[str], what: str, option: str, before: list[str]) -> str:
        table = self.block.table
        candidates = table.columns if len(table.columns) == 1 else candidates
        if len(candidates) != 1:
            lacks = f" It has no column {some_of(before)}, as the training file had." if before else ""
            raise InputError(
                f"{table.path}: {'several columns seem' if candidates else 'no column seems'} to hold "
                f"{what}, among {some_of(candidates or table.columns, 20)}.{lacks} Choose with {option}."
            )
        if table.has_header and len(table.columns) == 1 and not is_role_name(candidates[0]):
            log.warning(
                f"{table.path}: {candidates[0]!r} is read as a header. If not, set --data.header false."
            )
        elif table.has_header and before:
            log.warning(f"{table.path} has no column {some_of(before)}, so {candidates[0]!r} is used.")
        return candidates[0]


def _preferring(columns: list[str], *tests: Callable[[str], bool]) -> list[str]:
    """The columns that pass each test in turn. A test that all fail is passed over."""
    for test in tests:
        columns = list(filter(test, columns)) or columns
    return columns
