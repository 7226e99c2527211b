"""Opening files, whatever their compression and encoding, and parsing XML, within the limits."""

import codecs
import io
import logging
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TextIO
from xml.etree.ElementTree import Element
from zipfile import ZipFile

import charset_normalizer
from defusedxml import ElementTree
from xopen import xopen

from slp_lightning.errors import InputError
from slp_lightning.preprocessing.cells import shorten
from slp_lightning.utils.limits import MAX_ROWS, MAX_TEXT_LENGTH, MAX_UNPACKED_BYTES

log = logging.getLogger(__name__)

_BLOCK = 1 << 20
# More lines than a title and a header take.
_SPARE_LINES = 200
_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".bzip2", ".xz")
_UNICODE = ["utf_8", "utf_16", "utf_16_be", "utf_16_le", "utf_32"]
# The detector's own 0.2 rejects short lines of Finnish or Portuguese. Other scripts score about 1 or more.
_MAX_CHAOS = 0.9


def format_suffix(path: Path) -> str:
    """The suffix that tells a file's format.

    >>> format_suffix(Path("Tickets.CSV.gz"))
    '.csv'
    """
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in _COMPRESSED_SUFFIXES else name.suffix


class _Unpacked(io.RawIOBase):
    """A decompressing stream that stops at the limit."""

    def __init__(self, stream: Any, path: Path) -> None:
        self._stream, self._path, self._size = stream, path, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with refusing_damage(self._path, "compressed file"):
            count: int = self._stream.readinto(buffer)
        self._size += count
        MAX_UNPACKED_BYTES.check(self._size, self._path)
        return count


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Open a file, unpacking gzip, bzip2 and xz. Its first bytes decide, as names often mislead."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    # Given a stream that has no name, xopen goes by the content.
    with file, open(file.fileno(), "rb", closefd=False) as raw, xopen(raw, "rb", threads=0) as content:
        yield raw if content is raw else io.BufferedReader(_Unpacked(content, path), _BLOCK)


@contextmanager
def open_seekable(path: Path) -> Iterator[BinaryIO]:
    """Like `open_bytes`, for formats that are not read from front to back."""
    with open_bytes(path) as file:
        if file.seekable():
            yield file
            return
        with tempfile.TemporaryFile() as unpacked:
            shutil.copyfileobj(file, unpacked)
            unpacked.seek(0)
            yield unpacked


def open_zip(file: Path | BinaryIO, where: object) -> ZipFile:
    """Open a zip archive, unless it is too large. No member is ever unpacked past its declared size."""
    archive = ZipFile(file)
    MAX_UNPACKED_BYTES.check(sum(member.file_size for member in archive.infolist()), where)
    return archive


def _check_content_size(path: Path) -> None:
    """Refuse a file that is too large to be read whole, without holding any of it."""
    with open_bytes(path) as file:
        if file.seekable():
            MAX_UNPACKED_BYTES.check(file.seek(0, io.SEEK_END), path)
        while file.read(_BLOCK):
            pass


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a text file with its line ends as they are. The encoding is found, unless given."""
    encoding = encoding or find_encoding(path)
    with open_bytes(path) as file:
        try:
            yield io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf-8" else encoding, newline="")
        except UnicodeError as error:
            raise InputError(
                f"{path} is not {encoding} text ({getattr(error, 'reason', error)}). Save it as UTF-8, "
                "or name its encoding with --data.encoding."
            ) from None


def read_text(path: Path, encoding: str | None = None) -> str:
    """A whole text file, unless it is too large."""
    _check_content_size(path)
    with open_text(path, encoding) as file:
        return file.read()


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The lines of a file. One that is too long is refused before the rest of it is read."""
    limit = MAX_TEXT_LENGTH.value
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(partial(file.readline, limit + 1), ""), 1):
            if len(line) > limit:
                raise MAX_TEXT_LENGTH.exceeded(f"{path}, line {number:,}")
            # Files that were joined may have a byte-order mark in the middle.
            yield line.lstrip("\ufeff")


