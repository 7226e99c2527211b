"""The same tickets, as annotation tools and libraries export them."""

import base64
import gzip
import io
import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from slp_lightning.data.formats import read_rows, stream_inputs
from slp_lightning.data.summary import summarise
from slp_lightning.errors import InputError
from slp_lightning.preprocessing.images import check_images, load_image
from slp_lightning.preprocessing.inputs import row_digests
from tests.formats import files
from tests.formats.files import IDS, LABELS, NAMES, as_csv, labels_of, write

TEXTS = [text.replace("\n", " ") for text in files.TEXTS]
TICKETS = list(zip(IDS, TEXTS, LABELS, strict=True))


def lines(records):
    return "".join(f"{record if isinstance(record, str) else json.dumps(record)}\n" for record in records)


def choices(labels):
    return labels[0] if len(labels) == 1 else {"choices": labels} if labels else None


def annotation(labels, control="q1", kind="choices", **flags):
    result = [{"from_name": control, "to_name": "text", "type": kind, "value": {kind: labels}}]
    return {"was_cancelled": False, "result": result if labels else [], **flags}


def task(key, text, *annotations):
    return {"id": key, "annotations": annotations, "predictions": [annotation(["x"])], "data": {"text": text}}


def flat_row(key, text, labels):
    return {"annotation_id": 1, "annotator": 1, "id": key, "lead_time": 2.5, "text": text, "q1": labels}


def flat_csv(rows):
    cells = [[json.dumps(cell) if isinstance(cell, dict) else cell for cell in row.values()] for row in rows]
    return as_csv([list(rows[0]), *cells])


def parquet(columns, **features):
    table = pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, content := io.BytesIO())
    return content.getvalue()


def classes(names=NAMES):
    return {"names": names, "_type": "ClassLabel"}


def png(shade):
    Image.new("L", (4, 4), shade).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def fasttext(labels):
    return [f"__label__{name}" for name in labels]


NUMBERS = [list(map(NAMES.index, labels)) for labels in LABELS]
OPTIONS = [{"id": name, "text": name.title()} for name in NAMES]
EXPORTS = {
    "fasttext.txt": lines(" ".join([*fasttext(labels), text]) for _, text, labels in TICKETS),
    "fasttext_last.csv": lines("\t".join([text, *fasttext(labels)]) for _, text, labels in TICKETS),
    "annif.tsv": lines(f"{text}\t{' '.join(f'<x:{name}>' for name in own)}" for _, text, own in TICKETS),
    "annif_tabs.txt": lines("\t".join([text, *(f"<x:{name}>" for name in own)]) for _, text, own in TICKETS),
    "annif.csv": as_csv(
        [["text", "subject_uris"], *([text, " ".join(f"<x:{n}>" for n in own)] for _, text, own in TICKETS)]
    ),
    "annif.jsonl": lines(
        {"text": text, "subjects": [{"uri": f"x:{name}"} for name in labels]} for _, text, labels in TICKETS
    ),
    "doccano.csv": as_csv([["id", "text", "label"], *([*row[:2], "#".join(row[2])] for row in TICKETS)]),
    "doccano.jsonl": lines(
        {"id": key, "text": text, "label": own, "Comments": []} for key, text, own in TICKETS
    ),
    "label_studio.json": json.dumps([task(key, text, annotation(labels)) for key, text, labels in TICKETS]),
    "label_studio_min.json": json.dumps([flat_row(*row[:2], choices(row[2])) for row in TICKETS]),
    "label_studio.csv": flat_csv([flat_row(*row[:2], choices(row[2])) for row in TICKETS]),
    "label_studio_trimmed.csv": flat_csv([{"text": text, "q1": choices(own)} for _, text, own in TICKETS]),
    "prodigy_choice.jsonl": lines(
        {"text": text, "_input_hash": 1, "options": OPTIONS, "accept": labels, "answer": "accept"}
        for _, text, labels in TICKETS
    ),
    "prodigy_binary.jsonl": lines(
        {"text": text, "label": name, "answer": "accept" if name in labels else "reject"}
        for name in NAMES
        for _, text, labels in TICKETS
    ),
    "spacy.jsonl": lines(
        {"text": text, "cats": {name: float(name in labels) for name in NAMES}} for _, text, labels in TICKETS
    ),
    "spacy_pairs.json": json.dumps([[text, {"cats": dict.fromkeys(own, True)}] for _, text, own in TICKETS]),
    "fasttext_quoted.txt": as_csv([" ".join([*fasttext(labels), text])] for _, text, labels in TICKETS),
    "long.csv": as_csv(
        [["id", "text", "label"], *([key, text, name] for key, text, own in TICKETS for name in own or [""])]
    ),
    "long_with_gaps.csv": as_csv(
        [["ticket_id", "text", "tag"]]
        + [[key, "" if n else text, name] for key, text, own in TICKETS for n, name in enumerate(own or [""])]
    ),
    "long_with_answers.csv": as_csv(
        [
            ["text", "label", "value"],
            *([text, name, name in own] for _, text, own in TICKETS for name in NAMES),
        ]
    ),
    **{
        f"hugging_face_{name}.parquet": parquet({"text": TEXTS, "codes": NUMBERS}, codes=feature)
        for name, feature in {
            "sequence": {"feature": classes(), "_type": "Sequence"},
            "list": {"feature": classes(), "_type": "List"},
            "bare_list": [classes()],
        }.items()
    },
    "hugging_face_vectors.parquet": parquet(
        {"text": TEXTS, "labels": [[int(name in labels) for name in NAMES] for labels in LABELS]},
        labels=[classes()],
    ),
    "hugging_face_columns.parquet": parquet(
        {"text": TEXTS, **{name: [int(name not in labels) for labels in LABELS] for name in NAMES}},
        **dict.fromkeys(NAMES, classes(["yes", "no"])),
    ),
}


