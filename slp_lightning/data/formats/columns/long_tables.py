"""Tables with several rows for one item: a row for each of its labels, or for each of its annotations."""

import logging
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from slp_lightning.data.formats.columns.marks import (
    OTHERS,
    UNCLEAR_OPTION,
    Answers,
    Mark,
    MarkReader,
    looks_yes_no,
    marked,
)
from slp_lightning.data.formats.names import (
    ANSWER_NAMES,
    GROUND_TRUTH,
    ID_NAMES,
    REVIEW_NAMES,
    SURE_ANSWER_NAMES,
    is_called,
)
from slp_lightning.data.formats.options import Layout
from slp_lightning.data.formats.tables.table import Block
from slp_lightning.preprocessing.cells import clean_name, loose_name
from slp_lightning.preprocessing.inputs import EmbeddedImage

log = logging.getLogger(__name__)


def join_rows(
    block: Block, rows: list[Answers], layout: Layout, marks: MarkReader
) -> tuple[Block, list[Answers]]:
    """One row an item, with the labels that its rows vote for."""
    path, cutoff = block.table.path, None
    if by := block.table.annotations_by:
        cutoff, ids = marks.cutoff, block.texts("id") if "id" in block.table.columns else [""] * len(block)
        items = _items(_inputs(block, layout), ids if by == "id" else None)
    elif len(layout.label_columns) == 1 and all(OTHERS in row for row in rows):
        items, rows = _long_table(block, rows, layout, marks)
    else:
        return block, rows
    if len(items) == len(block):
        return block, rows

    log.info(f"{path}: several rows are about one item, so {len(block):,} become {len(items):,}.")
    is_truth = block.cells(GROUND_TRUTH) if GROUND_TRUTH in block.table.columns else [False] * len(block)
    votes = [
        _vote([rows[row] for row in item], cutoff if cutoff and not is_truth[item[0]] else 0.5)
        for item in items
    ]
    disputed = [item[0] for item, (_, agree) in zip(items, votes, strict=True) if not agree]
    if cutoff and (disputed or cutoff > 1):
        marks.used.add("label_cutoff")
    elif disputed:
        log.warning(
            f"{path}: the annotations of {len(disputed):,} item(s) disagree, first in {block.table.unit} "
            f"{block.numbers[disputed[0]]}. A label counts if at least half of them say yes."
            + (" --data.label_cutoff sets another share." if by else "")
        )
    return block.take([item[0] for item in items]), [answers for answers, _ in votes]


def _inputs(block: Block, layout: Layout) -> Sequence[Hashable]:
    """Something that is equal for equal inputs, and empty for an empty one."""
    if layout.image_column:
        cells = zip(block.cells(layout.image_column), block.texts(layout.image_column), strict=True)
        return [cell if isinstance(cell, EmbeddedImage) else text for cell, text in cells]
    columns = map(block.texts, layout.text_columns or layout.feature_names)
    return [clean_name("\n".join(parts)) for parts in zip(*columns, strict=True)]


def _items(inputs: Sequence[Hashable], ids: list[str] | None = None) -> list[list[int]]:
    """The rows that share their input, and their id if there are ids. Only an id's first row needs both."""
    rows, first = defaultdict(list), dict[str, Hashable]()
    for row, key in enumerate(inputs):
        if ids is not None:
            first.setdefault(ids[row], key)
            key = ids[row] and (ids[row], key or first[ids[row]])
        rows[key or row].append(row)
    return list(rows.values())


def _varies(values: Sequence[object], items: list[list[int]]) -> int:
    """The number of items whose rows differ in their values."""
    return sum(any(values[row] != values[item[0]] for row in item[1:]) for item in items)


def _is_long(items: list[list[int]], block: Block) -> bool:
    """Whether more items have several rows than chance would give."""
    return len(items) <= 0.9 * len(block)


