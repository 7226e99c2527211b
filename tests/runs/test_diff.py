"""A second training on a grown file: keeping the splits, and comparing the two models."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, f1_score

from slp_lightning import Predictor
from slp_lightning.cli import main
from slp_lightning.data.files import TextFiles
from slp_lightning.data.formats import ReadOptions
from slp_lightning.inference.model import FinishedModel
from slp_lightning.tools.diff import diff_models
from slp_lightning.utils.checkpoints import read_checkpoint
from tests.runs.support import (
    QUIET,
    logits_of,
    read_csv,
    refusal,
    run,
    write_config,
    write_csv,
    write_texts,
)

HEADER = ["id", "text", "tags"]


def lines_of(path):
    return [list(row.values()) for row in read_csv(path)]


def ids_by_split(path, **options):
    splits = TextFiles(train=str(path), **options).splits
    return {split: set(rows.ids) for split, rows in splits.present().items()}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """`old` was trained on old.csv, which has each of ten texts four times. `new` kept its splits."""
    home = tmp_path_factory.mktemp("grown")
    old = lines_of(write_texts(home / "old.csv", 200))
    old += [[f"copy{copy}-{id_}", *rest] for copy in range(3) for id_, *rest in old[:10]]
    more = lines_of(write_texts(home / "more.csv", 100, seed=1))
    more += [[f"s{row}", f"the parcel number{row}", "shipping"] for row in range(20)]
    write_csv(home / "old.csv", HEADER, old)
    write_csv(home / "grown.csv", HEADER, [*more, *old[::-1]])
    quiet = write_config(home / "quiet.yaml", {**QUIET, "threshold_folds": 2, "trainer.max_epochs": 2})
    fit = ["fit", "-c", "configs/text_fast.yaml", "-c", quiet, "--data.train"]
    run(*fit, home / "old.csv", "--run_dir", home / "old")
    shutil.copytree(home / "old", home / "gone")
    run(*fit, home / "grown.csv", "--run_dir", home / "new", "--data.keep_splits_of", home / "gone")
    shutil.rmtree(home / "gone")
    return home


def test_known_rows_stay_in_their_splits_and_new_ones_are_dealt_out(home):
    before = ids_by_split(home / "old.csv")
    after = ids_by_split(home / "grown.csv", keep_splits_of=str(home / "old"))
    assert all(before[split] < after[split] for split in ("train", "val", "test"))
    assert [len(after[split]) for split in ("val", "test")] == pytest.approx([35, 35], abs=5)
    assert set(np.load(home / "new/test_scores.npz")["ids"].tolist()) == after["test"]
    assert not before["test"] <= ids_by_split(home / "grown.csv")["test"]
    frozen = ids_by_split(home / "grown.csv", keep_splits_of=str(home / "old"), test_fraction=0)
    assert frozen["test"] == before["test"]


def test_a_row_is_known_under_another_id_and_with_other_labels(home):
    old = lines_of(home / "old.csv")[10:200]
    before, first = ids_by_split(home / "old.csv"), {line[0] for line in old}
    lines = [[f"x{id_}", text, f"only{id_}" if id_ in before["test"] else tags] for id_, text, tags in old]
    after = ids_by_split(write_csv("new.csv", HEADER, lines), keep_splits_of=str(home / "old/best.ckpt"))
    assert after == {split: {f"x{id_}" for id_ in ids & first} for split, ids in before.items()}


def test_a_group_is_never_torn_to_keep_a_split(home, caplog):
    before = ids_by_split(home / "old.csv")
    tested, trained = min(before["test"]), min(before["train"])
    lines = [[*line, trained if line[0] == tested else line[0]] for line in lines_of(home / "old.csv")]
    file = write_csv("new.csv", [*HEADER, "customer"], lines)
    after = ids_by_split(file, keep_splits_of=str(home / "old"), group_column="customer")
    assert after["test"] == before["test"] - {tested}
    assert f"cannot stay test rows (ids '{tested}')" in caplog.text


def test_the_new_model_is_tested_again_without_the_old_run(home):
    run("test", "--ckpt_path", home / "new/best.ckpt", "--report.enabled", "false", "--run_dir", "again")
    np.testing.assert_allclose(logits_of(Path("again")), logits_of(home / "new"), atol=1e-5)


def test_a_run_of_the_first_release_gives_its_splits_too(home):
    shutil.copytree(home / "old", "first")
    checkpoint = read_checkpoint(Path("first/best.ckpt"), "model")
    del checkpoint["held_out_rows"], checkpoint["private_key"]
    torch.save(checkpoint, "first/best.ckpt")
    tested = {id_ for id_ in ids_by_split(home / "old.csv")["test"] if int(id_.rpartition("-")[2]) >= 10}
    assert tested < ids_by_split(home / "grown.csv", keep_splits_of="first")["test"]


def test_keeping_what_cannot_be_kept_is_not_silent(home, capsys, caplog):
    assert "no nowhere" in refusal(
        capsys, "fit", "--data.train", home / "old.csv", "--data.keep_splits_of", "nowhere"
    )
    ids_by_split(home / "more.csv", keep_splits_of=str(home / "old"))
    ids_by_split(home / "old.csv", keep_splits_of=str(home / "old"), fold=0)
    ids_by_split(home / "old.csv", keep_splits_of=str(home / "old"), test=str(home / "more.csv"))
    for words in ("knows none of these rows", "no effect beside --data.fold", "count as new rows"):
        assert words in caplog.text


def test_diff_scores_both_on_the_unseen_rows_and_shared_labels(home, capsys):
    capsys.readouterr()
    run("diff", home / "old", home / "new/best.ckpt", "--data.test", home / "grown.csv", "--json")
    said = capsys.readouterr()
    found = json.loads(said.out)
    assert f"Only {found['rows']} row(s) were compared" in said.err
    lines, tested = lines_of(home / "grown.csv"), set(np.load(home / "new/test_scores.npz")["ids"].tolist())
    seen = {text for id_, text, _ in lines if id_ not in tested}
    unseen = [line for line in lines if line[1] not in seen]
    assert (found["rows"], found["seen_rows"]) == (len(unseen), len(lines) - len(unseen))
    assert [one["label"] for one in found["added"]] == ["shipping"] and not found["removed"]

    names, predicted = Predictor.load(home / "old/best.ckpt").label_names, {}
    truth = [[name in tags.split("|") for name in names] for *_, tags in unseen]
    for side in ("old", "new"):
        predictor = Predictor.load(home / side / "best.ckpt")
        columns = [predictor.label_names.index(name) for name in names]
        logits = predictor.logits([line[1] for line in unseen])[:, columns]
        predicted[side] = logits > predictor.model.thresholds[columns]
        assert found["metrics"]["map"][side] == pytest.approx(average_precision_score(truth, logits))
        for average in ("micro", "macro"):
            expected = f1_score(truth, predicted[side], average=average)
            assert found["metrics"][f"{average}_f1"][side] == pytest.approx(expected)
    differs = (predicted["old"] != predicted["new"]).any(axis=1)
    assert {one["id"] for one in found["changed_rows"]} == set(np.array(unseen)[differs, 0])


@pytest.mark.parametrize("top_k", [None, 3])
def test_diff_guards_a_release_against_a_label_that_is_no_longer_found(home, top_k, capsys):
    model = replace(FinishedModel.load(home / "old/best.ckpt"), top_k=top_k)
    model.save("good.ckpt")
    model.thresholds[model.label_names.index("login")] = 1e9
    model.save("bad.ckpt")
    guard = ["--data.test", str(home / "more.csv"), "--fail_if_worse"]
    assert main(["diff", "good.ckpt", "good.ckpt", *guard]) == 0
    assert "0 row(s) changed" in capsys.readouterr().out
    assert main(["diff", "bad.ckpt", "good.ckpt", *guard]) == 0
    assert main(["diff", "good.ckpt", "bad.ckpt", *guard[:2]]) == 0
    capsys.readouterr()
    assert main(["diff", "good.ckpt", "bad.ckpt", *guard, "--output", "changes.csv"]) == 1
    said = capsys.readouterr()
    assert "worse in micro-F1, macro-F1." in said.err and "1 label(s) lost" in said.out
    assert "wrongly drops login" in said.out
    changes = read_csv("changes.csv")
    assert len(changes) > 20 and {(row["added"], row["removed"]) for row in changes} == {("", "login")}
    assert all((row["gain"] == "-1") == ("login" in row["true_labels"]) for row in changes)


def test_dropping_a_label_that_is_still_in_use_counts_as_worse(home):
    lines = lines_of(write_texts(Path("fresh.csv"), 40, seed=5))
    lines += [[f"p{row}", f"my parcel {row}", "shipping"] for row in range(30)]
    diff = diff_models(home / "new", home / "old", str(write_csv("fresh.csv", HEADER, lines)))
    assert [(one.label, one.rows) for one in diff.removed] == [("shipping", 30)]
    assert diff.metrics["micro_recall"].verdict != "worse" and "micro-F1" in diff.worse


def test_diff_leaves_out_validation_rows_and_refuses_what_it_cannot_compare(trained, home, capsys):
    table = trained("table")
    assert "train or tune" in refusal(capsys, "diff", table, table, "--data.test", table.parent / "val.csv")
    assert "--data.test" in refusal(capsys, "diff", table, table)
    other = replace(FinishedModel.load(home / "old/best.ckpt"), label_names=list("wxyz"))
    other.save("other.ckpt")
    assert "share no label" in refusal(capsys, "diff", home / "old", "other.ckpt", "--data.test", "x.csv")
    strange = write_csv("strange.csv", HEADER, [[1, "some words", "other"], [2, "more words", "else"]])
    assert "No new row" in refusal(capsys, "diff", home / "old", home / "new", "--data.test", strange)


def test_rows_of_one_group_are_not_independent_evidence(home):
    model = FinishedModel.load(home / "old/best.ckpt")
    model.thresholds[model.label_names.index("login")] = 1e9
    model.save("bad.ckpt")
    lines = lines_of(write_texts(Path("fresh.csv"), 12, seed=5))

    def width(copies, **options):
        write_csv("fresh.csv", HEADER, lines * copies)
        diff = diff_models(home / "old", Path("bad.ckpt"), "fresh.csv", reading=ReadOptions(**options))
        return np.ptp(diff.metrics["micro_f1"].interval)

    assert width(25, group_column="id") == pytest.approx(width(1), rel=0.25) and width(25) < width(1) / 3
