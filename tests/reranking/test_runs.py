"""Reranked models and `auto.yaml`, run whole on generated rows."""

import json
import re
import shlex
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from scipy.special import expit
from sklearn.metrics import average_precision_score

from slp_lightning import Predictor
from slp_lightning.models.reranked import Reranked
from slp_lightning.preprocessing import words
from slp_lightning.runs import auto
from slp_lightning.runs import budget as additions
from slp_lightning.runs.config import layer
from slp_lightning.runs.fit import fit
from tests.reranking.topics import topic_rows, write_topics
from tests.runs.ranks import run_on_ranks
from tests.runs.support import (
    QUIET,
    logits_of,
    metrics_of,
    read_csv,
    refusal,
    run,
    write_config,
    write_csv,
    write_recipe,
    write_table,
    write_transformer,
)

ALONE = "configs/auto/many_labels.yaml"


def topics():
    return {"data": {"train": write_topics("train.csv"), "test": write_topics("test.csv", 200, seed=1)}}


def is_reranked(run_dir="run"):
    return isinstance(Predictor.load(f"{run_dir}/best.ckpt").model.scorer, Reranked)


def test_a_file_alone_gives_a_reranked_model_that_beats_its_network(capsys):
    files = [f"--data.{split}={path}" for split, path in topics()["data"].items()]
    run("fit", *files, "--run_dir", "run")
    said, metrics = "".join(capsys.readouterr()), metrics_of(Path("run"))
    assert said.count("Chose configs/auto/text.yaml for 300 texts") == 1
    assert "\nEpoch" not in said and "━" not in said
    assert "shortlist holds" in Path("run/report.html").read_text(encoding="utf-8")
    plain = fit(["configs/text_fast.yaml", QUIET], [*files, "--run_dir", "plain"]).metrics
    assert metrics["test/map"] > plain["test/map"] + 0.03
    assert metrics["test/macro_f1"] > plain["test/macro_f1"] + 0.03
    assert metrics["val/before_reranking/map"] == pytest.approx(plain["val/map"], abs=0.05)

    # The stored model needs nothing else, and scores a row alike in any batch.
    Path("train.csv").unlink()
    torch.load("run/best.ckpt", weights_only=True)
    texts, predictor = [text for text, _ in topic_rows(200, 1)], Predictor.load("run/best.ckpt")
    np.testing.assert_allclose(predictor.logits(texts, batch_size=7), logits_of(Path("run")), atol=1e-3)
    run("predict", "--ckpt_path", "run/best.ckpt", "--data.predict", "test.csv")
    records = predictor.predict(texts)
    assert [row["labels"] for row in read_csv("predictions.csv")] == ["|".join(one.labels) for one in records]
    assert all(0 < probability < 1 for probability in records[0].scores.values())
    assert predictor.predict([""])[0].labels == []


@pytest.mark.parametrize("title", ["", "a title\n"])
def test_the_network_its_folds_and_the_reranker_tokenise_each_text_and_word_once(monkeypatch, title):
    calls = Counter()
    for name, split in {name: getattr(words, name) for name in ("split_words", "character_ngrams")}.items():

        def counted(text, split=split, **settings):
            calls[text] += 1
            return split(text, **settings)

        monkeypatch.setattr(words, name, counted)
    rows = [[title + text, "|".join(tags)] for text, tags in topic_rows(60, 0, num_labels=4)]
    data = {"train": str(write_csv("train.csv", ["text", "tags"], rows)), "test_fraction": 0}
    notes = fit([QUIET, {"data": data, "trainer.max_epochs": 1}], save_model=False).notes
    assert "reranker" in "".join(notes)
    texts = [text for text, _ in rows]
    assert {calls[text] for text in [*texts, *" ".join(texts).split()]} == {1}


@pytest.mark.parametrize("recipe", [ALONE, "configs/auto/text.yaml"])
def test_held_out_scores_cannot_see_their_own_labels(recipe):
    rng = np.random.default_rng(0)
    rows = [[f"the w{row}a w{row}b", f"tag{rng.integers(4)}"] for row in range(300)]
    data = {"train": str(write_csv("noise.csv", ["text", "tags"], rows)), "test_fraction": 0}
    assert fit([recipe, QUIET, {"data": data}], save_model=False).metrics["val/macro_auc"] < 0.6