def count_rows(path: Path, encoding: str, quoted: bool = False) -> int:
    """Nearly the number of rows, and no more, found without parsing them. Too many are refused.

    Args:
        quoted: Whether a line break between double quotes is part of a row.
    """
    count, in_quotes = -_SPARE_LINES, False
    with open_text(path, encoding) as file:
        while block := file.read(_BLOCK):
            if quoted:
                parts = block.split('"')
                block = '"'.join(parts[in_quotes::2])
                in_quotes ^= len(parts) % 2 == 0
            # Blank lines, comments and the declarations of ARFF are not rows.
            count += len(re.findall(r"\n(?=[^\r\n#%@])", block))
            MAX_ROWS.check(count, path)
    return max(count, 0)


def find_encoding(path: Path, otherwise: str | None = None) -> str:
    """UTF-8, UTF-16 or UTF-32 if the file is; else `otherwise`, or Windows-1252 if that is plausible."""
    try:
        "a".encode(otherwise or "utf-8")
    except (LookupError, UnicodeError):
        raise InputError(f"--data.encoding is {otherwise!r}, which is not an encoding. Try cp1252.") from None
    if (doubtful := _first_doubtful_block(path)) is None:
        return "utf-8"
    line, sample, is_mixed = doubtful
    is_wide = b"\0" in sample
    candidates = _UNICODE if is_wide else ["cp1252"]
    found = charset_normalizer.from_bytes(sample, cp_isolation=candidates, threshold=_MAX_CHAOS).best()
    if otherwise and (found is None or not is_wide):
        return otherwise
    if found is None or is_mixed:
        problem = "the file is UTF-8, but this line is not" if is_mixed else "not Unicode or Windows-1252"
        raise InputError(
            f"{path}, line {line:,}: {problem}. Save it as UTF-8, or name its encoding with --data.encoding "
            "(such as gbk, shift_jis or cp1251). If it is not a text file, save it as .xlsx or .parquet."
        )
    if not is_wide:
        log.warning(
            f"{path} is not UTF-8, and is read as Windows-1252: line {line:,} is "
            f"{shorten(str(found).splitlines()[0])}. If that looks wrong, set --data.encoding."
        )
    return codecs.lookup(found.encoding).name


def _first_doubtful_block(path: Path) -> tuple[int, bytes, bool] | None:
    """Where a file stops being plain UTF-8: the line, a sample, and whether other lines are UTF-8."""
    decoder, line, has_utf8 = codecs.getincrementaldecoder("utf-8")(), 1, False
    with open_bytes(path) as file:
        block = file.read(_BLOCK)
        # UTF-16 has zero bytes, which are valid UTF-8. Its sample ends with a line, so no character is cut.
        if block.count(0) > len(block) / 100 or block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return line, block[: block.rfind(b"\n\0") // 2 * 2] if len(block) == _BLOCK else block, False
        try:
            while block:
                has_utf8 |= not decoder.decode(block).isascii()
                line += block.count(b"\n")
                block = file.read(_BLOCK)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            lines = [text for text in error.object.splitlines() if not text.isascii()]
            broken = [text for text in lines if text.decode(errors="ignore").encode() != text]
            line += error.object.count(b"\n", 0, error.start)
            return line, b"\n".join(broken), has_utf8 or len(broken) < len(lines)
    return None


def read_xml(path: Path) -> Element:
    """The root element of a small XML file. Entities are refused."""
    _check_content_size(path)
    with open_bytes(path) as file, refusing_damage(path, "XML file"):
        # Editors leave blank lines above the declaration, which XML forbids.
        root: Element = ElementTree.fromstring(file.read().lstrip())
    return root


@contextmanager
def refusing_damage(path: Path, what: str) -> Iterator[None]:
    """Report a parser's failure as a damaged file of the kind `what`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The parsers pass on whatever a damaged part raises.
        raise InputError(f"{path} is not a readable {what} ({error}). Copy or save it again.") from None
