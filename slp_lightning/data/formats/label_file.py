"""Files about labels: their aliases, and their descriptions, synonyms and parents."""

import csv
import io
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import yaml

from slp_lightning.data.formats.files import format_suffix, read_text
from slp_lightning.data.formats.names import LABEL_NAMES, word_set
from slp_lightning.data.formats.options import ReadOptions
from slp_lightning.data.formats.rows import Rows, indicator_matrix
from slp_lightning.data.formats.sources import identify, read_table
from slp_lightning.data.formats.tables.table import Block
from slp_lightning.data.formats.tables.typed import DataFrame, is_frame
from slp_lightning.errors import InputError, some_of
from slp_lightning.preprocessing.cells import MISSING, cell_text, clean_name, loose_name
from slp_lightning.preprocessing.hierarchy import top_down
from slp_lightning.preprocessing.inputs import Meaning
from slp_lightning.utils.limits import MAX_LABELS

log = logging.getLogger(__name__)

_FIRST_HEADERS = ("alias", "from", "old", "oldname", "oldlabel", "source", "synonym", "variant", "original")
# Each field's loose names, the likelier first: beside a `label`, a `name` is the wording for people.
_FIELDS = {
    "name": ["label", "tag", "name", "labelname", "tagname", *sorted(LABEL_NAMES - {"label", "tag", "y"})],
    "description": ["description", "descriptions", "definition", "meaning"],
    "synonyms": ["synonyms", "synonym", "aliases"],
    "parents": ["parent", "parents", "parentlabel", "broader"],
}
_Entry: TypeAlias = tuple[str, dict[str, Any]]
"""The place of a label in its file, and those of the `_FIELDS` that it has."""
_BLANK = word_set("~ null Null NULL")
_SHAPE = "Give each label a `name`, and if you like a `description`, `synonyms` and a `parent`."


def read_aliases(path: Path | str) -> dict[str, str]:
    """Each alias, and the name that it ends up as.

    The file is YAML or JSON (`alias: name`, or `name: [alias, ...]`), or a CSV or TSV of alias and name.
    """
    path = Path(path).expanduser()
    is_mapping = format_suffix(path) in (".yaml", ".yml", ".json")
    aliases: dict[str, str] = {}
    for alias, name in _mapping_pairs(path) if is_mapping else _table_pairs(path):
        alias, name = clean_name(alias), clean_name(name)
        if not alias or not name:
            raise InputError(f"{path}: {alias or name!r} lacks its other half. Give an alias and a name.")
        if alias != name and aliases.setdefault(alias, name) != name:
            raise InputError(f"{path} merges {alias!r} into both {aliases[alias]!r} and {name!r}. Keep one.")
    return {alias: _final_name(path, alias, aliases) for alias in aliases}


def merge_labels(rows: Rows, aliases: Mapping[str, str]) -> Rows:
    """Rename labels. A merged label is on a row if any of its parts is, and else unknown if any is."""
    renamed = [aliases.get(name, name) for name in rows.label_names]
    if renamed == rows.label_names:
        return rows
    was_sorted = rows.label_names == sorted(rows.label_names)
    names = sorted(set(renamed)) if was_sorted else list(dict.fromkeys(renamed))
    column = {name: position for position, name in enumerate(names)}
    merge = indicator_matrix(([column[name]] for name in renamed), len(names))
    targets = (rows.targets @ merge).sorted_indices()
    unknown = None if rows.unknown is None else (rows.unknown @ merge > targets).sorted_indices()
    return replace(rows, label_names=names, targets=targets, unknown=unknown)


