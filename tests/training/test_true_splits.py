"""Copies, time and untagged rows, each of which can make a score differ from that on new rows."""

import io
import json
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from slp_lightning.data.files import TableFiles, TextFiles
from slp_lightning.data.formats import ReadOptions, read_rows
from slp_lightning.data.memory import InMemory
from slp_lightning.errors import InputError
from slp_lightning.preprocessing.inputs import row_digests, short_digests
from slp_lightning.reranking.sources import Centroids
from tests.reranking.topics import topic_rows
from tests.runs.support import run, write_csv

ROWS = [[text, "|".join(tags)] for text, tags in topic_rows(200, 0, num_labels=5)]
QUICK = ("--report.enabled", "false", "--trainer.max_epochs", 1)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", logger="slp_lightning")


def write(rows, *more_columns, path="a.csv"):
    return str(write_csv(path, ["text", "labels", *more_columns], rows))


def originals(splits, count):
    """For each split, its rows' originals, in data that repeats its first `count` rows in order."""
    return [{(int(id_) - 1) % count for id_ in rows.ids} for rows in splits.present().values()]


def assert_apart(splits, count):
    assert len(parts := originals(splits, count)) == 3 and sum(map(len, parts)) == count


def sizes(splits):
    return [len(rows) for rows in splits.present().values()]


@pytest.mark.parametrize("settings", [{}, {"fold": 1}])
@pytest.mark.parametrize(
    "form",
    ["{text}", "Ticket #{row}: {text}", "Re: {text} (TK{row:05}) " + " ".join("abcdefghijklmnopqrstuvwxyz")],
)
def test_copies_of_a_text_stay_in_one_split(form, settings, caplog):
    rows = [[form.format(text=text, row=row), tags] for row, (text, tags) in enumerate(ROWS + ROWS[:60])]
    assert_apart(TextFiles(train=write(rows), **settings).splits, 200)
    assert "60 of 260 rows are exact or near copies" in caplog.text


def test_copies_of_a_table_row_stay_together_but_common_rows_are_no_copies():
    values = np.random.default_rng(0).normal(size=(200, 8)).round(3)
    rows = [[*values[row % 200], 1000 + row, ROWS[row % 200][1]] for row in range(400)]
    header = [*"abcdefgh", "ticket", "labels"]
    assert_apart(TableFiles(train=write_csv("a.csv", header, rows)).splits, 200)
    plain = InMemory((values[:, :3] > 0) + 1.0, [tags for _, tags in ROWS]).splits
    assert plain.train.groups is None


def test_resized_copies_of_an_image_stay_together():
    pixels = np.random.default_rng(0).integers(256, size=(40, 4, 4, 3), dtype=np.uint8)
    images = [Image.fromarray(one).resize((64, 64), Image.Resampling.BICUBIC) for one in pixels]
    for image in images[:40]:
        image.resize((48, 48)).save(file := io.BytesIO(), "JPEG", quality=90)
        images.append(Image.open(file))
    assert_apart(InMemory(images, [tags for _, tags in ROWS[:40]] * 2).splits, 40)


@pytest.mark.parametrize("kind", ["blank", "short", "chain"])
def test_a_mass_of_like_texts_leaves_the_splits_their_sizes(kind, caplog):
    words = " ".join(text for text, _ in ROWS).split()
    like = {
        "blank": [""] * 300,
        "short": ["ok"] * 300,
        "chain": [" ".join(words[n : n + 60]) for n in range(300)],
    }
    rows = ROWS + [[text, ROWS[row % 200][1]] for row, text in enumerate(like[kind])]
    np.testing.assert_allclose(sizes(TextFiles(train=write(rows)).splits), [400, 50, 50], atol=20)
    assert ("too large for one split" in caplog.text) == (kind != "blank")


def test_copies_join_the_users_groups():
    rows = [[*row, f"user {number // 2}"] for number, row in enumerate(ROWS + ROWS[:60])]
    splits = TextFiles(train=write(rows, "user"), group_column="user").splits
    assert_apart(splits, 200)
    assert all(row ^ 1 in part for part in originals(splits, 200) for row in part)


