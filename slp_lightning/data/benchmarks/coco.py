"""COCO-MLT, the long-tailed cut of MS-COCO 2017 by Wu et al. (2020)."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from slp_lightning.data.benchmarks.base import Benchmark, read_words
from slp_lightning.data.benchmarks.download import Remote, fetch, fetch_archive
from slp_lightning.data.formats.files import read_text, refusing_damage
from slp_lightning.data.formats.image_files import is_file, read_coco
from slp_lightning.data.formats.options import InputFile
from slp_lightning.data.formats.rows import Rows
from slp_lightning.data.module import Splits

# images.cocodataset.org has no certificate of its own, so its S3 bucket is the way to it over HTTPS.
ADDRESS = "https://s3.amazonaws.com/images.cocodataset.org"
ANNOTATIONS = Remote(
    f"{ADDRESS}/annotations/annotations_trainval2017.zip",
    "sha256:113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268",
)
# Plain text, despite its name.
MLT_IDS = Remote(
    "https://raw.githubusercontent.com/wutong16/DistributionBalancedLoss/"
    "14460d0acda6a3e77a8a6a5999b9746243cb1535/appendix/coco/longtail2017/img_id.pkl",
    "sha256:f31e853d2c7b69512c62b65ff1db067a49b3ab86a62f685c7da86b7c3dd04768",
)
MLT_LIST = "mlt_splits/coco_mlt/train_ids.txt"
MLT_IMAGES, TEST_IMAGES, LABELS = 1909, 5000, 80


@dataclass(kw_only=True, eq=False)
class COCOMLT(Benchmark):
    """COCO-MLT: 1,909 long-tailed images of train2017, no validation split, and the 5,000 of val2017."""

    kind = "image"

    def prepare_data(self) -> None:
        fetch({self.path(MLT_LIST): MLT_IDS}, allowed=self.download)
        folder = self.path("coco", "annotations")
        files = ["instances_train2017.json", "instances_val2017.json"]
        fetch_archive(ANNOTATIONS, folder, files, "annotations", allowed=self.download)
        if self.allow_partial and self.path("coco", "train2017").exists():
            return
        test_ids = self._read("val2017").ids
        # Cut-down annotations are a partial copy, which no number of images would make whole.
        if len(test_ids) == TEST_IMAGES:
            # Singly, as the archive of train2017 is 18 GB.
            for split, ids in {"train2017": self._train_ids(), "val2017": test_ids}.items():
                names = [f"{image_id:0>12}.jpg" for image_id in ids]
                folder = self.path("coco", split)
                images = {folder / name: Remote(f"{ADDRESS}/{split}/{name}") for name in names}
                fetch(images, allowed=self.download)

    def read_splits(self) -> Splits:
        train, test = self._read("train2017"), self._read("val2017")
        train, test = _present(train, self._train_ids()), _present(test, test.ids)
        sizes = {
            "training images": (len(train), MLT_IMAGES),
            "test images": (len(test), TEST_IMAGES),
            "labels": (len(train.label_names), LABELS),
        }
        return Splits(train, None, test, self.check_sizes("COCO-MLT", self.path("coco"), sizes))

    def _train_ids(self) -> list[str]:
        return [image_id.lstrip("0") for image_id in read_words(self.path(MLT_LIST))]

    def _read(self, split: str) -> Rows:
        path = self.path("coco", "annotations", f"instances_{split}.json")
        with refusing_damage(path, "COCO file"):
            document = json.loads(read_text(path, "utf-8"))
            document["annotations"] = list(filter(_has_size, document["annotations"]))
        return read_coco(InputFile(path, {"image_root": self.path("coco", split)}, document=document))


def _has_size(annotation: dict[str, Any]) -> bool:
    """The authors ignore objects with no area, or a side under one pixel."""
    return annotation.get("area", 1) > 0 and min(annotation.get("bbox", [1] * 4)[2:]) >= 1


def _present(rows: Rows, ids: list[str]) -> Rows:
    """The rows with these ids whose images are on disk."""
    position = {image_id: row for row, image_id in enumerate(rows.ids) if is_file(rows.inputs[row])}  # type: ignore[index]
    return rows.take(np.array([position[image_id] for image_id in ids if image_id in position], dtype=int))
