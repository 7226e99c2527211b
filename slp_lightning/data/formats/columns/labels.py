"""Which columns hold the labels, and in which of the two styles."""

import logging
import re
from contextlib import suppress

from slp_lightning.data.formats.columns.marks import Mark, looks_yes_no, read_mark, read_votes, yes_no_share
from slp_lightning.data.formats.columns.roles import Roles
from slp_lightning.data.formats.columns.vectors import vector_length
from slp_lightning.data.formats.names import LABEL_NAMES, are_numbered, is_uri_list, name_words, word_set
from slp_lightning.data.formats.tables.table import Block
from slp_lightning.errors import InputError, some_of
from slp_lightning.preprocessing.cells import is_number, loose_name
from slp_lightning.preprocessing.inputs import Kind

log = logging.getLogger(__name__)

_OPTION = "--data.label_columns"
_MEASURE_WORDS = word_set("count num n score confidence source weight agreement probability prob ratio rate")
# Not `category_a` or `class_first`, which are as likely to be the one-hot columns of a feature.
_SURELY_A_LABEL = re.compile(r"(label|tag|target|y) .+|class \d+|target")


def choose_labels(roles: Roles, kind: Kind) -> None:
    """Set `label_columns` and `yes_no` in the layout."""
    layout, block = roles.layout, roles.block
    if not layout.label_columns and _choose_as_before(roles, kind):
        return
    columns = layout.label_columns = layout.label_columns or _detect(roles, kind)
    filled = [column for column in columns if block.counts(column)]
    flags = [column for column in filled if _holds_marks(block, column)]
    if len(columns) == 1:
        # In a column called "labels", 0 and 1 are the names of two labels.
        layout.yes_no = bool(flags) and loose_name(columns[0]) not in LABEL_NAMES
    else:
        are_votes = all(is_number(text) for column in filled for text in block.counts(column))
        layout.yes_no = 2 * len(flags) >= len(filled) or (
            are_votes and not all(map(_has_label_word, columns))
        )


def _choose_as_before(roles: Roles, kind: Kind) -> bool:
    before, layout, block = roles.before, roles.layout, roles.block
    layout.label_columns = list(filter(None, map(roles.remembered, before.label_columns)))
    if not layout.label_columns:
        return False
    layout.yes_no = before.yes_no
    if missing := [name for name in before.label_columns if not roles.remembered(name)]:
        log.warning(f"{block.table.path} has no label column {some_of(missing)}, so no row has that label.")
    older = set(map(loose_name, [*before.unused_columns, *before.feature_names]))
    new = [column for column in roles.free_columns() if loose_name(column) not in older]
    if before.yes_no:
        new = [column for column in new if yes_no_share(block, column) == 1]
    else:
        new = [column for column in new if are_numbered([*before.label_columns, column])]
    layout.label_columns += _would_have_been_labels(roles, new, kind)
    if left := [column for column in new if column not in layout.label_columns]:
        log.warning(f"{block.table.path}: {some_of(left)} were not labels in training, and are left out.")
    return True


def _would_have_been_labels(roles: Roles, columns: list[str], kind: Kind) -> list[str]:
    """Those of these slots or yes/no columns that the training file would have been read with."""
    if not (setting := roles.before.options.get("label_columns")):
        return [column for column in columns if kind != "table" or _is_surely_a_label(column)]
    with suppress(InputError):
        return [column for column in roles.block.table.select(setting, _OPTION) if column in columns]
    return []


def _detect(roles: Roles, kind: Kind) -> list[str]:
    """The one reading that the names and the cells allow."""
    block, free = roles.block, roles.free_columns()
    if offered := [column for column in block.table.label_candidates if column in free]:
        return _the_only(block, [[column] for column in offered])
    flags = [column for column in free if looks_yes_no(block, column)]
    others = [column for column in free if len(flags) == 1 or not looks_yes_no(block, column)]
    named = [column for column in others if _has_label_word(column) and _could_hold_names(block, column)]
    if len(exact := [column for column in named if loose_name(column) in ("labels", "label")]) == 1:
        return [column for column in named if are_numbered([*exact, column])]
    lists = [column for column in others if _holds_lists(block, column)]
    plural = [name for name in named if name in lists or loose_name(name) == "tags"]
    if len(plural) == 1 and (len(named) == 1 or not are_numbered(named)):
        return plural
    if named:
        readings = [named] if are_numbered(named) else [[column] for column in named]
        return _the_only(block, [*readings, flags] if len(flags) > 1 else readings)

    if kind == "table" and not roles.layout.feature_names:
        if sure := [name for name in free if _is_surely_a_label(name) and _holds_marks(block, name)]:
            return sure
        if flags and len(lists) != 1:
            raise InputError(
                f"{block.table.path}: the yes/no columns {some_of(flags)} could be labels or features. Name "
                f"the labels; if they all are, with {_OPTION} {_as_setting(block, flags)!r}."
            )
        # A feature is one value, so a column of lists can only be the labels.
        flags = []
    elif not lists:
        flags = _with_shares(block, free, flags)
    if not (flags or lists or block.table.has_header):
        lists = [
            name for name in free if len(free) == 1 or (block.counts(name) and not block.is_unique(name))
        ]
    return _the_only(block, [[column] for column in lists] + ([flags] if flags else []))