def test_folds_do_not_learn_from_copies_and_a_test_file_is_also_scored_without_them():
    """The labels are noise, so that only a copy can give them away."""
    noise = [[text, f"tag{row % 4}"] for row, (text, _) in enumerate(ROWS)]
    files = {"train": noise[:120], "val": noise[:120], "test": noise[100:]}
    options = [
        word for key, rows in files.items() for word in (f"--data.{key}", write(rows, path=f"{key}.csv"))
    ]
    run("fit", *options, "--run_dir", "run", "--report.enabled", "false")
    run("test", "--ckpt_path", "run/best.ckpt", "--data.test", write(noise[120:]), "--run_dir", "fresh")
    metrics, fresh = (json.loads(Path(name, "metrics.json").read_text()) for name in ("run", "fresh"))
    assert metrics["val/map"] < 0.4
    assert metrics["test/without_copies/micro_f1"] == pytest.approx(fresh["test/micro_f1"])
    assert len(set(np.load("run/val_scores.npz")["row_groups"])) == 120


def test_a_run_that_split_copies_apart_keeps_its_splits(monkeypatch):
    train = write([[text, tags * (row % 3 > 0)] for row, (text, tags) in enumerate(ROWS + ROWS[:60])])
    with monkeypatch.context() as as_before:
        as_before.setattr("slp_lightning.data.files.with_copies_grouped", lambda rows: rows)
        as_before.setattr(
            "slp_lightning.data.formats.columns.marks.MarkReader.untagged",
            lambda _, rows, where: [False] * len(rows),
        )
        run(
            "fit",
            "-c",
            "configs/text_fast.yaml",
            "--threshold_folds",
            0,
            "--data.train",
            train,
            "--run_dir",
            "old",
            *QUICK,
        )
    tested = np.load("old/test_scores.npz")["ids"].tolist()
    run("test", "--ckpt_path", "old/best.ckpt", "--run_dir", "again", *QUICK[:2])
    assert np.load("again/test_scores.npz")["ids"].tolist() == tested
    run("fit", "--ckpt_path", "old/last.ckpt", "--trainer.max_epochs", 2)
    assert np.load("old/test_scores.npz")["ids"].tolist() == tested
    assert TextFiles(train=train, unclear_labels="no", keep_splits_of="old").splits.test.ids == tested
    assert TextFiles(train=train, unclear_labels="no").splits.test.ids != tested


DAYS = np.random.default_rng(0).permutation(200)


def dated(form):
    return write(
        [[*row, form(date(2023, 12, 1) + timedelta(int(day)))] for row, day in zip(ROWS, DAYS, strict=True)],
        "day",
    )


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y 10:30", "%d.%m.%Y", "%B %d, %Y", "%Y%m%d", "%s"]
)
def test_the_latest_rows_test_however_dates_are_written(form):
    spell = (lambda day: day.toordinal() * 86_400) if form == "%s" else lambda day: day.strftime(form)
    splits = TextFiles(train=dated(spell), time_column="day").splits
    days = [sorted(DAYS[list(part)]) for part in originals(splits, 200)]
    assert days == [list(range(160)), list(range(160, 180)), list(range(180, 200))]


@pytest.mark.parametrize(
    ("form", "settings", "message"),
    [
        ("%m/01/%Y", {}, "row 2, column 'day'.*whether the day or the month comes first.*year first"),
        ("%y-%m-%d", {}, "may start with the day or with the year"),
        ("%A", {}, "which is not a date"),
        ("%Y", {}, "too few different dates"),
        ("%Y-%m-%d", {"fold": 0}, "each decide the splits"),
    ],
)
def test_dates_that_cannot_order_the_rows_are_refused(form, settings, message):
    with pytest.raises(InputError, match=message):
        _ = TextFiles(train=dated(lambda day: day.strftime(form)), time_column="day", **settings).splits


def test_the_few_rows_that_a_starting_model_has_not_seen_are_shared_out_by_time():
    data = TextFiles(train=dated(str), time_column="day")
    data.inherited_rows = short_digests(row_digests([ROWS[row][0] for row in DAYS.argsort()[:180]], "text"))
    days = [sorted(DAYS[list(part)]) for part in originals(data.splits, 200)]
    assert days == [list(range(180)), list(range(180, 190)), list(range(190, 200))]


