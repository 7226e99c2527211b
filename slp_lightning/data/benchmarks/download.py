"""Fetching public files. Each arrives whole or not at all, and once, however many processes ask for it.

pooch downloads, retries and checks the checksum. A file that is already in place is never checked or
replaced, as its owner may have packed it again.
"""

import logging
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from slp_lightning.data.formats.files import open_zip
from slp_lightning.errors import InputError
from slp_lightning.utils.limits import MAX_UNPACKED_BYTES
from slp_lightning.utils.logging import progress

log = logging.getLogger(__name__)

RETRIES = 3
PARALLEL_DOWNLOADS = 8
Convert = Callable[[Path, Path], None]
"""Reads the folder of an unpacked archive, and writes files into another."""


class Remote(NamedTuple):
    """A public file, with its checksum as `algorithm:hex digest` where one is known."""

    url: str
    checksum: str | None = None


def fetch(remotes: Mapping[Path, Remote], *, allowed: bool = True) -> None:
    """Download those of the files that are missing. When not `allowed`, only say how to get them."""
    if not (missing := [path for path in remotes if not path.exists()]):
        return
    advice = f"Fetch {remotes[missing[0]].url} and save it under that name"
    if len(missing) > 1:
        advice += f" (it is one of {len(missing):,} such files)"

    def download(path: Path) -> None:
        if not path.exists():
            with _downloaded(remotes[path], path.parent, progress_bar=len(missing) == 1) as file:
                # pooch's own file can be read by its owner alone, and a data folder is often shared.
                shutil.copyfile(file, file.with_name("copy")).replace(path)

    with _sole_writer(missing[0], allowed, advice), ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
        list(progress(pool.map(download, missing), "Downloading", len(missing)))


def fetch_archive(
    remote: Remote, folder: Path, expected: Sequence[str], content: str | Convert, *, allowed: bool = True
) -> None:
    """Download a zip or tar archive and make files in `folder` from it, unless the `expected` ones are there.

    Args:
        expected: Some of these files. They are put in place last, so that they show that all are there.
        content: The archive's folder to unpack, or how to convert the archive.
    """
    if not (missing := [name for name in expected if not (folder / name).exists()]):
        return
    convert = f"make {' and '.join(expected)} of it, with the columns id, text and tags (as a|b, or a list)"
    how = convert if callable(content) else f"unpack its {content}/ as {folder}"
    with _sole_writer(folder / missing[0], allowed, f"Fetch {remote.url} and {how}"):
        if all((folder / name).exists() for name in missing):
            return
        with _downloaded(remote, folder, progress_bar=True) as archive:
            files, made = archive.with_name("files"), archive.with_name("made")
            try:
                _unpack(archive, files, remote.url)
                if callable(content):
                    content(files, made)
                else:
                    made = files / content
            except InputError:
                raise
            except Exception as error:  # Whatever is in the archive may be missing or damaged.
                raise OSError(
                    f"the archive is not as it was published ({type(error).__name__}: {error})"
                ) from error
            names = [path.relative_to(made).as_posix() for path in made.rglob("*") if path.is_file()]
            if absent := set(missing).difference(names):
                raise OSError(f"the archive holds no {min(absent)}")
            for name in sorted(names, key=expected.__contains__):
                if not (folder / name).exists():
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (made / name).replace(folder / name)


@contextmanager
def _sole_writer(path: Path, allowed: bool, advice: str) -> Iterator[None]:
    """Hold the lock of `path`'s folder, and turn any failure into advice on getting `path` by hand."""
    try:
        if not allowed:
            raise OSError("downloads are off")
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent / ".download.lock"):
            yield
    except OSError as error:
        raise InputError(
            f"{path} is missing and was not downloaded: {error}.\n"
            f"{advice}, or point SLP_DATA_DIR or --data.root at a folder that has it or can be written to."
        ) from error


@contextmanager
def _downloaded(remote: Remote, folder: Path, progress_bar: bool) -> Iterator[Path]:
    """The file, in a temporary folder inside `folder`."""
    # Imported late, as most runs download nothing.
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)
    if progress_bar:
        log.info("Downloading %s", remote.url)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".download-") as scratch:
        source = pooch.Pooch(scratch, "", {"file": remote.checksum}, {"file": remote.url}, RETRIES)
        downloader = pooch.HTTPDownloader(progressbar=progress_bar, chunk_size=1 << 16)
        try:
            file = source.fetch("file", downloader=downloader)
        except ValueError as error:
            raise OSError(f"{remote.url}: {str(error).rstrip('.')}") from error
        yield Path(file)


def _unpack(archive: Path, folder: Path, url: str) -> None:
    """Unpack the plain files. Links are never made, and nothing can land outside `folder`."""
    if tarfile.is_tarfile(archive):
        with tarfile.open(archive) as tar:
            for size in accumulate(member.size for member in tar):
                MAX_UNPACKED_BYTES.check(size, url)
            # Not `extractall`, which is safe only from Python 3.11.4.
            for member in tar:
                if not (path := (folder / member.name).resolve()).is_relative_to(folder.resolve()):
                    raise ValueError(f"its entry {member.name!r} points outside its folder")
                if member.isfile() and (content := tar.extractfile(member)):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content.read())
    else:
        with open_zip(archive, url) as zipped:
            zipped.extractall(folder)
