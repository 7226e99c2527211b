"""The cells of an xlsx file, streamed.

openpyxl's reader takes several times as long, holds every text of the workbook in memory, and cannot tell a
formula that was never computed from an empty cell. It is used here for dates only.
"""

import posixpath
import re
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any
from xml.parsers import expat
from zipfile import ZipFile

from defusedxml import ElementTree

from slp_lightning.data.formats.table import Record

_BLOCK = 1 << 16
_MAX_COLUMNS = 16384
_BUILT_IN_DATES = {str(code) for code in (*range(14, 23), *range(27, 37), 45, 46, 47, *range(50, 59))}
_ESCAPE = re.compile(r"_x(00[0-9A-Fa-f]{2})_")


@dataclass(frozen=True)
class Sheet:
    title: str
    visible: bool
    member: str


class Workbook:
    """An open xlsx archive.

    Args:
        archive: The file.
        scratch: An empty file for the workbook's shared texts, so that they need not fit in memory.

    Attributes:
        sheets: Its worksheets, in order.
        first_uncomputed_row: The first row read that has a formula with no stored result.
    """

    def __init__(self, archive: ZipFile, scratch: IO[bytes]) -> None:
        self._archive, self._scratch = archive, scratch
        self.first_uncomputed_row: int | None = None
        main = dict(self._links("").values())["officeDocument"]
        book, links = ElementTree.fromstring(archive.read(main)), self._links(main)
        self.sheets = []
        for sheet in book.iterfind("{*}sheets/{*}sheet"):
            role, member = links[next(value for key, value in sheet.items() if key.endswith("}id"))]
            if role == "worksheet":
                self.sheets.append(
                    Sheet(sheet.get("name", ""), sheet.get("state", "visible") == "visible", member)
                )
        self._from_1904 = any(
            item.get("date1904") in ("1", "true") for item in book.iterfind("{*}workbookPr")
        )
        parts = dict(links.values())
        self._formats = self._number_formats(parts["styles"]) if "styles" in parts else {}
        self._offsets = array("q", [0])
        if "sharedStrings" in parts:
            self._store_texts(parts["sharedStrings"])

    def rows(self, sheet: Sheet) -> Iterator[Record]:
        """Each row's number and its cells, up to the last that is filled."""
        done: list[Record] = []
        cells: list[Any] = []
        number, column = 0, 0
        cell: dict[str, str] = {}
        found: dict[str, str] = {}

        def start(tag: str, attributes: dict[str, str]) -> None:
            nonlocal cell, cells, column, number
            if tag == "c":
                cell = attributes
                column = _column_number(cell["r"].rstrip("0123456789")) if "r" in cell else column + 1
                found.clear()
            elif tag == "row":
                cells, number, column = [], int(float(attributes.get("r", number + 1))), 0

        def end(tag: str, text: str) -> None:
            if tag in ("v", "t", "f"):
                found[tag] = found.get(tag, "") + text
            elif tag == "c" and found and (value := self._value(cell, found, number)) != "":
                cells.extend([None] * (column - len(cells)))
                cells[column - 1] = value
            elif tag == "row":
                done.append((number, cells))

        for _ in self._parse(sheet.member, start, end):
            yield from done
            done.clear()

    def _value(self, cell: dict[str, str], found: dict[str, str], row: int) -> Any:
        kind, text = cell.get("t", "n"), found.get("v") or found.get("t", "")
        if not text:
            if found.get("f") and kind != "str":
                # Scripts write such a formula for any text that starts with "=".
                self.first_uncomputed_row = self.first_uncomputed_row or row
                return "=" + found["f"]
            return ""
        if kind == "s":
            start, stop = self._offsets[int(text)], self._offsets[int(text) + 1]
            self._scratch.seek(start)
            return self._scratch.read(stop - start).decode()
        if kind == "b":
            return text in ("1", "true")
        if kind != "n":
            return _unescape(text)
        number = int(text) if text.isdecimal() else float(text)
        shown_as = self._formats.get(cell.get("s", "0"))
        if shown_as == "date":
            return self._date(number)
        # An id shown as 00042 is stored as 42.
        return text.zfill(len(shown_as)) if shown_as and text.isdecimal() else number

    def _date(self, serial: float) -> Any:
        from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel

        try:
            return from_excel(serial, MAC_EPOCH if self._from_1904 else WINDOWS_EPOCH)
        except (OverflowError, ValueError):
            return serial

    def _links(self, member: str) -> dict[str, tuple[str, str]]:
        """The role and the member of each part that a part refers to, by the id of the link."""
        folder, name = posixpath.split(member)
        links = ElementTree.fromstring(self._archive.read(posixpath.join(folder, "_rels", f"{name}.rels")))
        return {
            link.attrib["Id"]: (
                posixpath.basename(link.attrib["Type"]),
                posixpath.normpath(posixpath.join(folder, link.attrib["Target"])).lstrip("/"),
            )
            for link in links
        }

    def _number_formats(self, member: str) -> dict[str, str]:
        """By style, the two formats that change what a number means: "date", and a run of zeros."""
        styles = ElementTree.fromstring(self._archive.read(member))
        meanings = dict.fromkeys(_BUILT_IN_DATES, "date")
        for item in styles.iterfind("{*}numFmts/{*}numFmt"):
            code = item.get("formatCode", "")
            is_date = re.search("[dmyhs]", re.sub(r'"[^"]*"|\[[^\]]*\]|[\\_*].', "", code), re.IGNORECASE)
            meanings[item.get("numFmtId")] = "date" if is_date else code if re.fullmatch("00+", code) else ""
        in_use = enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
        return {str(position): meanings.get(style.get("numFmtId"), "") for position, style in in_use}

    def _store_texts(self, member: str) -> None:
        runs: list[str] = []

        def end(tag: str, text: str) -> None:
            if tag == "t":
                runs.append(text)
            elif tag == "si":
                size = self._scratch.write(_unescape("".join(runs)).encode())
                self._offsets.append(self._offsets[-1] + size)
                runs.clear()

        for _ in self._parse(member, lambda tag, attributes: None, end):
            pass

    def _parse(
        self, member: str, start: Callable[[str, dict[str, str]], None], end: Callable[[str, str], None]
    ) -> Iterator[None]:
        """Call `start` and `end` (with its text) for each element, and pause after each block of the file."""
        pieces: list[str] = []
        in_reading_aid = False

        def on_start(name: str, attributes: dict[str, str]) -> None:
            nonlocal in_reading_aid
            pieces.clear()
            tag = name.partition(":")[2] if ":" in name else name
            # Japanese text comes with its pronunciation, which is not part of the cell.
            in_reading_aid = in_reading_aid or tag == "rPh"
            start(tag, attributes)

        def on_end(name: str) -> None:
            nonlocal in_reading_aid
            tag = name.partition(":")[2] if ":" in name else name
            if in_reading_aid:
                in_reading_aid = tag != "rPh"
            else:
                end(tag, "".join(pieces))

        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = on_start, on_end
        parser.CharacterDataHandler, parser.EntityDeclHandler = pieces.append, _refuse_entity
        with self._archive.open(member) as xml:
            while block := xml.read(_BLOCK):
                parser.Parse(block)
                yield
        parser.Parse(b"", True)
        yield


def _refuse_entity(name: str, *_: object) -> None:
    raise ValueError(f"it declares the XML entity {name}")


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text) if "_x00" in text else text


@lru_cache(maxsize=_MAX_COLUMNS)
def _column_number(letters: str) -> int:
    number = 0
    for letter in letters[:4].upper():
        number = 26 * number + ord(letter) - ord("A") + 1
    if not 1 <= number <= _MAX_COLUMNS:
        raise ValueError(f"there is no column {letters}")
    return number