def export(folder, name):
    content = EXPORTS[name]
    # An editor that trims lines would take the tab of the text without labels.
    return write(folder / name, content.replace("help\n", "help\t\n") if "tabs" in name else content)


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_needs_no_options(tmp_path, name):
    path = export(tmp_path, name)
    rows = read_rows(path)
    for found in (rows, read_rows(path, kind="text", like=json.loads(json.dumps(rows.layout)))):
        labels = [[label.removeprefix("x:") for label in own] for own in labels_of(found)]
        assert (found.inputs, labels, found.unknown) == (TEXTS, LABELS, None)
    (chunk,) = stream_inputs(path, kind="text", like=rows.layout)
    assert list(dict.fromkeys(filter(None, chunk.inputs))) == TEXTS


@pytest.mark.parametrize("name", [name for name in EXPORTS if not name.startswith("annif")])
def test_an_export_tests_a_model_of_a_plain_file(read, tmp_path, name):
    assert labels_of(read_rows(export(tmp_path, name), like=read(files.tickets()).layout)) == LABELS


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.parametrize(
    ("limit", "value"), [("ROWS", 4), ("LABELS", 2), ("COLUMNS", 1), ("CELLS", 9), ("TEXT_LENGTH", 30)]
)
def test_limits(tmp_path, monkeypatch, name, limit, value):
    monkeypatch.setenv(f"SLP_MAX_{limit}", str(value))
    with pytest.raises(InputError, match=f"SLP_MAX_{limit}"):
        read_rows(export(tmp_path, name))


def test_fasttext_is_unpacked_within_the_limit(tmp_path, monkeypatch):
    path = write(tmp_path / "cooking.train.gz", gzip.compress(EXPORTS["fasttext.txt"].encode()))
    assert labels_of(read_rows(path)) == LABELS
    monkeypatch.setenv("SLP_MAX_UNPACKED_BYTES", "100")
    with pytest.raises(InputError, match="SLP_MAX_UNPACKED_BYTES"):
        read_rows(path)