def test_rows_of_one_group_are_held_out_together():
    rng = np.random.default_rng(0)
    rows = [[f"w{group}a w{group}b", f"tag{rng.integers(4)}", group] for group in range(100)] * 3
    path = write_csv("noise.csv", ["text", "tags", "thread"], rows)
    data = {"train": str(path), "test_fraction": 0, "group_column": "thread"}
    assert fit([ALONE, QUIET, {"data": data}]).metrics["val/macro_auc"] < 0.65


def test_many_labels_need_no_network_and_can_keep_their_rare_words(monkeypatch, capsys):
    monkeypatch.setattr(auto, "_MOST_TEXT_LABELS", 100)
    monkeypatch.setenv("SLP_MAX_DENSE_SCORES", "0")
    rng = np.random.default_rng(0)
    labels = [*range(300), *rng.integers(300, size=300)]

    def write(path, labels):
        rows = [[f"the w{rng.integers(20)} zq{label * 7919}x", f"L{label}"] for label in labels]
        return write_csv(path, ["text", "tags"], rows)

    run(
        "fit",
        "--data.train",
        write("a.csv", labels),
        "--data.test",
        write("b.csv", range(300)),
        "--keep_rows=true",
        "--run_dir",
        "run",
    )
    assert "many_labels.yaml" in capsys.readouterr().err
    assert metrics_of(Path("run"))["test/tail/map"] > 0.95
    assert "top_logits" in np.load("run/test_scores.npz")
    run("test", "--ckpt_path", "run/best.ckpt", "--run_dir", "again")
    assert metrics_of(Path("again"))["test/micro_f1"] == metrics_of(Path("run"))["test/micro_f1"] > 0.9


def test_with_no_network_an_inflected_word_is_known_and_training_options_draw_a_warning(caplog):
    rows = [[f"{word} {row}", word] for word in ("kirjastossa", "rautatiella") for row in range(30)]
    data = {"train": str(write_csv("train.csv", ["text", "tags"], rows))}
    fit([ALONE, QUIET, {"data": data, "trainer.max_steps": 2}], ["--run_dir", "run"])
    assert "so --trainer.max_steps has no effect" in caplog.text
    records = Predictor.load("run/best.ckpt").predict(["kirjastossani", "zzqx"])
    assert [record.labels for record in records] == [["kirjastossa"], []]


def test_the_reranker_mends_a_poor_network_on_a_table():
    data = {"train": str(write_table(Path("a.csv"), 300)), "test": str(write_table(Path("b.csv"), 200, 1))}
    poor = {"data": data, "trainer.max_epochs": 1, "model.optimizer.lr": 1e-6, "threshold_folds": 2}
    result = fit([QUIET, poor, "configs/auto.yaml"], ["--run_dir", "run"])
    assert result.metrics["val/before_reranking/map"] < 0.6 and result.metrics["test/map"] > 0.9
    rows = read_csv("b.csv")
    predictor = Predictor.load("run/best.ckpt")
    truth = [[name in row["tags"].split("|") for name in predictor.label_names] for row in rows]
    logits = predictor.logits([{key: value for key, value in row.items() if key != "tags"} for row in rows])
    assert average_precision_score(truth, logits) == pytest.approx(result.metrics["test/map"], abs=1e-3)


@pytest.mark.parametrize("kind", [pytest.param("image", marks=pytest.mark.slow), "text"])
def test_one_key_reranks_frozen_features_and_ensembles(kind):
    frozen = {"frozen": True}
    if kind == "image":
        frozen |= {"class_path": "TimmEncoder", "name": "test_resnet", "pretrained": False, "size": 32}
    recipe = write_recipe(Path(), kind, model__optimizer__lr=1e-6, trainer__max_epochs=1)
    settings = {"model.encoder": frozen, "ensemble": [{}, {}], "threshold_folds": 2, "rerank": True}
    result = fit([recipe, settings], ["--run_dir", "run"])
    assert result.metrics["val/map"] > result.metrics["val/before_reranking/map"] + 0.1
    assert Predictor.load("run/best.ckpt").model.scorer.space is not None
    run("test", "--ckpt_path", "run/best.ckpt", "--run_dir", "again")
    np.testing.assert_allclose(logits_of(Path("again")), logits_of(Path("run")), atol=1e-3)


def test_with_too_few_held_out_rows_the_network_stays_alone_and_says_so():
    result = fit([write_recipe(Path(), "table", rerank=True)], ["--run_dir", "run"])
    assert any("reranker is left out" in note for note in result.notes) and not is_reranked()


