"""The file of `--data.labels`, and what it and `--data.extra` do to the splits."""

import json

import numpy as np
import pytest

from slp_lightning.data.files import TableFiles, TextFiles
from slp_lightning.data.formats.label_file import read_label_file
from slp_lightning.errors import InputError
from slp_lightning.preprocessing.inputs import Meaning
from tests.runs.support import write_csv, write_table, write_texts

MEANINGS = {"no": Meaning("A refusal, firmly put", ("nope", "not at all")), "007": Meaning()}
RECORDS = [
    {"name": "no", "description": "A refusal, firmly put", "synonyms": ["nope", "not at all"]},
    {"name": "007", "description": None},
]
FILES = {
    "a.csv": 'name,description,synonyms\nno,"A refusal, firmly put",nope|not at all\n007,,\n',
    "b.csv": "Our tags\n\nSynonyms;Label;Definition\nnope, not at all;no;A refusal, firmly put\n;007;\n",
    "a.yaml": "no:\n  description: A refusal, firmly put\n  synonyms: [nope, not at all]\n007:\n",
    "b.yaml": "labels:\n- {name: no, description: 'A refusal, firmly put', synonyms: nope;not at all}\n- 007",
    "a.json": json.dumps(RECORDS),
    "a.jsonl": "\n".join(map(json.dumps, RECORDS)),
}


def written(path, text):
    path.write_text(text, encoding="utf-8")
    return str(path)


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_meanings(name, tmp_path):
    assert read_label_file(written(tmp_path / name, FILES[name]))[0] == MEANINGS


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "late fee\nsalt, coarse\n", {"late fee": Meaning(), "salt, coarse": Meaning()}),
        ("a.csv", "refund\nlogin\n", {"refund": Meaning(), "login": Meaning()}),
        ("a.csv", "Tag\nrefund\n", {"refund": Meaning()}),
        ("a.yaml", "a: money back\nb: [c, d]", {"a": Meaning("money back"), "b": Meaning("", ("c", "d"))}),
        ("a.yaml", "tags: {synonyms: [c, d]}", {"tags": Meaning("", ("c", "d"))}),
        ("a.yaml", "- a: money back\n- b", {"a": Meaning("money back"), "b": Meaning()}),
        ("a.json", '{"name": "a", "description": "money back"}', {"a": Meaning("money back")}),
        ("a.yaml", "name: Its title\nprice:", {"name": Meaning("Its title"), "price": Meaning()}),
    ],
)
def test_short_forms(name, text, expected, tmp_path):
    assert read_label_file(written(tmp_path / name, text))[0] == expected


def test_a_first_name_that_reads_like_a_header_is_not_dropped_in_silence(tmp_path, caplog):
    with caplog.at_level("INFO", logger="slp_lightning"):
        assert list(read_label_file(written(tmp_path / "a.txt", "genre\nprice\n"))[0]) == ["price"]
    assert "'genre' is taken for the header" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "code,text\nx,y\nz,w\n", "no column called 'name'"),
        ("a.csv", "name,description\nx,y\n,orphan\n", "row 3 has no name"),
        ("a.csv", "name,description\n", "lists no label"),
        ("a.yaml", "x: one\nx: two\n", "line 2: 'x' is listed twice"),
        ("a.yaml", "x: {descripton: one}\n", "'descripton' is not understood"),
        ("a.yaml", "x: &x [*x]\n", "nested too deeply"),
        ("a.yaml", "taxonomy:\n- fraud\n- login\n", "line 1: the list under 'taxonomy' could be labels"),
        ("a.json", '{"version": 2, "labels": ["fraud"]}', "the list under 'labels' could be labels"),
        ("a.yaml", "about: Our tags\nTags: [fraud]", "line 2: the list under 'Tags' could be labels"),
        ("a.yaml", "just words", "must be a list of labels"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(name, text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_label_file(written(tmp_path / name, text))


def test_extra_rows_all_train_and_new_labels_are_unknown_on_older_rows(tmp_path):
    train = str(write_texts(tmp_path / "train.csv"))
    rows = [["a parcel", "post|billing"], ["lost parcel", "post"], ["my password", "login"]]
    extra = str(write_csv(tmp_path / "extra.csv", ["text", "tags"], rows))
    labels = written(tmp_path / "labels.yaml", "fraud: A scam\nbilling: [bill]\nlogin:\n")
    before, after = TextFiles(train=train).splits, TextFiles(train=train, extra=extra, labels=labels).splits

    assert after.train.label_names == [*before.train.label_names, "post", "fraud"]
    assert after.train.inputs == [*before.train.inputs, *(text for text, _ in rows)]
    assert after.train.meanings == {"fraud": Meaning("A scam"), "billing": Meaning("", ("bill",))}
    expected = np.zeros(after.train.targets.shape, dtype=bool)
    expected[:-3, -2] = expected[:, -1] = True
    np.testing.assert_array_equal(after.train.unknown.toarray(), expected)
    assert after.train.label_counts[-2:].tolist() == [2, 0]
    for old, new in ((before.val, after.val), (before.test, after.test)):
        assert new.ids == old.ids
        assert new.unknown.sum(axis=0).tolist() == [0, 0, 0, 0, len(old), len(old)]

    # A test file knows the new labels that it mentions.
    test = TextFiles(train=train, extra=extra, labels=labels, test=extra).splits.test
    assert test.unknown.sum(axis=0).tolist()[-2:] == [0, 3] and test.label_counts[-2] == 2


def test_other_words_are_other_data(tmp_path):
    train = str(write_texts(tmp_path / "train.csv"))
    hashes = {
        TextFiles(train=train, labels=written(tmp_path / "a.yaml", text)).splits.hashes["train"]
        for text in ("login: Cannot sign in", "login: Locked out")
    }
    assert len(hashes) == 2


def test_a_listed_label_follows_aliases_and_the_least_count(tmp_path, caplog):
    splits = TextFiles(
        train=str(write_texts(tmp_path / "train.csv")),
        labels=written(tmp_path / "labels.yaml", "refund: Money back\n0042:\nLogin:\n"),
        label_aliases=written(tmp_path / "aliases.yaml", "refund: billing"),
        min_label_count=20,
    ).splits
    assert splits.train.label_names == ["billing", "login", "Login"]
    assert splits.train.meanings == {"billing": Meaning("Money back")}
    assert "'login', 'Login' count as different labels" in caplog.text


def test_a_name_alone_is_refused_for_a_table(tmp_path):
    data = TableFiles(train=str(write_table(tmp_path / "t.csv")), labels=written(tmp_path / "a.txt", "fraud"))
    with pytest.raises(InputError, match=r"'fraud'.*--data\.extra"):
        _ = data.splits
