"""A tiny generated copy of every benchmark, in its native layout.

With `--data.root ROOT --data.allow_partial true`, each benchmark finds all its files and downloads nothing.
"""

import gzip
import json
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from scipy.io import savemat

from slp_lightning.data.benchmarks import ren_cecps, semeval
from slp_lightning.data.benchmarks.tables import TABLE_SETS
from slp_lightning.data.benchmarks.voc import LABELS as VOC_LABELS

_TOPICS = ["earn", "grain", "wheat", "cocoa", "tin"]
_EMOTIONS = ["neutral", "joy", "anger", "grief", "pride"]
# A text names its labels, so a model that knows these words can learn them.
LABEL_WORDS = sorted({*_TOPICS, *_EMOTIONS, *semeval.LABELS, *ren_cecps.LABELS})


def write_tiny_copies(root):
    root = Path(root)
    for write in (_reuters, _semeval, _goemotions, _ren_cecps, _tag_sets, _voc, _coco, _tables):
        write(root)
    return root


def labels_of(row, names):
    """The labels of a row: each name in turn, and on every other row the first name too."""
    return list(dict.fromkeys([names[row % len(names)], *names[: row % 2]]))


def _text(row, names):
    return f"story {row} about {' and '.join(labels_of(row, names))}"


def _write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))


def _reuters(root):
    topics = _TOPICS
    names = [f"test/{row}" for row in range(10)] + [f"training/{row}" for row in range(10, 50)]
    (root / "reuters").mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(root / "reuters" / "reuters.zip", "w") as archive:
        lines = [" ".join([name, *labels_of(row, topics)]) for row, name in enumerate(names)]
        lines[0] += " earn"
        archive.writestr("reuters/cats.txt", "\n".join(lines) + "\n")
        for row, name in enumerate(names):
            archive.writestr(f"reuters/{name}", f"CAFÉ &lt;CF>\n  {_text(row, topics)}\n".encode("latin-1"))


def _semeval(root):
    names = semeval.LABELS
    for file, rows in zip(semeval.FILES, (range(33), range(33, 44), range(44, 55)), strict=True):
        lines = [["ID", "Tweet", *names]]
        for row in rows:
            flags = [str(int(name in labels_of(row, names))) for name in names]
            lines.append([f"2018-En-{row}", f'"{_text(row, names)}', *flags])
        _write(root / "semeval2018" / file, "".join("\t".join(line) + "\r\n" for line in lines))


def _goemotions(root):
    names = _EMOTIONS
    _write(root / "goemotions" / "emotions.txt", "\n".join(names))
    for split, rows in {"train": range(30), "dev": range(30, 40), "test": range(40, 50)}.items():
        positions = [",".join(map(str, labels_of(row, range(len(names))))) for row in rows]
        lines = [
            f'"{_text(row, names)}\t{cell}\tid{row}\n' for row, cell in zip(rows, positions, strict=True)
        ]
        _write(root / "goemotions" / f"{split}.tsv", "".join(lines))


def _ren_cecps(root):
    names = ren_cecps.LABELS

    def intensities(labels):
        return "".join(f"<{name.title()}>{0.3 * (name in labels)}</{name.title()}>" for name in names)

    for post in range(20):
        sentences = "".join(
            f'<sentence S="{"" if row == 7 else f"今天{_text(row, names)}"}">'
            f'<Keywords Joy="0.9">天</Keywords>{intensities(labels_of(row, names))}</sentence>'
            for row in range(3 * post, 3 * post + 3)
        )
        body = f'<title T="晴天">{intensities(names)}</title>'
        body += f"<paragraph>{intensities(names)}{sentences}</paragraph>"
        xml = f'<?xml version="1.0" encoding="UTF-8"?><document>{intensities(names)}{body}</document>'
        _write(root / "ren_cecps" / "xml" / f"cet_{post}.xml", xml, "utf-8-sig" if post == 0 else "utf-8")


def tagged_rows(rows):
    names = ["bread", "cast-iron", "eggs", "tea"]
    return [{"id": f"q{row}", "text": _text(row, names), "tags": labels_of(row, names)} for row in rows]