def test_an_unused_column_of_dates_is_pointed_out(caplog):
    read_rows(dated(str))
    assert "--data.time_column 'day'" in caplog.text


@pytest.mark.parametrize("recipe", [QUICK, ("-c", "configs/auto/many_labels.yaml", *QUICK[:2])])
def test_thresholds_come_from_rows_later_than_the_scorer_saw(recipe, monkeypatch):
    fitted_on, fit = [], Centroids.fit
    monkeypatch.setattr(
        Centroids, "fit", lambda self, given, rows: fitted_on.append(rows) or fit(self, given, rows)
    )
    train = write([[*row, day] for day, row in enumerate(ROWS)], "day")
    run("fit", *recipe, "--data.train", train, "--data.time_column", "day", "--run_dir", "run")
    assert np.load("run/val_scores.npz")["ids"].tolist() == [str(row) for row in range(127, 181)]
    assert [rows.tolist() for rows in fitted_on] == [list(range(end)) for end in (126, 144, 162, 180)]


def test_many_empty_cells_need_a_meaning():
    path = write([[text, tags * (row % 2)] for row, (text, tags) in enumerate(ROWS)])
    with pytest.raises(InputError, match=r"row 2.*100 of 200.*unclear_labels unknown.*unclear_labels no"):
        read_rows(path)
    assert read_rows(path, ReadOptions(unclear_labels="unknown")).ids == list(map(str, range(2, 201, 2)))
    assert len(read_rows(path, ReadOptions(unclear_labels="no"))) == 200
    for empty, share in (("[]", 2), ("", 10)):
        rows = [[text, tags if row % share else empty] for row, (text, tags) in enumerate(ROWS)]
        assert (read_rows(write(rows)).targets.sum(axis=1) == 0).sum() == 200 // share


def test_so_do_missing_targets_in_memory():
    texts, tags = [text for text, _ in ROWS], [["a"], None, [], ["b"]] * 50
    with pytest.raises(InputError, match="50 of 200"):
        InMemory(texts, tags)
    assert sum(sizes(InMemory(texts, tags, unclear_labels="unknown").splits)) == 150


def test_a_test_file_that_is_not_later_draws_a_warning(caplog):
    early, late = (
        write([[*ROWS[day], day] for day in days], "day", path=f"{days[0]}.csv")
        for days in (range(100), range(100, 200))
    )
    assert TextFiles(train=early, test=late, time_column="day").splits and "later rows" not in caplog.text
    assert TextFiles(train=late, test=early, time_column="day").splits and "later rows" in caplog.text


def test_so_do_groups_that_span_the_whole_time(caplog):
    path = write([[*row, day, day % 40] for day, row in enumerate(ROWS)], "day", "customer")
    assert TextFiles(train=path, time_column="day").splits and "later rows" not in caplog.text
    assert TextFiles(train=path, time_column="day", group_column="customer").splits
    assert "later rows" in caplog.text


@pytest.mark.parametrize("settings", [{}, {"fold": 1}])
def test_extra_rows_bring_no_held_out_group_into_training(caplog, settings):
    rows = [[*row, f"c{number % 40}"] for number, row in enumerate(ROWS)]
    files = {"train": write(rows[:160], "customer"), "group_column": "customer", **settings}
    splits = TextFiles(**files, extra=write(rows[160:], "customer", path="extra.csv")).splits
    held_out = {*splits.val.groups, *splits.test.groups}
    assert held_out.isdisjoint(splits.train.groups) and sum(sizes(splits)) == 200 - len(held_out)
    assert f"{len(held_out)} row(s) of --data.extra are left out" in caplog.text
    assert splits.test.ids == TextFiles(**files).splits.test.ids
    nothing_left = write([[*ROWS[199], splits.test.groups[0]]], "customer", path="extra.csv")
    assert sum(sizes(TextFiles(**files, extra=nothing_left).splits)) == 160
