"""Exports of annotation tools, turned into the ordinary table that `columns` reads.

Label Studio writes JSON with a list of annotations a task, or CSV and JSON-MIN with a row each. Prodigy
writes a `label` with its `answer`, or the `accept`ed ones among some `options`.
"""

import json
import re
from dataclasses import replace
from typing import Any

from slp_lightning.data.formats.names import GROUND_TRUTH, LABEL_NAMES, word_set
from slp_lightning.data.formats.tables.table import Block, Table
from slp_lightning.errors import InputError
from slp_lightning.preprocessing.cells import cell_text, clean_name, loose_name, shorten

_STUDIO_NOTES = word_set("annotation_id annotator created_at updated_at lead_time agreement")
# The key under which a control keeps its labels: `choices`, `taxonomy`, `rectanglelabels` and the like.
_CONTROL = re.compile(r"""(\[\s*\{.*?|\{\s*)["'](choices|taxonomy|[a-z]*labels)["']\s*:\s*\[""")
_CHOICES = re.compile(r"""\{\s*["']choices["']\s*:\s*\[""")
_ANSWERS = word_set("accept reject ignore")
_PRODIGY_NOTES = word_set("answer accept options spans tokens score priority flagged")


def with_plain_names(table: Table) -> Table:
    """Call the fields of a Label Studio task's `data` as its other exports do, and set the rest aside."""
    own = frozenset(column for column in table.columns if not column.startswith("data."))
    if len(own) == len(table.columns) or own.isdisjoint({"annotations", "completions"}):
        return table
    names = [column if (name := column.removeprefix("data.")) in own else name for column in table.columns]
    return replace(table, columns=names, bookkeeping=own - {"id"})


