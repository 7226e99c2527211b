"""Finding images without opening them: in a table's cells, a folder, a COCO file or a Pascal VOC folder.

In COCO and VOC, the kinds of object in an image are its labels.
"""

import logging
import os
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from slp_lightning.data.formats.files import read_lines, read_xml
from slp_lightning.data.formats.names import IMAGE_SUFFIXES, has_image_suffix
from slp_lightning.data.formats.options import InputFile
from slp_lightning.data.formats.rows import Rows, encode_labels, unlabelled_rows
from slp_lightning.errors import InputError, some_of
from slp_lightning.preprocessing.cells import cell_text, clean_name
from slp_lightning.preprocessing.inputs import EmbeddedImage
from slp_lightning.utils.limits import MAX_ROWS

log = logging.getLogger(__name__)

_MAX_FOLDERS = 100
# Unlike `Path.is_file`, this does not raise for a name that no file could have.
is_file = os.path.isfile
# How PNG, JPEG, GIF, WebP, BMP, TIFF and AVIF files start.
_SIGNATURE = re.compile(
    rb"(?s)\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|BM....\0{4}|II\*\0|MM\0\*|....ftypavif"
)


def image_in_cell(cell: Any) -> Any:
    """The image, if a cell holds an image file's bytes or Hugging Face's object of `bytes` and `path`."""
    if isinstance(cell, dict) and cell.keys() == {"bytes", "path"}:
        return EmbeddedImage(cell["bytes"], cell["path"] or "(image)") if cell["bytes"] else cell["path"]
    return EmbeddedImage(cell, "(image)") if isinstance(cell, bytes) and _SIGNATURE.match(cell) else cell


def image_path(root: Path, cell: str) -> Path:
    """The file that a table's path means, even if it is from Windows or Label Studio, or lacks its suffix."""
    names = [cell, cell.replace("\\", "/")]
    if served := re.fullmatch(r"/data/(?:upload/|local-files/\?d=)(.+)", cell):
        names += [unquote(served[1]), unquote(served[1]).rpartition("/")[2]]
    if not has_image_suffix(cell):
        names += [names[1] + suffix for suffix in (*IMAGE_SUFFIXES, ".JPG", ".JPEG", ".PNG")]
    return next((root / name for name in names if is_file(root / name)), root / cell)


def folders_holding(parent: Path, cells: Sequence[str]) -> list[Path]:
    """Of a folder and those in it, the ones that have an image for one of the first few of these cells."""
    folders = [parent, *sorted(islice(parent.glob("[!.]*/"), _MAX_FOLDERS))]
    paths = {folder: [image_path(folder, cell) for cell in cells[:5]] for folder in folders}
    return [
        folder for folder in folders if any(has_image_suffix(p.name) and is_file(p) for p in paths[folder])
    ]


def find_image_root(source: InputFile, cells: Sequence[str], likely: Sequence[Path] = ()) -> Path:
    """The folder that the option names, or else the one near the file that holds most of these images."""
    if setting := source.options.image_root:
        return Path(setting).expanduser().absolute()
    path, trained = source.path, source.before.options.get("image_root")
    here = path.absolute().parent
    roots = [Path(root).expanduser().absolute() for root in (*likely, trained, here, here / "images") if root]
    found = [sum(is_file(image_path(root, cell)) for cell in cells[:50]) for root in roots]
    if any(found):
        best = [root for root, count in zip(roots, found, strict=True) if count == max(found)]
        # Cameras reuse names, so new images may be called as those of the training folder are.
        folders = list({image_path(root, cells[0]).resolve(): root for root in best}.values())
        if not trained or "image_root" in source.given or len(folders) == 1:
            return best[0]
    else:
        folders = folders_holding(here, cells)
    if len(folders) > 1:
        raise InputError(f"{path}: its images could be in {some_of(folders)}. Choose with --data.image_root.")
    return next(root for root in (*folders, *roots) if root.is_dir())


def find_images(folder: Path) -> list[Path]:
    """The images of a folder and its subfolders, sorted. Hidden files, such as macOS adds, do not count."""
    found, visited = [], set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if name[0] != "." and name != "__MACOSX")
        found += [Path(parent, name) for name in files if name[0] != "." and has_image_suffix(name)]
    return sorted(found)


def read_images(path: Path) -> Rows:
    """One image, or a folder of them."""
    # Imported late, so that `inspect` does not wait for Pillow.
    from slp_lightning.preprocessing.images import check_images

    if path.is_file():
        return unlabelled_rows("image", [path], [path.name])
    check_images(files := find_images(path), fix="Restore these files, or move them out of the folder.")
    return unlabelled_rows("image", files, [file.relative_to(path).as_posix() for file in files])


def is_coco(document: object) -> bool:
    """Whether parsed JSON has COCO's shape. A plain list of records under "images" has its own labels."""
    if not isinstance(document, dict) or not isinstance(images := document.get("images"), list):
        return False
    keys = {key for image in images if isinstance(image, dict) for key in image}
    is_bare = {"id", "file_name"} <= keys and keys.isdisjoint({"labels", "tags"})
    return "annotations" in document or "categories" in document or is_bare


