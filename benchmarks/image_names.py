"""What label names add on the VOC sample: `python -m benchmarks.image_names FOLDER [--validate] [CASE ...]`.

Each figure is the mAP of `configs/image_names.yaml`, as a mean over draws of the training images. With
`--validate` it is scored on a third of the training images, which is left out, and not on the test images.
FOLDER keeps the images' features and the runs, which are not repeated.
"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from shutil import rmtree

import numpy as np

from slp_lightning.data.benchmarks import PascalVOC
from slp_lightning.data.formats import Rows
from slp_lightning.data.module import Splits
from slp_lightning.runs.fit import fit

# The images drawn for each label, and the number of draws. None takes all images, so only the seed changes.
DRAWS = {1: 5, 5: 5, None: 3}
CASES = ("names", "no_names", "codes", "wrong_names")
# Folds only set the thresholds, which mAP does not depend on.
QUICK = {
    "threshold_folds": 0,
    "report.enabled": False,
    "trainer": {"enable_progress_bar": False, "enable_checkpointing": False},
}


def drawn(train: Rows, images: int | None, rng: np.random.Generator) -> Rows:
    """So many images of each label, which keep their other labels."""
    chosen = [rng.permutation(np.flatnonzero(label))[:images] for label in train.targets.toarray().T]
    return train.take(np.unique(np.concatenate(chosen)))


def names_for(case: str, names: list[str], rng: np.random.Generator) -> list[str]:
    if case == "wrong_names":
        return np.roll(names, rng.integers(1, len(names))).tolist()
    return [f"c{code}" for code in rng.permutation(1000)[: len(names)]] if case == "codes" else names


def measure(case: str, images: int | None, seed: int, splits: Splits, validate: bool, folder: Path) -> float:
    run_dir = folder / ("validation" if validate else "test") / f"{case}-{images or 'all'}-{seed}"
    if not (metrics := run_dir / "metrics.json").exists():
        rmtree(run_dir, ignore_errors=True)
        rng, train, test = np.random.default_rng(seed), splits.train, splits.test
        if validate:
            is_left_out = np.arange(len(train)) % 3 == seed % 3
            train, test = (train.take(np.flatnonzero(part)) for part in (~is_left_out, is_left_out))
        train, names = drawn(train, images, rng), names_for(case, train.label_names, rng)
        settings = {"seed_everything": seed} | ({"model.name_evidence": None} if case == "no_names" else {})
        fit(
            ["configs/image_names.yaml", QUICK, settings],
            ["--run_dir", str(run_dir)],
            splits=Splits(replace(train, label_names=names), test=replace(test, label_names=names)),
            save_model=False,
        )
    return 100 * json.loads(metrics.read_text())["test/map"]


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    root, validating = Path(sys.argv[1]), "--validate" in sys.argv
    os.environ["SLP_CACHE_DIR"] = str(root / "cache")
    (data := PascalVOC(allow_partial=True, val_fraction=0)).prepare_data()
    print(f"| Images a label | {' | '.join(str(images or 'all') for images in DRAWS)} |")
    for one in [case for case in CASES if case in sys.argv] or CASES:
        scores = [
            [measure(one, images, seed, data.splits, validating, root) for seed in range(draws)]
            for images, draws in DRAWS.items()
        ]
        cells = [f"{np.mean(own):.1f} ± {np.std(own, ddof=1):.1f}" for own in scores]
        print(f"| {' | '.join([one, *cells])} |", flush=True)