def _tag_sets(root):
    for folder in ("cooking", "tib_sid"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for cooking, tib_sid, rows in (("train", "train", range(40)), ("test", "dev", range(40, 50))):
        lines = [f"{row['id']},{row['text']},{'|'.join(row['tags'])}" for row in tagged_rows(rows)]
        content = gzip.compress("\n".join(["id,text,tags", *lines]).encode())
        (root / "cooking" / f"{cooking}.csv.gz").write_bytes(content)
        pq.write_table(pa.Table.from_pylist(tagged_rows(rows)), root / "tib_sid" / f"{tib_sid}.parquet")


def _image(path, row, num_labels):
    """Noise, with a bright stripe for each of the row's labels."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(row).integers(32, size=(24, 32, 3), dtype=np.uint8)
    for label in labels_of(row, range(num_labels)):
        pixels[:, 6 * label : 6 * label + 6, label % 3] = 255
    Image.fromarray(pixels).save(path)


def _voc(root):
    for year, split, rows in (("VOC2012", "trainval", range(24)), ("VOC2007", "test", range(24, 32))):
        folder = root / "voc" / "VOCdevkit" / year
        for row in rows:
            objects = "".join(
                f"<object><name>{name}</name><difficult>1</difficult><part><name>head</name></part></object>"
                for name in labels_of(row, VOC_LABELS[:5])
            )
            _write(folder / "Annotations" / f"{row:06}.xml", f"<annotation>{objects}</annotation>")
            _image(folder / "JPEGImages" / f"{row:06}.jpg", row, 5)
        _write(folder / "ImageSets" / "Main" / f"{split}.txt", "".join(f"{row:06}\n" for row in rows))
    _write(root / "mlt_splits" / "voc_mlt" / "train_ids.txt", "".join(f"{row:06}\n" for row in range(12)))


def _coco(root):
    categories = {1: "person", 3: "car", 10: "traffic light", 90: "toothbrush"}
    for split, rows in (("train2017", range(1, 17)), ("val2017", range(17, 25))):
        boxes = [(row, category, 4) for row in rows for category in labels_of(row, list(categories))]
        boxes.append((rows[0], 90, 0.5))
        document = {
            "images": [{"id": row, "file_name": f"{row:012}.jpg"} for row in rows],
            "annotations": [
                {"image_id": row, "category_id": category, "bbox": [0, 0, side, side], "area": side**2}
                for row, category, side in boxes
            ],
            "categories": [{"id": key, "name": name} for key, name in categories.items()],
        }
        _write(root / "coco" / "annotations" / f"instances_{split}.json", json.dumps(document))
        for row in rows:
            _image(root / "coco" / split / f"{row:012}.jpg", row, len(categories))
    _write(root / "mlt_splits" / "coco_mlt" / "train_ids.txt", "".join(f"{row}\n" for row in range(1, 13)))


def _tables(root):
    labels = [f"class{number:02}" for number in range(1, 5)]
    targets = np.array([[name in labels_of(row, labels) for name in labels] for row in range(120)], dtype=int)
    rng = np.random.default_rng(0)
    features = (targets @ rng.random((4, 6)) + rng.random((120, 6))).round(3)
    for table_set in TABLE_SETS.values():
        files = table_set.forms[0]
        first = root / files[0]
        first.parent.mkdir(parents=True, exist_ok=True)
        if first.suffix == ".mat":
            parts = {"train": slice(90), "test": slice(90, None)}
            matrices = {"X": features, "Y": targets}
            savemat(first, {f"{key}_{part}": matrices[key][parts[part]] for key in "XY" for part in parts})
            continue
        if not table_set.label_columns:
            xml = "".join(f'<label name="{name}"/>' for name in reversed(labels))
            xml = f'<labels xmlns="http://mulan.sourceforge.net/labels">{xml}</labels>'
            _write(first if first.suffix == ".xml" else first.parent / f"{first.parent.name}.xml", xml)
        parts = [file for file in files if file.endswith(".arff")]
        blocks = np.array_split(np.hstack([features, targets]), len(parts))
        for part, block in zip(parts, blocks, strict=True):
            lines = ["@relation tiny", *(f"@attribute a{column} numeric" for column in range(6))]
            lines += [*(f"@attribute {name} {{0,1}}" for name in labels), "@data"]
            for row in block:
                entries = ",".join(f"{column} {value:g}" for column, value in enumerate(row) if value)
                lines.append(
                    f"{{{entries}}}" if "sparse" in part else ",".join(f"{value:g}" for value in row)
                )
            _write(root / part, "\n".join(lines) + "\n")