@pytest.mark.slow
def test_a_resumed_run_and_its_config_both_repeat_it_and_it_can_start_another():
    fit([QUIET, topics(), {"threshold_folds": 2}], ["--run_dir", "run"])
    assert is_reranked()
    first = logits_of(Path("run"))
    run("fit", "--ckpt_path", "run/last.ckpt")
    run("fit", "-c", "run/config.yaml", "--run_dir", "again")
    for run_dir in ("run", "again"):
        np.testing.assert_array_equal(logits_of(Path(run_dir)), first)
    more = {"data.train": write_topics("more.csv", 400), "model": {"init_from": "run/best.ckpt"}}
    more["threshold_folds"] = 2
    assert fit(["configs/auto.yaml", QUIET, more]).metrics["test/micro_f1"] > 0.6


@pytest.mark.slow
def test_a_budget_keeps_only_what_gains_and_its_config_repeats_the_winner(monkeypatch):
    monkeypatch.setattr(additions, "ENCODERS", {"other": [str(write_transformer(Path("bert")))]})
    small = {"data": {"train": write_topics("train.csv", 120, num_labels=4)}, "threshold_folds": 2}
    result = fit([QUIET, small], ["--time_budget", "20m", "--run_dir", "run"])
    header, *lines = next(note for note in result.notes if note.startswith("Held-out rows")).splitlines()
    assert "macro-F1" in header and len(lines) == 5
    for line in lines[1:]:
        gain, p_value = map(float, line.split(": ")[1].split(", p = "))
        assert (gain >= 0.1 and p_value <= 0.05) if "kept" in line else (gain <= 0.1 or p_value >= 0.05)
    assert "time_budget" not in yaml.safe_load(Path("run/config.yaml").read_text())
    run("fit", "-c", "run/config.yaml", "--run_dir", "again")
    np.testing.assert_allclose(logits_of(Path("again")), logits_of(Path("run")), atol=1e-3)


@pytest.mark.parametrize(("signal", "kept"), [(3, False), (4, True)])
def test_a_budget_keeps_a_real_gain_and_not_a_lucky_one(signal, kept, monkeypatch):
    """The addition's scores are drawn like the quick recipe's, or with a stronger signal."""
    trainings, train = [], additions.train_configured

    def scripted(parser, splits):
        trainings.append(trainings[0] if trainings else train(parser, splits))
        targets, rng = trainings[0].held_out.targets, np.random.default_rng(len(trainings))
        logits = rng.normal((signal if trainings[1:] else 3) * targets - 2, 1.5).astype(np.float32)
        return replace(trainings[0], held_out=replace(trainings[0].held_out, logits=logits))

    monkeypatch.setattr(additions, "train_configured", scripted)
    monkeypatch.setattr(additions, "additions", lambda *_: {"it": additions._longer})
    small = {
        "data.train": write_topics("train.csv", 300, num_labels=4),
        "threshold_folds": 2,
        "rerank": False,
    }
    outcome, gain = re.search(
        r"(kept|left out): (\S+),", "".join(fit([QUIET, small], ["--time_budget", "1h"]).notes)
    ).groups()
    assert float(gain) > 0.1 and (outcome == "kept") == kept


@pytest.mark.parametrize("trouble", ["no time", "a wrong estimate", "no such encoder"])
def test_a_budget_always_leaves_a_model(monkeypatch, trouble):
    def endless(best, splits, seconds_left):
        return additions.Plan([*best.plan.layers, {"trainer.max_epochs": 10**6}], 0, seconds_left - 1)

    missing = partial(additions._frozen, str(Path("nowhere").absolute()))
    tried = {"it": endless if trouble == "a wrong estimate" else missing}
    monkeypatch.setattr(additions, "additions", lambda *_: tried)
    small = {"data": {"train": write_topics("train.csv", 120, num_labels=4)}, "threshold_folds": 2}
    result = fit(
        [QUIET, small], ["--time_budget", "0.1s" if trouble == "no time" else "1h", "--run_dir", "run"]
    )
    expected = {"no time": "no time was left", "a wrong estimate": "ran out", "no such encoder": "failed"}
    assert expected[trouble] in "".join(result.notes)
    assert result.metrics["test/map"] > 0.6 and Predictor.load("run/best.ckpt").label_names
    assert json.loads(Path("run/run.json").read_text())["epochs"] == 6


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--time_budget", "30"], "with a unit"),
        (["-c", "configs/text_fast.yaml", "--time_budget", "1m"], "model is given"),
        (["-c", ALONE, "--rerank", "false"], "only the reranker"),
        (["-c", ALONE, "--rerank.sources", "[]"], "is empty"),
        (["--rerank.sources", "[{class_path: Neighbours, init_args: {count: 0}}]"], "1 or more"),
        (["-c", "configs/methods/asl.yaml"], "--config configs/auto.yaml"),
        (["--rerank.sentence_encoder", "/no/such/folder"], "Set --rerank.sentence_encoder"),
    ],
)
def test_options_that_cannot_work_are_refused(capsys, options, expected):
    assert expected in refusal(capsys, "fit", "--data.train", write_topics("train.csv", 60), *options)
    assert not list(Path().rglob("*.ckpt"))


