"""Pascal VOC folders: one XML file of objects for each image."""

import logging
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from slp_lightning.data.formats.image_files import find_images, is_file
from slp_lightning.data.formats.names import clean_name
from slp_lightning.data.formats.rows import Rows, encode_labels
from slp_lightning.data.formats.text_files import read_bytes
from slp_lightning.data.formats.xml_files import read_xml
from slp_lightning.errors import InputError, some_of
from slp_lightning.limits import MAX_ROWS

log = logging.getLogger(__name__)

VOC_LABELS = [
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable",
    "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor",
]  # fmt: skip


def object_names(root: Element, where: object) -> list[str]:
    """The distinct names of an annotation's objects, difficult ones included and their parts not."""
    if root.tag.lower() != "annotation":
        raise InputError(f"{where} is not a VOC annotation: it starts with <{root.tag}>, not <annotation>.")
    names = [clean_name(item.findtext("name") or "") for item in root.findall("object")]
    if "" in names:
        raise InputError(f"{where}: object {names.index('') + 1} has no <name>. Name it or remove it.")
    return list(dict.fromkeys(names))


def is_voc(path: Path) -> bool:
    """Whether this is a VOC folder, a list of ids inside one, or a folder of images with their XML files."""
    if not path.is_dir():
        return path.suffix.lower() == ".txt" and path.absolute().parent.parent.name == "ImageSets"
    return next(_annotation_folder(path).glob("*.xml"), None) is not None


def read_voc(
    folder: Path | str, ids: Sequence[str] | None = None, label_names: Sequence[str] | None = None
) -> Rows:
    """Read the labels of a VOC folder. The images are not opened.

    Args:
        folder: The folder that holds `Annotations` and `JPEGImages`, or a list such as
            `ImageSets/Main/train.txt` inside it.
        ids: The images to read, in order. By default those of the list, or else all that are annotated.
        label_names: The labels, in order. By default, those that occur.
    """
    folder, ids = _folder_and_ids(Path(folder), ids)
    annotations, images = _annotation_folder(folder), _images_by_id(folder)
    if ids is None:
        ids = sorted(path.stem for path in annotations.glob("*.xml") if not path.name.startswith("."))
        if left_out := sorted(images.keys() - set(ids)):
            log.warning(f"{folder}: images with no annotation file are left out: {some_of(left_out)}.")
    if not ids:
        raise InputError(f"{annotations} has no annotations to read. A VOC folder holds Annotations/*.xml.")
    MAX_ROWS.check(len(ids), folder)
    if missing := [image_id for image_id in ids if not is_file(annotations / f"{image_id}.xml")]:
        raise InputError(f"{annotations} has no XML file for {some_of(missing)}.")

    labels_by_row = []
    for image_id in ids:
        path = annotations / f"{image_id}.xml"
        labels = object_names(read_xml(path), path)
        if label_names is not None and (strange := [name for name in labels if name not in label_names]):
            raise InputError(f"{path} names {some_of(strange)}, but the labels are {some_of(label_names)}.")
        labels_by_row.append(labels)
    names, targets = encode_labels(labels_by_row, label_names)
    return Rows("image", _paths(folder, ids, images), list(ids), names, targets, layout={"format": "voc"})


def list_voc_images(path: Path) -> tuple[list[str], list[Path]]:
    """The ids and files of a VOC folder or list, whether they are annotated or not."""
    folder, ids = _folder_and_ids(path, None)
    images = _images_by_id(folder)
    ids = sorted(images) if ids is None else list(ids)
    return ids, _paths(folder, ids, images)


def _folder_and_ids(path: Path, ids: Sequence[str] | None) -> tuple[Path, Sequence[str] | None]:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_dir():
        return path, ids
    if not is_voc(path):
        raise InputError(
            f"{path} is neither a VOC folder nor a list such as ImageSets/Main/train.txt in one."
        )
    if ids is None:
        # The lists for single classes add a second field to each id.
        lines = read_bytes(path).decode("utf-8-sig", "replace").splitlines()
        ids = [_without_flag(line.strip()) for line in lines if line.strip()]
    return path.absolute().parents[2], ids


def _without_flag(line: str) -> str:
    image_id, _, flag = line.rpartition(" ")
    return image_id.strip() if image_id and flag in ("-1", "0", "1") else line


def _subfolder(folder: Path, *names: str) -> Path:
    return next((folder / name for name in names if (folder / name).is_dir()), folder)


def _annotation_folder(folder: Path) -> Path:
    return _subfolder(folder, "Annotations", "annotations")


def _image_folder(folder: Path) -> Path:
    return _subfolder(folder, "JPEGImages", "images", "Images")


def _images_by_id(folder: Path) -> dict[str, Path]:
    # By the name of the XML file, because its <filename> is often stale.
    return {path.stem: path for path in find_images(_image_folder(folder), recursive=False)}


def _paths(folder: Path, ids: Sequence[str], images: dict[str, Path]) -> list[Path]:
    image_folder = _image_folder(folder)
    return [images.get(image_id) or image_folder / f"{image_id}.jpg" for image_id in ids]