def read_coco(source: InputFile) -> Rows:
    """Read a parsed COCO file. Every category is a label, in id order. The images are not opened."""
    path, document, need_labels = source.path, source.document, source.need_labels
    files = _by_id(document, "images", "file_name", path)
    MAX_ROWS.check(len(files), path)
    name_of = _by_id(document, "categories", "name", path) if need_labels else {}
    labels: dict[str, list[str]] = {image_id: [] for image_id in files}
    for number, item in enumerate(_entries(document, "annotations", path) if need_labels else [], 1):
        image_id, category_id = cell_text(item.get("image_id")), cell_text(item.get("category_id"))
        if image_id not in files or category_id not in name_of:
            raise InputError(
                f"{path}: annotation {number} has category {category_id} and image {image_id}. Both must be "
                "listed, in 'categories' and in 'images'."
            )
        labels[image_id].append(clean_name(name_of[category_id]))
    # Shorter first puts whole numbers in their order, whether or not they are written as strings.
    names = dict.fromkeys(
        clean_name(name_of[key]) for key in sorted(name_of, key=lambda key: (len(key), key))
    )

    here, split = path.absolute().parent, path.name.split(".")[0].rpartition("_")[2]
    likely = [
        up / to for to in (split, f"images/{split}", "", "images", "data") for up in (here, here.parent)
    ]
    root = find_image_root(source, list(files.values()), likely)
    paths = [root / name.replace("\\", "/") for name in files.values()]
    return Rows("image", paths, list(files), *encode_labels(list(labels.values()), list(names)))


def _entries(document: Any, section: str, path: Path) -> list[dict[str, Any]]:
    entries = document.get(section) if isinstance(document, dict) else None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{path} has no list of objects under {section!r}, which a COCO file needs.")
    return entries


def _by_id(document: Any, section: str, key: str, path: Path) -> dict[str, str]:
    values = {}
    for number, entry in enumerate(_entries(document, section, path), 1):
        if not (own := cell_text(entry.get("id"))) or own in values or not cell_text(entry.get(key)):
            raise InputError(
                f"{path}: entry {number} of {section!r} needs a {key!r}, and an 'id' of its own."
            )
        values[own] = str(entry[key])
    return values


def is_voc(path: Path) -> bool:
    """Whether this is a VOC folder, a list of ids inside one, or a folder of images with their XML files."""
    if not path.is_dir():
        return path.suffix.lower() == ".txt" and path.absolute().parent.parent.name == "ImageSets"
    return any(_subfolder(path, "Annotations", "annotations").glob("*.xml"))


def read_voc(path: Path, ids: list[str] | None = None, *, need_labels: bool = True) -> Rows:
    """Read a folder that holds `Annotations` and `JPEGImages`, or a list in its `ImageSets/Main`.

    Args:
        ids: The images to read, in order. By default all, or with `need_labels` all that are annotated.
    """
    if path.is_file():
        # The lists for single classes add a second field to each id.
        ids = [re.sub(r"\s+(-1|0|1)$", "", line.strip()) for line in read_lines(path) if line.strip()]
        path = path.absolute().parents[2]
    annotations, folder = (
        _subfolder(path, "Annotations", "annotations"),
        _subfolder(path, "JPEGImages", "images", "Images"),
    )
    # By the name of the XML file, because its <filename> is often stale.
    images = {file.stem: file for file in sorted(folder.glob("[!.]*")) if has_image_suffix(file.name)}
    annotated = {file.stem for file in annotations.glob("[!.]*.xml")} if need_labels else set(images)
    if ids is None and (left_out := sorted(images.keys() - annotated)):
        log.warning(f"{path}: images with no annotation file are left out: {some_of(left_out)}.")
    ids = sorted(annotated) if ids is None else ids
    MAX_ROWS.check(len(ids), path)
    if need_labels and (missing := [image_id for image_id in ids if image_id not in annotated]):
        raise InputError(f"{annotations} has no XML file for {some_of(missing)}.")
    labels = [object_names(annotations / f"{image_id}.xml") if need_labels else [] for image_id in ids]
    return Rows("image", [images.get(id_, folder / f"{id_}.jpg") for id_ in ids], ids, *encode_labels(labels))


def object_names(path: Path) -> list[str]:
    """The names of a VOC annotation's objects, difficult ones included and their parts not."""
    root = read_xml(path)
    names = [clean_name(item.findtext("name") or "") for item in root.findall("object")]
    if root.tag.lower() != "annotation" or "" in names:
        raise InputError(f"{path} is not a VOC <annotation>, in which each <object> has a <name>.")
    return names


def _subfolder(folder: Path, *names: str) -> Path:
    return next((folder / name for name in names if (folder / name).is_dir()), folder)