def _yaml_nodes(path: Path) -> Any:
    """YAML or JSON as nodes, which keep every name a string (`no`, `1.10`) and show a repeated key."""
    try:
        return yaml.compose(read_text(path).replace("\t", " "), Loader=yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML or JSON: {' '.join(str(error).split())}") from None


def _mapping_pairs(path: Path) -> Iterator[tuple[str, str]]:
    root = _yaml_nodes(path)
    shape = InputError(f"{path} must map each alias to a name (`bugs: bug`), or a name to a list of aliases.")
    if not isinstance(root, yaml.MappingNode):
        raise shape
    for key, value in root.value:
        is_list = isinstance(value, yaml.SequenceNode)
        for alias, name in [(item, key) for item in value.value] if is_list else [(key, value)]:
            if not isinstance(alias, yaml.ScalarNode) or not isinstance(name, yaml.ScalarNode):
                raise shape
            yield alias.value, name.value


def _table_pairs(path: Path) -> Iterator[tuple[str, str]]:
    text = read_text(path)
    first_line = text.strip().partition("\n")[0]
    delimiter = next((mark for mark in "\t;" if mark in first_line), ",")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for number, row in enumerate(reader, 1):
        cells = [cell for cell in row if cell.strip()]
        if len(cells) not in (0, 2):
            raise InputError(f"{path}, row {number} must have two cells: an alias, and its new name.")
        if cells and number == 1 and loose_name(cells[1]) in _FIRST_HEADERS:
            raise InputError(f"{path}: the aliases must be the first column, and the names the second.")
        if cells and not (number == 1 and loose_name(cells[0]) in _FIRST_HEADERS):
            yield cells[0], cells[1]


def _final_name(path: Path, alias: str, aliases: Mapping[str, str]) -> str:
    chain = [alias]
    while chain[-1] in aliases:
        chain.append(aliases[chain[-1]])
        if chain[-1] in chain[:-1]:
            raise InputError(f"{path}: the aliases go in a circle ({' -> '.join(chain)}). Remove one.")
    return chain[-1]


def read_label_file(path: Path | str | DataFrame) -> tuple[dict[str, Meaning], dict[str, list[str]]]:
    """Each label's meaning and parents, from a table, a list with one name a line, YAML or JSON."""
    is_nested = not is_frame(path) and format_suffix(Path(path)) in (".yaml", ".yml", ".json")
    meanings: dict[str, Meaning] = {}
    cells = []
    for where, fields in _nested_entries(path) if is_nested else _table_entries(path):
        name, description, synonyms, above = map(fields.get, _FIELDS)
        if isinstance(name, list | dict) or isinstance(description, list | dict):
            raise InputError(f"{where}: a name and a description must each be one text. {_SHAPE}")
        name = clean_name(cell_text(name))
        meaning = Meaning(" ".join(clean_name(cell_text(description)).split()), _listed(synonyms, where))
        cells.append((name, above, _listed(above, where)))
        if not name:
            raise InputError(f"{where} has no name. {_SHAPE}")
        if meanings.setdefault(name, meaning) != meaning:
            raise InputError(f"{where}: {name!r} is listed twice, in different words. Keep one.")
    source = "The table of labels" if is_frame(path) else path
    if not meanings:
        raise InputError(f"{source} lists no label. {_SHAPE}")
    MAX_LABELS.check(len(meanings), source)
    parents: dict[str, list[str]] = {}
    for name, cell, parts in cells:
        whole = "" if isinstance(cell, list) else clean_name(cell_text(cell))
        # A comma may be part of a name, such as "Food, Beverages & Tobacco".
        is_one = whole in meanings or (re.fullmatch(r"[^[|;\n]+", whole) and set(parts) - meanings.keys())
        # R and others write NA where there is no parent.
        own = [one for one in ([whole] if is_one else parts) if one in meanings or one.lower() not in MISSING]
        parents.setdefault(name, []).extend(own)
    top_down(parents, source)
    return meanings, parents


def _listed(cell: Any, where: str) -> tuple[str, ...]:
    if isinstance(cell, dict):
        raise InputError(f"{where}: synonyms and parents must be a list, or a text with | between them.")
    if not isinstance(cell, list):
        text = cell_text(cell)
        # A comma may be part of a synonym, so it separates only where nothing else does.
        cell = re.split(r"[|;\n]" if re.search(r"[|;\n]", text) else ",", text)
    # A list that was saved as text leaves its brackets and quotes behind.
    return tuple(dict.fromkeys(filter(None, (clean_name(cell_text(one)).strip("[]'\" ") for one in cell))))


def _fields(keys: list[str], where: object) -> dict[str, str]:
    """The column or key of each field that has one."""
    by_loose_name = {loose_name(key): key for key in keys}
    found = {
        field: by_loose_name[known[0]]
        for field, names in _FIELDS.items()
        if (known := [name for name in names if name in by_loose_name])
    }
    if found and (unused := [key for key in keys if key not in found.values()]):
        log.warning("%s: %s is not used. %s", where, some_of(unused), _SHAPE)
    return found


def _table_entries(path: Any) -> Iterator[_Entry]:
    block = _read_table(path, header=None)
    table = block.table
    if len(table.columns) == 1 and loose_name(table.columns[0]) not in _FIELDS["name"]:
        block = _read_table(path, header=False)
        columns = {"name": block.table.columns[0]}
    else:
        columns = _fields([name for name in table.columns if name not in table.unnamed], table.path)
        if len(table.columns) == 1 and not is_frame(path):
            log.info("%s: %r is taken for the header, not for a label.", table.path, table.columns[0])
    if "name" not in columns:
        raise InputError(
            f"{table.path} has no column called 'name' or 'label'; it has {some_of(table.columns)}. Give it "
            "a header with name and, if you like, description, synonyms and parent."
        )
    for position, number in enumerate(block.numbers):
        cells = {field: block.cells(column)[position] for field, column in columns.items()}
        if any(map(cell_text, cells.values())):
            yield f"{table.path}, {table.unit} {number}", cells


def _read_table(path: Any, header: bool | None) -> Block:
    # Naming the columns lets the reader find the header below a title.
    options = ReadOptions(header=header, text_columns=[name for names in _FIELDS.values() for name in names])
    return read_table(identify(path, options, "text", need_labels=False))


def _nested_entries(path: Any) -> Iterator[_Entry]:
    root = _yaml_nodes(path := Path(path).expanduser())

    def plain(node: Any, depth: int = 2) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return "" if not node.style and node.value in _BLANK else node.value
        if not depth:
            raise InputError(f"{path}, line {node.start_mark.line + 1} is nested too deeply. {_SHAPE}")
        if isinstance(node, yaml.SequenceNode):
            return [plain(item, 0) for item in node.value]
        return {plain(key, 0): plain(value, depth - 1) for key, value in node.value}

    if isinstance(root, yaml.MappingNode) and [key.value for key, _ in root.value] == ["labels"]:
        root = root if isinstance(root.value[0][1], yaml.ScalarNode) else root.value[0][1]
    if isinstance(root, yaml.ScalarNode):
        raise InputError(f"{path} must be a list of labels, or hold one `name: description` a line.")
    items = root.value if root else []
    if isinstance(root, yaml.MappingNode) and _is_one_label([plain(key, 0) for key, _ in items]):
        items = [root]
    for item in items:
        key, node = item if isinstance(item, tuple) else (None, item)
        where = f"{path}, line {(key or node).start_mark.line + 1}"
        name, value = key and plain(key, 0), plain(node)
        if name and isinstance(value, list) and (len(items) == 1 or loose_name(name) in LABEL_NAMES):
            raise InputError(
                f"{where}: the list under {name!r} could be labels, or the synonyms of one. Keep only a list "
                f"of labels in the file, or write `{name}: {{synonyms: [...]}}`."
            )
        yield where, _nested_fields(where, name, value)


def _is_one_label(keys: list[str]) -> bool:
    """Whether these keys are a name and its other fields, rather than labels that are called so."""
    loose = set(map(loose_name, keys))
    others = loose - set(_FIELDS["name"])
    return len(loose) == len(others) + 1 > 1 and others <= set().union(*_FIELDS.values())


def _nested_fields(where: str, name: str | None, value: Any) -> dict[str, Any]:
    """The fields in one item of a list, which has no `name` of its own, or of a mapping."""
    if not isinstance(value, dict):
        field = "synonyms" if isinstance(value, list) else "description"
        return {"name": value} if name is None else {"name": name, field: value}
    fields = {field: value[key] for field, key in _fields(list(value), where).items()}
    if name is None and len(value) == 1 and not fields:
        return _nested_fields(where, *value.popitem())
    if value and not fields:
        raise InputError(f"{where}: {some_of(value)} is not understood. {_SHAPE}")
    return fields if name is None else fields | {"name": name}
