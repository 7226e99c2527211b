"""Merging labels by an alias file."""

import csv
import io
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from scipy import sparse

from slp_lightning.data.formats.names import clean_name, loose_name
from slp_lightning.data.formats.rows import Rows, indicator_matrix
from slp_lightning.data.formats.text_files import check_content_size, format_suffix, open_text
from slp_lightning.errors import InputError

_FIRST_HEADERS = ("alias", "from", "old", "oldname", "oldlabel", "source", "synonym", "variant", "original")


def read_aliases(path: Path | str) -> dict[str, str]:
    """Each alias, and the name that it ends up as.

    The file is YAML or JSON (`alias: name`, or `name: [alias, ...]`), or a CSV or TSV of alias and name.
    """
    path = Path(path).expanduser()
    check_content_size(path)
    with open_text(path) as file:
        text = file.read()
    is_mapping = format_suffix(path) in (".yaml", ".yml", ".json")
    aliases: dict[str, str] = {}
    for alias, name in _mapping_pairs(path, text) if is_mapping else _table_pairs(path, text):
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
    targets = sparse.csr_array(rows.targets @ merge).sorted_indices()
    unknown = (
        None if rows.unknown is None else sparse.csr_array(rows.unknown @ merge > targets).sorted_indices()
    )
    return replace(rows, label_names=names, targets=targets, unknown=unknown)


def _mapping_pairs(path: Path, text: str) -> Iterator[tuple[str, str]]:
    import yaml

    try:
        # Nodes keep every name a string (`no`, `1.10`), and show a key that is repeated.
        root = yaml.compose(text.replace("\t", " "), Loader=yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML or JSON: {' '.join(str(error).split())}") from None
    shape = InputError(f"{path} must map each alias to a name (`bugs: bug`), or a name to a list of aliases.")
    if not isinstance(root, yaml.MappingNode):
        raise shape
    for key, value in root.value:
        pairs = (
            [(item, key) for item in value.value] if isinstance(value, yaml.SequenceNode) else [(key, value)]
        )
        for alias, name in pairs:
            if not isinstance(alias, yaml.ScalarNode) or not isinstance(name, yaml.ScalarNode):
                raise shape
            yield alias.value, name.value


def _table_pairs(path: Path, text: str) -> Iterator[tuple[str, str]]:
    first_line = text.strip().partition("\n")[0]
    delimiter = next((mark for mark in "\t;" if mark in first_line), ",")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for number, row in enumerate(reader, 1):
        cells = [cell for cell in row if cell.strip()]
        if len(cells) not in (0, 2):
            raise InputError(
                f"{path}, row {number} must have two cells: an alias, and the name that it takes."
            )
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
