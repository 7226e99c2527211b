"""Write a tiny run of each new kind in today's format: `python -m tests.compatibility.record`.

Run it once for each new format version. It leaves alone the runs that a format has already.
"""

import os
import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from slp_lightning.utils.checkpoints import FORMAT_VERSION
from tests.recipes.image_text_model import write_image_text_model
from tests.reranking.topics import topic_rows, write_topics
from tests.runs.mixed_rows import COLUMNS, mixed_rows, write_mixed
from tests.runs.support import (
    QUIET,
    run,
    write_config,
    write_csv,
    write_hierarchy,
    write_images,
    write_recipe,
    write_texts,
)

KEPT = ("best.ckpt", "best.ckpt.private", "last.ckpt", "best_epoch.ckpt", "test_scores.npz", "run.json")
# The kinds of model that changed with today's format, and those that came with format 2.
NEW_KINDS = ("reranked_text", "reranked_table", "mixed", "windows", "hierarchy", "phrases")
KINDS = (
    "reranked_text",
    "reranked_table",
    "reranker_alone",
    "reranker_cues",
    "lora",
    "new_labels",
    "reranked_new_labels",
    "image_names",
)


def write_inputs(kind):
    """The rows, the encoder and the recipe of a kind, in the working folder."""
    if kind == "mixed":
        rows = {"train": mixed_rows(80, 0), "test": mixed_rows(19, 1)}
        data = {split: write_mixed(f"{split}.csv", own) for split, own in rows.items()} | COLUMNS
        settings = {"data": data, "trainer.max_epochs": 2, "threshold_folds": 2, "rerank.sources": None}
        return write_config(Path("recipe.yaml"), {"extends": ["configs/auto/text.yaml"], **QUIET, **settings})
    if kind == "phrases":
        # Long enough for `Mentions` and `WordParts`, and the last test rows for passages.
        def padded(rows, words):
            return [[f"{'and so on ' * words}{text}", "|".join(tags)] for text, tags in rows]

        test = padded(topic_rows(9, 1, 6), 160) + padded(topic_rows(4, 2, 6), 500)
        rows = {"train": padded(topic_rows(80, 0, 6), 160), "test": test}
        data = {split: str(write_csv(f"{split}.csv", ["text", "tags"], own)) for split, own in rows.items()}
        return write_config(
            Path("recipe.yaml"), {"extends": ["configs/auto/many_labels.yaml"], "data": data, **QUIET}
        )
    if kind == "hierarchy":
        return write_hierarchy(Path())
    if kind == "windows":
        return write_recipe(Path(), "text", model__encoder__max_length=4)
    if kind == "lora":
        encoder = {"lora": 2, "pooling": "last", "prompt": "help "}
        return write_recipe(Path(), "text", **{f"model__encoder__{key}": encoder[key] for key in encoder})
    if kind.endswith("new_labels"):
        recipe = write_inputs("reranked_text" if kind.startswith("rerank") else "text_fast")
        Path("labels.yaml").write_text("fraud: {description: my money is gone, synonyms: [scam, help]}")
        write_csv("extra.csv", ["text", "tags"], [["a parcel today", "post"], ["the parcel", "post"]])
        added = {"data.labels": "labels.yaml", "data.extra": "extra.csv"}
        return write_config(Path("with_labels.yaml"), {"extends": [str(recipe)], **added})
    if kind == "image_names":
        data = {"train": write_images(Path("train.csv")), "test": write_images(Path("test.csv"), 19, 2)}
        settings = {
            "data": {split: str(path) for split, path in data.items()},
            "model.encoder": {"name": str(write_image_text_model(Path("siglip"))), "grid": 2},
            "trainer.max_epochs": 2,
        }
        return write_config(Path("recipe.yaml"), {"extends": [f"configs/{kind}.yaml"], **QUIET, **settings})
    if kind == "reranked_table":
        return write_recipe(Path(), "table", rerank=True, threshold_folds=2, model__optimizer__lr=1e-4)
    if kind.startswith("rerank"):
        data = {"train": write_topics("train.csv", 80, 0, 6), "test": write_topics("test.csv", 19, 1, 6)}
        network = {"model.encoder.max_features": 100, "trainer.max_epochs": 2, "threshold_folds": 2}
        recipe, settings = ("text", network) if kind == "reranked_text" else ("many_labels", {})
        return write_config(
            Path("recipe.yaml"),
            {"extends": [f"configs/auto/{recipe}.yaml"], "data": data, **QUIET, **settings},
        )
    if kind != "text_fast":
        return write_recipe(Path(), kind)
    data = {"train": str(write_texts(Path("train.csv"))), "test": str(write_texts(Path("test.csv"), 19, 2))}
    settings = {"extends": ["configs/text_fast.yaml"], "data": data, "model.encoder.max_features": 200}
    return write_config(Path("recipe.yaml"), {**settings, **QUIET, "trainer.max_epochs": 2})


def with_relative_paths(value):
    if isinstance(value, dict):
        return {key: with_relative_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(with_relative_paths, value))
    return value.removeprefix(f"{Path.cwd()}{os.sep}") if isinstance(value, str) else value


def record(kind, target):
    target.mkdir(parents=True)
    run("fit", "-c", write_inputs(kind), "--run_dir", "run")
    for path in (Path("run", name) for name in KEPT):
        if ".ckpt" in path.suffixes and path.exists():
            checkpoint = torch.load(path, weights_only=True)
            key = "config" if "config" in checkpoint else "entries"
            torch.save(checkpoint | {key: with_relative_paths(checkpoint[key])}, target / path.name)
        elif path.exists():
            shutil.copy(path, target)


if __name__ == "__main__":
    folder = Path(__file__).resolve().parent / f"format_{FORMAT_VERSION}"
    for kind in (kind for kind in NEW_KINDS if not (folder / kind).exists()):
        with TemporaryDirectory() as scratch, chdir(scratch):
            record(kind, folder / kind)