def as_plain_table(block: Block) -> Block:
    """The rows of a labelled file, with a tool's own way to write labels undone."""
    try:
        return _from_tasks(block) or _from_flat_rows(block) or _from_prodigy(block) or block
    except (AttributeError, TypeError, json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{block.table.path} has a damaged annotation ({error}). Export it again.") from None


def _from_tasks(block: Block) -> Block | None:
    """Give a row for each of Label Studio's annotations, and a column of lists for each control."""
    column = min(block.table.bookkeeping & {"annotations", "completions"}, default=None)
    if column is None or not any("result" in text for text in block.texts(column)):
        return None
    positions, chosen, is_truth = [], list[dict[str, list[str]] | None](), []
    for position, annotations in enumerate(block.cells(column)):
        done = [item for item in annotations or () if not (item.get("was_cancelled") or item.get("skipped"))]
        # The ground truth overrules the others.
        truths = [item for item in done if item.get("ground_truth")]
        counted = truths or done
        is_truth += [bool(truths)] * max(len(counted), 1)
        positions += [position] * max(len(counted), 1)
        chosen += [_by_control(item.get("result") or []) for item in counted] or [None]
    controls = dict.fromkeys(control for labels in chosen for control in labels or ())
    if not controls:
        raise InputError(f"{block.table.path}: no annotation holds choices, a taxonomy or labelled regions.")
    cells = {control: [(labels or {}).get(control) for labels in chosen] for control in controls}
    block, notes = block.take(positions), block.table.bookkeeping | {GROUND_TRUTH}
    if any(is_truth):
        block = block.with_columns({GROUND_TRUTH: is_truth}, bookkeeping=notes)
    return _as_annotations(block, cells, [labels is None for labels in chosen])


def _by_control(results: list[Any]) -> dict[str, list[str]]:
    labels: dict[str, list[str]] = {}
    for result in results:
        if names := _names(result.get("value") or {}):
            labels.setdefault(clean_name(cell_text(result.get("from_name"))) or "labels", []).extend(names)
    return labels


def _from_flat_rows(block: Block) -> Block | None:
    """Give each control of Label Studio's CSV or JSON-MIN as a column of lists."""
    columns = block.table.columns
    is_export = "annotation_id" in columns and len(_STUDIO_NOTES.intersection(columns)) > 1
    # An export has few columns, and a wide table should not be searched.
    others = [column for column in columns[:50] if column not in _STUDIO_NOTES and column != "id"]
    pattern = _CONTROL if is_export else _CHOICES
    controls = [column for column in others if any(map(pattern.match, block.sample(column)))]
    # A single choice is written as it is, so a control that never got two looks like any other column.
    if is_export and not controls:
        plain = [name for name in others if not block.is_unique(name) and block.mean_words(name) < 3]
        controls = plain if len(plain) == 1 else []
    cells = {column: list(map(_flat_names, block.cells(column))) for column in controls}
    if is_export:
        return _as_annotations(block, cells, [not text for text in block.texts("annotation_id")])
    return block.with_columns(cells, label_candidates=controls) if controls else None


def _flat_names(cell: Any) -> list[str] | None:
    cell = json.loads(cell) if isinstance(cell, str) and re.match(r'\s*(\{|\[\s*["{\]])', cell) else cell
    return [name for item in _as_list(cell) for name in _names(item)] if cell_text(cell) else None


def _as_annotations(block: Block, cells: dict[str, list[Any]], unannotated: list[bool]) -> Block:
    several = [control for control, own in cells.items() if any(len(names or ()) > 1 for names in own)]
    notes = (block.table.bookkeeping or _STUDIO_NOTES).difference(cells)
    block = block.with_columns(
        cells, label_candidates=several or [*cells], bookkeeping=notes, annotations_by="id"
    )
    return block.without(unannotated, "are tasks that nobody has annotated in Label Studio")


def _names(value: Any) -> list[str]:
    """The labels in one result. Those of a taxonomy are named by their path, as `animal/cat`."""
    if not isinstance(value, dict):
        return [cell_text(value)]
    keys = [key for key in value if key in ("choices", "taxonomy") or key.endswith("labels")]
    return ["/".join(map(cell_text, _as_list(item))) for key in keys for item in _as_list(value[key] or [])]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _from_prodigy(block: Block) -> Block | None:
    """Give each of Prodigy's annotations as an object of the labels asked about, each with 1 or 0."""
    table = block.table
    answer, accept, options = map(table.find, ("answer", "accept", "options"))
    label = table.find("label") or next((n for n in table.columns if loose_name(n) in LABEL_NAMES), None)
    verdicts = block.texts(answer) if answer else ["accept"] * len(block) if accept and options else []
    # A few verdicts, and not the free answers to questions.
    words = {text.lower() for text in verdicts if text}
    if not ((label or accept) and words & _ANSWERS and len(words) <= 2 * len(_ANSWERS)):
        return None
    if answer and (odd := [text for text in block.counts(answer) if text.lower() not in _ANSWERS]):
        raise InputError(f"{block.find(answer, odd[0])}: {shorten(odd[0])} is not accept, reject or ignore.")
    columns = (block.cells(column) if column else [None] * len(block) for column in (label, accept, options))
    cells = list(map(_prodigy_labels, map(str.lower, verdicts), *columns))
    chosen = list(filter(None, (label, accept)))
    notes = {
        name for name in table.columns if name in _PRODIGY_NOTES or name.startswith(("_", "meta.", "config."))
    }
    return block.with_columns(
        dict.fromkeys(chosen, cells),
        label_candidates=chosen[:1],
        bookkeeping=frozenset(notes - {chosen[0]}),
        annotations_by="input",
    ).without([cell is None for cell in cells], "were ignored in Prodigy, or are a rejected choice")


def _prodigy_labels(answer: str, label: Any, accepted: Any, options: Any) -> Any:
    """None if the annotation says nothing about any one label."""
    if accepted is None and not options:
        # One name is a question. Of several, a rejection does not say which is wrong.
        name = label[0] if isinstance(label, list) and len(label) == 1 else label
        if answer in ("accept", "reject") and not re.search(r"^[\[{]|\||^$", cell_text(name)):
            return {cell_text(name): int(answer == "accept")}
        accepted = label
    if answer != "accept":
        return None
    if not isinstance(options, list) or not isinstance(accepted, list | None):
        return accepted or []
    # An option is called by its id, unless that is a mere number.
    names = {
        own.get("id"): (isinstance(own.get("id"), int) and own.get("text")) or own.get("id")
        for own in options
    }
    return dict.fromkeys(names.values(), 0) | {names.get(key, key): 1 for key in accepted or ()}