@pytest.mark.parametrize(
    ("data", "has_gpu", "recipe"),
    [
        (("text", 12_000, 700), False, "auto/text.yaml"),
        (("text", 12_000, 4000), True, "auto/many_labels.yaml"),
        (("text", 1_000_000, 90), False, "auto/many_labels.yaml"),
        (("table", 12_000, 1000), False, "auto/table.yaml"),
        (("image", 500, 20), True, "auto/image.yaml"),
        (("image", 50_000, 20), True, "image.yaml"),
        (("image", 50_000, 20), False, "auto/image.yaml"),
    ],
)
def test_the_choice_follows_the_data_and_the_hardware(monkeypatch, data, has_gpu, recipe):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    assert auto.choose(*data).reason.startswith(f"Chose configs/{recipe} for")


@pytest.mark.parametrize(
    ("options", "has_network"),
    [
        ("--trainer.accelerator cpu --data.batch_size 8", False),
        ("--data.train codes.csv", True),
        ("--data.train long.csv", True),
        ("--model.loss.perturbation SLP", True),
        ("--trainer.max_time 00:00:10:00", True),
        ("--selection.patience 2", True),
        ("--threshold_folds 0", True),
        ("--rerank false", True),
        ("--time_budget 5m", True),
    ],
)
def test_codes_long_texts_or_an_option_about_a_network_get_one(monkeypatch, options, has_network):
    monkeypatch.setattr(auto, "_LABELS_TO_DO_WITHOUT", 3)
    fruits = ["apples", "bananas", "cherries", "dates"] * 10
    for path, name in {"names.csv": str, "codes.csv": lambda fruit: f"T{fruits.index(fruit)}00"}.items():
        write_csv(path, ["text", "tags"], [[f"{row} {one}", name(one)] for row, one in enumerate(fruits)])
    write_csv("long.csv", ["text", "tags"], [[f"{row} {one} " * 30, one] for row, one in enumerate(fruits)])
    config = layer([{"data.train": "names.csv"}])
    assert bool(auto.set_up(config, options.split()).parser.config.model) == has_network


def test_inspect_ends_with_a_command_that_trains_on_the_file(capsys):
    rows = [[text, "x", ";".join(tags)] for text, tags in topic_rows(60, 0, num_labels=4)]
    write_csv("my rows.csv", ["text", "tags", "topics"], rows)
    run("inspect", "my rows.csv", "--label_columns", "[topics]", "--label_separator", ";", "--header", "yes")
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    run(*command[1:], "--threshold_folds", 0, "--report.enabled", "false", "--run_dir", "run")
    assert len(Predictor.load("run/best.ckpt").label_names) == 4


def test_sparse_gradients_take_the_same_steps_as_dense_ones():
    for name, settings in {"sparse": {}, "dense": {"trainer.gradient_clip_val": 1e9}}.items():
        common = {"threshold_folds": 0, "data.batch_size": 50, "trainer.accumulate_grad_batches": 2}
        common["trainer.max_epochs"] = 2
        fit(["configs/text_fast.yaml", QUIET, topics(), common, settings], ["--run_dir", name])
    np.testing.assert_allclose(logits_of(Path("sparse")), logits_of(Path("dense")), atol=1e-3)


@pytest.mark.slow
def test_two_processes_give_the_model_of_one(tmp_path):
    recipes = {"auto": "configs/auto.yaml", "alone": ALONE}
    settings = write_config(Path("settings.yaml"), QUIET | topics() | {"threshold_folds": 2})
    commands = {name: ["fit", "-c", recipe, "-c", settings, "--run_dir"] for name, recipe in recipes.items()}
    run_on_ranks(2, [[*command, f"two_{name}"] for name, command in commands.items()], tmp_path)
    for name, command in commands.items():
        run(*command, name)
        assert is_reranked(f"two_{name}")
        two, one = (expit(logits_of(Path(folder))) for folder in (f"two_{name}", name))
        assert np.abs(two - one).mean() < 2e-3