def test_fasttext_ids_are_line_numbers(read, notes):
    rows = read("__label__a one\n\nthree\n__label__b four\n", "a.txt")
    assert (rows.ids, labels_of(rows)) == (["1", "3", "4"], [["a"], [], ["b"]])
    assert "line 3 has no __label__" in notes.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "__label__a one\ntwo?__label__b\n", "line 2: a __label__"),
        ("a.txt", "__label__a one\n__label__ b two\n", "line 2: a __label__"),
        ("a.tsv", "one\t<x:a>\ntwo\t<x:b>\nwith\ta tab\t<x:a>\n", "row 3"),
        ("a.tsv", "one\t<x:a>\ntwo\t<x:b>\nthree\t<x:a\n", "row 3, column '2'.*not a valid list"),
        (
            "a.csv",
            "text,label,answer\none,a,decline\none,b,decline\none,c,accept\n",
            "row 2.*not accept, reject or ignore",
        ),
    ],
)
def test_a_damaged_line_is_named(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(content, name)


def test_a_short_first_title_in_annif_is_no_header(read):
    assert read("Text\t<http://a.org/1>\nPoems\t<http://a.org/2>\n", "a.tsv").inputs == ["Text", "Poems"]


def test_label_studio_tasks_without_an_annotation_are_left_out(read, notes):
    cancelled = annotation(["b"], was_cancelled=True)
    tasks = [task(1, "one"), task(2, "two", cancelled), task(3, "three", cancelled, annotation(["a"]))]
    rows = read(json.dumps(tasks), "a.json")
    assert (rows.ids, labels_of(rows)) == (["3"], [["a"]])
    assert "2 of 3 rows are tasks that nobody has annotated" in notes.text
    rows = read(
        flat_csv([flat_row(1, "one", "a"), flat_row(2, "two", "") | {"annotation_id": ""}]),
        label_columns="q1",
    )
    assert rows.ids == ["1"]


@pytest.mark.parametrize(
    ("cutoff", "labels"), [(None, ["a", "b"]), (0.3, list("abc")), (1, ["a"]), (3, ["a"])]
)
def test_several_annotators_vote(read, notes, cutoff, labels):
    votes = [["a"], ["a", "b"], ["a", "b", "c"]]
    for content, name in (
        (json.dumps([task(1, "one", *map(annotation, votes))]), "a.json"),
        (flat_csv([flat_row(1, "one", choices(own)) for own in votes]), "a.csv"),
        (lines({"text": "one", "accept": own, "answer": "accept"} for own in votes), "a.jsonl"),
    ):
        assert labels_of(read(content, name, label_cutoff=cutoff)) == [labels]
    assert notes.text.count("disagree") == (0 if cutoff else 3) and "no effect" not in notes.text


def test_a_cutoff_in_votes_spares_the_ground_truth_and_counts_prodigys_ones(read, notes):
    truth, plain = annotation(["b"], ground_truth=True), annotation(["a"])
    tasks = [task(1, "one", plain, plain), task(2, "two", plain, truth), task(3, "three", plain)]
    assert labels_of(read(json.dumps(tasks), "a.json", label_cutoff=2)) == [["a"], ["b"], []]
    questions = lines({"text": text, "label": "a", "answer": "accept"} for text in ("one", "one", "two"))
    assert labels_of(read(questions, "a.jsonl", label_cutoff=2)) == [["a"], []]
    assert "no effect" not in notes.text


def test_label_studio_ground_truth_taxonomies_and_regions(read):
    tasks = [
        task(1, "one", annotation(["a"]), annotation(["b, c"], ground_truth=True)),
        task(2, "two", annotation([["pet", "cat"]], kind="taxonomy")),
        task(3, "three", annotation(["car"], kind="rectanglelabels")),
    ]
    assert labels_of(read(json.dumps(tasks), "a.json")) == [["b, c"], ["pet/cat"], ["car"]]


def test_several_label_studio_controls_are_a_question(read):
    both = {"result": annotation(["a"])["result"] + annotation(["glad"], "mood")["result"]}
    content = json.dumps([task(1, "one", both)])
    with pytest.raises(InputError, match=r"'q1', or 'mood'.*--data.label_columns"):
        read(content, "a.json")
    assert labels_of(read(content, "a.json", label_columns="q1,mood")) == [["a", "glad"]]


@pytest.mark.parametrize("address", ["/data/upload/7/a%20b.png", "/data/local-files/?d=cats/a%20b.png"])
def test_label_studio_images_are_found_beside_the_export(read, tmp_path, address):
    image = write(tmp_path / "photos" / "a b.png", png(0))
    content = json.dumps([{"id": 1, "data": {"image": address}, "annotations": [annotation(["a"])]}])
    assert read(content, "a.json").inputs == [image]


def test_prodigy_questions_that_were_not_answered_are_unknown(read, notes):
    numbered = [{"id": 0, "text": "b"}, {"id": 1, "text": "c"}]
    records = [
        {"text": "one", "label": "a", "answer": "accept"},
        {"text": "skipped", "label": "a", "answer": "ignore"},
        {"text": "two", "label": "a", "answer": "reject"},
        {"text": "two", "options": numbered, "accept": [0], "answer": "accept"},
        {"text": "one", "options": numbered, "accept": [1], "answer": "reject"},
    ]
    rows = read(lines(records), "a.jsonl")
    assert (rows.ids, labels_of(rows)) == (["1", "3"], [["a"], ["b"]])
    assert rows.unknown.toarray().tolist() == [[0, 1], [0, 0]]
    assert "2 of 5 rows were ignored" in notes.text


@pytest.mark.parametrize(
    ("key", "label"), [("tag", "a"), ("labels", ["a"]), ("cats", {"a": 1}), ("label", "a|b")]
)
def test_a_rejected_label_is_never_a_yes(read, key, label):
    rows = read(
        lines({"text": answer, key: label, "answer": answer} for answer in ("accept", "reject")), "a.jsonl"
    )
    assert "a" in labels_of(rows)[0] and not any(labels_of(rows)[1:])


def test_prodigy_images_in_the_file(read):
    image = f"data:image/png;base64,{base64.b64encode(png(9)).decode()}"
    rows = read(lines({"image": image, "label": name, "answer": "accept"} for name in "ab"), "a.jsonl")
    assert (labels_of(rows), load_image(rows.inputs[0]).getpixel((0, 0))) == ([["a", "b"]], (9, 9, 9))


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_a_key_left_out_beside_written_zeros_is_unknown(read, monkeypatch, suffix):
    grid = [["text", "cats"], ["one", {"a": 1.0, "b": 0.0}], ["two", {"b": 1.0}], ["three", {"a": 0.0}]]
    rows = read(grid, f"a{suffix}")
    assert (labels_of(rows), rows.unknown.toarray().tolist()) == (
        [["a"], ["b"], []],
        [[0, 0], [1, 0], [0, 1]],
    )
    assert read(grid, f"a{suffix}", unclear_labels="no=blank").unknown is None
    assert read([grid[0], grid[3]], f"a{suffix}", like=rows.layout).unknown.toarray().tolist() == [[0, 1]]
    assert read([grid[0], ["one", {"a": 1}], ["two", {"b": 1}]], f"a{suffix}").unknown is None


def test_unknown_entries_count_towards_the_limit_on_cells(read, monkeypatch):
    monkeypatch.setenv("SLP_MAX_CELLS", "99")
    with pytest.raises(InputError, match="SLP_MAX_CELLS"):
        read([["text", "cats"], *(["one", {"a": 0, f"b{row}": 1}] for row in range(10))], "a.jsonl")


@pytest.mark.parametrize("options", [{}, {"image_column": "ImageID"}], ids=str)
def test_confidence_0_means_that_the_label_is_absent(read, tmp_path, options):
    images = [write(tmp_path / "images" / f"p{number}.png", b"") for number in (1, 2)]
    content = "ImageID,Source,LabelName,Confidence\np1,v,a,1\np1,v,b,0\np2,v,b,1\np1,v,c,1\n"
    rows = read(content, **options)
    assert (rows.inputs, labels_of(rows), rows.unknown) == (images, [["a", "c"], ["b"]], None)
    assert read(content, unclear_labels="unknown=blank", **options).unknown.sum(axis=1).tolist() == [0, 2]
    with pytest.raises(InputError, match=r"row 3, column 'Confidence'.*--data.label_cutoff"):
        read(content.replace("b,0", "b,0.2"), **options)
    assert labels_of(read(content.replace("b,0", "b,0.2"), label_cutoff=0.5, **options)) == labels_of(rows)


def test_rows_that_only_look_long_stay_apart(read, notes):
    assert len(read("id,text,label\n1,one,a\n1,another,b\n")) == 2
    assert labels_of(read("id,text,label,score\n1,one,a,0\n1,one,b,0\n2,two,a,1\n")) == [["a", "b"], ["a"]]
    assert len(read("user_id,text,label\n1,one,a\n1,one,b\n1,two,a\n")) == 3
    assert labels_of(read("text,label,confidence\none,a,0.4\ntwo,b,0.9\n")) == [["a"], ["b"]]
    assert labels_of(read("text,label,score\none,a,0\ntwo,b,7\n")) == [["a"], ["b"]]


def test_the_names_in_a_long_table_are_not_split(read):
    rows = read('id,text,label\n1,one,"food, drink"\n1,one,late fee\n2,two,fee waiver\n')
    assert labels_of(rows) == [["food, drink", "late fee"], ["fee waiver"]]


def test_a_long_table_without_ids_is_pointed_out(read, notes):
    content = "text,label\none,a\none,b\ntwo,b\ntwo,c\n"
    assert len(read(content)) == 4 and "join them with --data.id_column 'text'" in notes.text
    assert labels_of(read(content, id_column="text")) == [["a", "b"], ["b", "c"]]


def test_a_long_table_with_a_flag_of_unknown_meaning(read, notes):
    read("id,text,label,ok\n1,one,a,1\n1,one,b,0\n")
    read("text,labels,confidence\none,a|b,1\ntwo,b,0\n")
    assert "whatever 'ok' says" in notes.text and "whatever 'confidence' says" in notes.text


def test_hugging_face_classes_that_are_withheld_or_out_of_range(read, notes):
    rows = read(parquet({"text": TEXTS[:3], "label": [2, -1, 0]}, label=classes()), "a.parquet")
    assert (rows.ids, labels_of(rows)) == (["1", "3"], [["login"], ["billing"]])
    assert "withheld" in notes.text
    with pytest.raises(InputError, match=r"row 2, column 'label'.*3 classes"):
        read(parquet({"text": TEXTS[:2], "label": [2, 3]}, label=classes()), "a.parquet")


def test_a_model_that_knows_its_classes_by_number_keeps_them(read):
    like = read([["text", "codes"], *map(list, zip(TEXTS, NUMBERS, strict=True))], "a.jsonl").layout
    assert read(EXPORTS["hugging_face_list.parquet"], "a.parquet", like=like).label_names == ["0", "1", "2"]


@pytest.mark.parametrize("wrap", [lambda content: {"bytes": content, "path": "same.png"}, bytes])
def test_images_as_bytes(tmp_path, wrap):
    contents = [*map(png, range(4)), png(0)[:45]]
    content = parquet({"image": list(map(wrap, contents)), "labels": NUMBERS}, labels=[classes()])
    rows = read_rows(write(tmp_path / "a.parquet", content))
    summary = summarise(rows)
    assert (labels_of(rows), summary.missing_images, summary.duplicates.rows) == (LABELS, [], 0)
    assert load_image(pickle.loads(pickle.dumps(rows.inputs[3]))).getpixel((0, 0)) == (3, 3, 3)
    assert row_digests(rows.inputs[:1], "image") == row_digests([write(tmp_path / "0.png", png(0))], "image")
    assert next(stream_inputs(tmp_path / "a.parquet", kind="image", like=rows.layout)).inputs == rows.inputs
    with pytest.raises(InputError, match=r"(?s)1 of 5 images.*row 5, column 'image'"):
        check_images(rows.inputs)