def _the_only(block: Block, readings: list[list[str]]) -> list[str]:
    if not readings:
        raise InputError(
            f"{block.table.path}: no column seems to hold labels, among {some_of(block.table.columns, 20)}. "
            f"Name the one that does with {_OPTION}. A file without labels can be predicted, but no more."
        )
    if len(readings) > 1:
        settings = ", or ".join(repr(_as_setting(block, columns)) for columns in readings)
        raise InputError(
            f"{block.table.path}: the labels could be {settings}. Choose or join some with {_OPTION}."
        )
    return readings[0]


def _with_shares(block: Block, free: list[str], flags: list[str]) -> list[str]:
    """The yes/no columns and those of shares of votes, with a warning about any other that may be meant."""
    # Beside yes/no columns, one that never says 0 or 1 is more likely a measure.
    shares = [
        name for name in free if _holds_shares(block, name) and (not flags or yes_no_share(block, name))
    ]
    chosen, columns = {*flags, *shares}, block.table.columns
    if len(chosen) < 2:
        return flags
    places = [place for place, column in enumerate(columns) if column in chosen]
    odd = [column for column in columns[places[0] : places[-1]] if column not in chosen and column in free]
    for column in columns[places[-1] + 1 : places[-1] + 2]:
        is_empty = all(read_mark(text) == Mark.NAN for text in block.counts(column))
        if yes_no_share(block, column) or _holds_shares(block, column) or (is_empty and column in free):
            odd.append(column)
    if odd:
        log.warning(
            f"{block.table.path}: {some_of(odd)} lies among the labels, but is empty, unnamed or not "
            f"yes/no, and is left out. If it is a label, name them all with {_OPTION}."
        )
    return [columns[place] for place in places]


def _holds_marks(block: Block, column: str) -> bool:
    return looks_yes_no(block, column) or _holds_shares(block, column)


def _holds_shares(block: Block, column: str) -> bool:
    """Whether a column's values lie from 0 to 1, and it is not named as a measure of something else."""
    votes = [read_votes(text) for text in set(block.sample(column)) if read_mark(text) != Mark.NAN]
    are_shares = bool(votes) and all(share is not None and share <= 1 for share in votes)
    return are_shares and _MEASURE_WORDS.isdisjoint(name_words(column))


def _is_surely_a_label(column: str) -> bool:
    return _SURELY_A_LABEL.fullmatch(" ".join(name_words(column))) is not None


def _has_label_word(column: str) -> bool:
    """Whether a name is like `tags`, `issue_labels` or `label_2`. A lone `y` may be a coordinate."""
    words = name_words(column)
    return bool(set(words) & (LABEL_NAMES - {"y"})) or (words[:1] == ["y"] and len(words) == 2)


def _could_hold_names(block: Block, column: str) -> bool:
    texts = block.sample(column)
    has_fractions = any(re.fullmatch(r"-?\d+\.\d*[1-9]\d*", text) for text in texts)
    is_measure = has_fractions or not _MEASURE_WORDS.isdisjoint(name_words(column))
    return loose_name(column) in LABEL_NAMES or (bool(texts) and not is_measure)


def _holds_lists(block: Block, column: str) -> bool:
    """Whether cells list several short names, which come back in other combinations."""
    texts = set(block.sample(column))
    if not texts or (all(map(is_number, texts)) and (block.table.has_header or "." in "".join(texts))):
        return False
    if all(text[0] + text[-1] in ("[]", "<>") or text.startswith("__label__") for text in texts):
        # Fractions are an embedding.
        return not any(re.search(r"[\[ ,]-?\d\.\d*[1-9]", text) for text in texts)
    if 2 * sum(map(is_uri_list, texts)) > len(texts) or (vector_length(block, column) or 0) > 2:
        return True
    lists = [{part.strip() for part in re.split(r"[|;,#]", text)} - {""} for text in texts]
    names, alone = set().union(*lists), {name for parts in lists if len(parts) == 1 for name in parts}
    recurring = any(parts & alone for parts in lists if len(parts) > 1)
    is_piped = any("|" in text for text in texts) and len(names) < sum(map(len, lists))
    return (recurring or is_piped) and all(len(name.split()) <= 5 for name in names)


def _as_setting(block: Block, columns: list[str]) -> str:
    """The shortest way to name these columns in an option."""
    first, last = (block.table.columns.index(column) for column in (columns[0], columns[-1]))
    if len(columns) > 2 and last - first + 1 == len(columns):
        return f"{columns[0]}..{columns[-1]}"
    return ",".join(columns[:12]) + ",..." * (len(columns) > 12)