def _long_table(
    block: Block, rows: list[Answers], layout: Layout, marks: MarkReader
) -> tuple[list[list[int]], list[Answers]]:
    """The items, and what each row says. In a table with a row for each label, that is about its own only."""
    path, apart = block.table.path, [[row] for row in range(len(block))]
    has_lists = 10 * sum(len(row.keys() - {OTHERS}) > 1 for row in rows) > len(rows)
    inputs = [] if has_lists else _inputs(block, layout)
    same_input = _items(inputs)
    items = None if has_lists else _items_by_id(block, rows, layout, inputs)
    if not items and layout.image_column and _varies(rows, same_input) and isinstance(inputs[0], str):
        items = same_input

    answers = [Mark.YES] * len(rows)
    column = _answer_column(block, layout, items or same_input or apart, marks, bool(items))
    names = ANSWER_NAMES if items or _is_long(same_input, block) else ANSWER_NAMES - REVIEW_NAMES
    if column and not has_lists and loose_name(column) in names:
        items = items or same_input
        layout.unused_columns.remove(column)
        counts = Counter(text for text, row in zip(block.texts(column), rows, strict=True) if len(row) > 1)
        meaning = marks.settle(counts, lambda text: block.find(column, text))
        answers = [meaning.get(text, Mark.NO) for text in block.texts(column)]
        log.info(
            f"{path}: {column!r} says whether each row's label applies. A label that has no row counts as "
            f"no, unless {UNCLEAR_OPTION} is unknown=blank."
        )
    elif column:
        log.warning(
            f"{path}: every label is read as a yes, whatever {column!r} says. If that column says whether a "
            "label applies, call it 'present' and give each label a row of its own."
        )
    if items:
        return items, [
            dict.fromkeys(marked(row, Mark.YES), own) for row, own in zip(rows, answers, strict=True)
        ]
    # Without an id, equal texts may be one item or may be a coincidence.
    if layout.text_columns and (split := _varies(rows, same_input)) >= max(len(same_input) / 10, 2):
        log.warning(
            f"{path}: {split:,} texts stand in several rows, with other labels in each. If those are one "
            f"item each, join them with --data.id_column {layout.text_columns[0]!r}."
        )
    return apart, rows


def _items_by_id(
    block: Block, rows: list[Answers], layout: Layout, inputs: Sequence[Hashable]
) -> list[list[int]] | None:
    """The items, if an id comes back with other labels. `ticket_id` may be that id, but `user_id` is not."""
    others = [name for name in (*layout.unused_columns, *layout.feature_names) if is_called(name, ID_NAMES)]
    for column in filter(None, [layout.id_column, *others]):
        if len(block.counts(column)) == len(block):
            continue
        items = _items(inputs, block.texts(column))
        if _varies(rows, items) and (column not in others or len(items) <= 1.1 * len(block.counts(column))):
            if not layout.id_column and column in layout.unused_columns:
                layout.id_column = column
                layout.unused_columns.remove(column)
            return items
    return None


def _answer_column(
    block: Block, layout: Layout, items: list[list[int]], marks: MarkReader, are_joined: bool
) -> str | None:
    """A column that may say whether each row's label applies."""
    for column in sorted(layout.unused_columns, key=lambda name: loose_name(name) not in ANSWER_NAMES):
        name = loose_name(column)
        said = set(map(marks.read, block.counts(column))) if name in ANSWER_NAMES else {None}
        if name in SURE_ANSWER_NAMES and said & {Mark.NO, Mark.MINUS_ONE, Mark.UNKNOWN}:
            return column
        # The score of a post is the same in all its rows, and the score of a label is not.
        may_answer = _is_long(items, block) and (name in ANSWER_NAMES or looks_yes_no(block, column))
        if (may_answer or (are_joined and None not in said)) and _varies(block.texts(column), items):
            return column
    return None


def _vote(rows: list[Answers], cutoff: float) -> tuple[Answers, bool]:
    """An item's labels, and whether all its rows agree on them. A cut-off above 1 counts votes."""
    said = Counter(pair for row in rows for pair in row.items())
    listed = Counter(name for row in rows if OTHERS in row for name in row)
    answers, agree = {}, True
    for name, _ in said:
        # A list of tags says no to each label that it leaves out.
        yeses, noes = said[name, Mark.YES], said[name, Mark.NO] + listed[OTHERS] - listed[name]
        votes = yeses if cutoff > 1 else yeses / max(yeses + noes, 1)
        answers[name] = Mark.YES if votes >= cutoff else Mark.NO if yeses + noes else Mark.UNKNOWN
        agree &= not (yeses and noes)
    return answers, agree
