"""Files that are easy to read wrongly, and the warnings that catch the rest."""

import logging

import pytest

from slp_lightning.data.formats import ReadOptions, read_rows, stream_inputs
from slp_lightning.errors import InputError
from tests.formats.files import (
    LABELS,
    NAMES,
    assert_tickets,
    labels_of,
    tickets,
    write,
    yes_no_tickets,
)


def column(*cells):
    return [["text", "labels"], *([f"row {number}", cell] for number, cell in enumerate(cells))]


def warnings(notes):
    return [record.getMessage() for record in notes.records if record.levelno >= logging.WARNING]


def unknown_of(rows):
    return [(row, rows.label_names[label]) for row, label in zip(*rows.unknown.nonzero(), strict=True)]


@pytest.mark.parametrize(
    "write_labels",
    [
        "#".join,
        *(lambda labels, gap=gap: gap.join(f"<{name}>" for name in labels) for gap in (" ", "\t")),
        lambda labels: " ".join(f"[{name}]" for name in labels),
        lambda labels: " ".join(f"__label__{name}" for name in labels),
        lambda labels: "billing" if labels == ["billing"] else f"[{', '.join(labels)}]",
        lambda labels: str([{"name": name, "confidence": int(name in labels)} for name in NAMES]),
        lambda labels: str([{"label": name, "value": name in labels} for name in NAMES]),
    ],
)
def test_more_ways_to_write_labels_in_a_cell(read, notes, write_labels):
    assert_tickets(read(tickets(write_labels)))
    assert not warnings(notes)


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        (["c#", "c", "f#"], ["c", "c#", "f#"]),
        (["c#|java", "java", "c"], ["c", "c#", "java"]),
        (["<html>", "<div>"], ["<div>", "<html>"]),
        (["<html>|<div>", "<div>"], ["<div>", "<html>"]),
        (["R & D, Sales", "Sales", "R & D", "Sales, Law"], ["Law", "R & D", "Sales"]),
        (["food, drink#late fee", "late fee", "food, drink"], ["food, drink", "late fee"]),
        (["#a #b", "#b", "#a"], ["#a", "#b"]),
        (
            ["machine learning|ai", "machine|learning", "ai"],
            ["ai", "learning", "machine", "machine learning"],
        ),
        (["ci/cd|ci", "cd|ci", "cd"], ["cd", "ci", "ci/cd"]),
    ],
)
def test_marks_inside_names_raise_no_alarm(read, notes, cells, names):
    assert read(column(*cells)).label_names == names
    assert not warnings(notes)


@pytest.mark.parametrize(
    ("cells", "setting"),
    [(["FOOD#PRICE", "FOOD#TASTE", "WINE#PRICE"], "'#'"), (["Health and Safety", "Law", "Sales"], "' and '")],
)
def test_parts_that_never_occur_apart_are_one_label(read, notes, cells, setting):
    assert read(column(*cells)).label_names == cells
    assert f"If it is several, set --data.label_separator {setting}" in notes.text


@pytest.mark.parametrize("mark", [" / ", " & ", " + ", " and "])
def test_a_word_or_sign_between_labels_is_no_label(read, mark):
    like = read(tickets(mark.join)).layout
    for rows in (read(tickets(mark.join)), read(tickets(mark.join), like=like)):
        assert_tickets(rows)
    assert read(column(f"late fee{mark}refund", "late fee", "refund")).label_names == ["late fee", "refund"]


@pytest.mark.parametrize(
    "cells", [["negative", "positive", "very positive"], ["Banks", "Food, Beverages & Tobacco", "Media"]]
)
def test_a_name_that_could_be_a_list_is_asked_about(read, cells):
    with pytest.raises(InputError, match=r"could be one label or several.*--data.label_separator"):
        read(column(*cells * 2))
    assert read(column(*cells * 2), label_separator="none").label_names == cells


@pytest.mark.parametrize(
    "cells",
    [
        ["x", 'c("late fee", "y")', "character(0)", "y"],
        ["{x}", '{"late fee",y}', "{}", "{y}"],
    ],
)
def test_lists_of_r_and_postgresql(read, cells):
    assert labels_of(read(column(*cells))) == [["x"], ["late fee", "y"], [], ["y"]]


def test_both_widths_of_a_comma_are_one_separator(read, notes):
    train = read(column("a,b", "b\uff0cc", "a", "b", "c"))
    assert train.label_counts.tolist() == [2, 3, 2]
    assert labels_of(read(column("a\uff0cb,d"), like=train.layout)) == [["a", "b", "d"]]
    assert not warnings(notes)


def test_a_later_file_of_single_tags_is_read_as_training_was(read):
    assert read(column("<a>", "<c>"), like=read(column("<a><b>")).layout).label_names == ["a", "c"]


def test_commas_after_the_labels_of_fasttext(read):
    rows = read("__label__a, __label__b, Some text, and more\n__label__b, Other text\n", "a.txt")
    assert (rows.inputs, labels_of(rows)) == (["Some text, and more", "Other text"], [["a", "b"], ["b"]])


def test_labels_that_take_a_cell_each_at_the_end_of_a_tsv_row(read):
    content = "id\ttext\ttags\n1\tThe page is slow\ta\tb\n2\tThanks a lot\tb\n3\tNo more\t\n"
    with pytest.raises(InputError, match=r"row 2.*--data.label_separator tab"):
        read(content, "a.tsv")
    assert labels_of(read(content, "a.tsv", label_separator="tab")) == [["a", "b"], ["b"], []]


def test_two_questions_with_the_same_answers_keep_their_labels_apart(read):
    train = read("text,urgency,cost\na,high,low\nb,low,low\n", label_columns="urgency,cost")
    assert labels_of(train) == [["cost: low", "urgency: high"], ["cost: low", "urgency: low"]]
    later = read("text,urgency,cost\nc,low,high\n", like=train.layout)
    assert labels_of(later) == [["cost: high", "urgency: low"]]


def test_a_folder_of_texts_gets_advice_about_texts(tmp_path):
    write(tmp_path / "one.txt", "Some text")
    with pytest.raises(InputError, match="put its texts or image paths in one table"):
        read_rows(tmp_path)


@pytest.mark.parametrize("options", [{}, {"delimiter": "space"}], ids=str)
@pytest.mark.parametrize("end", ["", " "])
def test_an_attribute_list_has_no_name_for_its_images(read, tmp_path, options, end):
    marks = [" ".join(f"{1 if name in labels else -1:2}" for name in NAMES) for labels in LABELS]
    lines = ["5", " ".join(NAMES) + end, *(f"{row}.jpg {own}" for row, own in enumerate(marks))]
    rows = read("\n".join(lines), "list_attr.txt", **options)
    assert (labels_of(rows), rows.inputs[0]) == (LABELS, tmp_path / "0.jpg")


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
@pytest.mark.parametrize("header", [NAMES, ["", *NAMES]], ids=str)
def test_a_header_without_a_name_for_the_texts(read, suffix, header):
    rows = read([header, *(row[1:] for row in yes_no_tickets()[1:])], f"a{suffix}")
    assert (labels_of(rows), rows.inputs[3]) == (LABELS, "Thanks for the quick help")


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize("first", [0, 1])
def test_a_header_whose_first_or_last_name_is_missing(read, suffix, first):
    with pytest.raises(InputError, match="'billing' could be the first column or the second"):
        read([[*NAMES, ""], *([row[first], *row[2:]] for row in yes_no_tickets()[1:])], f"a{suffix}")


def test_a_last_label_column_without_a_name(read, notes):
    read([["id", "text", *NAMES[:2], ""], *yes_no_tickets()[1:]])
    assert "'5' lies among the labels" in notes.text


def test_the_row_names_of_r_are_not_a_column(read):
    header, *body = tickets()
    rows = read([header[1:], *([number, *row[1:]] for number, row in enumerate(body, 1))])
    assert (labels_of(rows), rows.inputs[3]) == (LABELS, "Thanks for the quick help")


def test_a_cell_too_many_in_every_row_is_not_a_row_name(read):
    with pytest.raises(InputError, match="3 cells"):
        read("text,labels\nThe page is slow,bug,ui\nCharged twice,billing,bug\n")


@pytest.mark.parametrize("missing", ["NA", "NaN", "null", "#N/A"])
def test_a_label_column_that_is_mostly_missing_is_not_dropped(read, missing):
    grid = [[*row, cell] for row, cell in zip(yes_no_tickets(), ["rare", 1, *[missing] * 4], strict=True)]
    with pytest.raises(InputError, match=r"row 3, column 'rare'.*unknown=nan"):
        read(grid)
    rows = read(grid, unclear_labels="unknown")
    assert (rows.label_counts[-1], unknown_of(rows)) == (1, [(row, "rare") for row in range(1, 5)])


@pytest.mark.parametrize("cells", [[""] * 7, ["NA"] * 7, [1, "maybe", "maybe", "", "", "", ""]], ids=str)
def test_an_unreadable_column_beside_the_labels_is_named(read, notes, cells):
    body = [[f"the text of row {row}", row % 2, 1 - row % 2, cell] for row, cell in enumerate(cells)]
    read([["text", "a", "b", "rare"], *body])
    assert "'rare' lies among the labels" in notes.text


@pytest.mark.parametrize(
    ("setting", "yeses", "unknown"),
    [
        ("unknown", 2, 1),
        ("yes", 3, 0),
        ("no", 2, 0),
        (False, 2, 0),
        ("-1=unknown", 2, 1),
        ("yes=-1,unknown=blank", 3, 5),
    ],
)
def test_minus_one_among_blanks(read, setting, yeses, unknown):
    content = "Path,a,b,c\n1.png,1.0,,\n2.png,,-1.0,0.0\n3.png,,1.0,\n"
    with pytest.raises(InputError, match=r"row 3, column 'b'.*--data.unclear_labels unknown=-1"):
        read(content)
    like = read(content, unclear_labels=setting).layout
    for rows in (read(content, unclear_labels=setting), read(content, like=like)):
        assert (rows.targets.nnz, 0 if rows.unknown is None else rows.unknown.nnz) == (yeses, unknown)


@pytest.mark.parametrize("setting", ["unknown", "unknown=NaN"])
@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_nan_in_the_targets_of_a_feature_table(read, suffix, setting):
    grid = [["mass", "label_a", "label_b"], [0.3, 1.0, 0.0], [0.7, 0.0, float("nan")], [0.1, 0.0, 1.0]]
    with pytest.raises(InputError, match=r"column 'label_b'.*--data.unclear_labels"):
        read(grid, f"a{suffix}")
    rows = read(grid, f"a{suffix}", unclear_labels=setting)
    assert (rows.inputs.names, unknown_of(rows)) == (["mass"], [(1, "label_b")])


@pytest.mark.parametrize("shares", [(1, 0), (0.67, 0.25), ("0,5", "0,49"), ("75%", "10%")], ids=str)
def test_shares_of_votes_need_a_cut_off(read, shares):
    grid = yes_no_tickets(*shares)
    grid[1][2] = 0.25
    with pytest.raises(InputError, match=r"row 2, column 'billing'.*--data.label_cutoff"):
        read(grid)
    assert_tickets(read(grid, label_cutoff=0.5))


def test_marks_with_an_exponent(read):
    assert_tickets(read(yes_no_tickets("10E-01", "0.0e-01")))


def test_a_last_column_of_shares_is_not_dropped(read):
    grid = [[*row, cell] for row, cell in zip(yes_no_tickets(), ["rude", 0.1, 0.9, 0.2, 0.3, 0], strict=True)]
    assert read(grid, label_cutoff=0.5).label_counts.tolist() == [2, 3, 1, 1]
    grid[0][-1] = "confidence"
    assert_tickets(read(grid))


@pytest.mark.parametrize("options", [{"unclear_labels": "maybe"}, {"label_cutoff": 0}], ids=str)
def test_bad_settings(read, options):
    with pytest.raises(InputError, match=f"--data.{next(iter(options))} is"):
        read(tickets(), **options)


ARFF = (
    "@relation 'notes: -C {}'\n@attribute cough {{0,1}}\n@attribute fever {{0,1}}\n@attribute flu {{0,1}}\n"
    "@data\n1,0,1\n0,1,0\n"
)


@pytest.mark.parametrize("count", [2, 45, -1])
@pytest.mark.parametrize("name", ["notes.xml", "labels.xml"])
def test_the_xml_file_wins_over_the_count_in_arff(read, tmp_path, notes, name, count):
    write(tmp_path / name, '<labels><label name="flu"/></labels>')
    assert read(ARFF.format(count), "notes.arff").label_names == ["flu"]
    assert (f"-C {count}, which disagrees with" in notes.text) == (count != -1)


def test_xml_files_of_other_names_count_only_if_one_fits(read, tmp_path):
    write(tmp_path / "other.xml", '<labels><label name="mumps"/></labels>')
    assert read(ARFF.format(-1), "notes.arff").label_names == ["flu"]
    for name in ("cough", "fever"):
        write(tmp_path / f"{name}.xml", f'<labels><label name="{name}"/></labels>')
    with pytest.raises(InputError, match=r"'cough.xml', 'fever.xml' could each name the labels"):
        read(ARFF.format(-1), "notes.arff")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text\none\n\nthree\n\n\nsix\n\n"),
        ("a.csv", "Export\n\ntext\r\none\r\n \r\nthree\r\n\r\n\r\nsix"),
        ("a.csv", "text,\none,\n,\nthree,\n,\n,\nsix,\n"),
        ("a.txt", "text\none\n\nthree\n\n\nsix\n"),
        ("a.xlsx", [["text"], ["one"], [], ["three"], [], [], ["six"]]),
    ],
)
def test_a_blank_line_in_one_column_shifts_no_id(tmp_path, name, content):
    (chunk,) = stream_inputs(write(tmp_path / name, content), kind="text")
    assert dict(zip(chunk.ids, chunk.inputs, strict=True)) == {"1": "one", "3": "three", "6": "six"}


@pytest.mark.parametrize(
    ("name", "option", "value", "advice"),
    [
        ("a.csv", "image_root", ".", "read as text data"),
        ("a.csv", "sheet", "Data", "from csv"),
        ("a.csv", "encoding", "gbk", "Unicode"),
        ("a.csv", "label_separator", ";", "no label cell needs it"),
        ("a.csv", "unclear_labels", "unknown", "no label cell needs it"),
        ("a.jsonl", "delimiter", ";", "from jsonl"),
        ("a.parquet", "header", False, "from parquet"),
    ],
)
def test_an_option_without_effect_draws_one_warning(read, tmp_path, notes, name, option, value, advice):
    like = read(yes_no_tickets(), name, kind="text", **{option: value}).layout
    read(yes_no_tickets(), name, kind="text", like=like, **{option: value})
    list(stream_inputs(tmp_path / name, ReadOptions(**{option: value}), kind="text", like=like))
    (warning,) = warnings(notes)
    assert warning.startswith(f"--data.{option} has no effect") and advice in warning


def test_options_that_a_format_does_not_take(read, notes):
    read("0,1 1:2\n1 2:1\n", "a.svm", id_column="id")
    assert "--data.id_column has no effect" in notes.text


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["all|a", "all|b", "all", "all|a", "all"], "'all' is on every row"),
        (["0", "1", "1"], "'0', '1' look like values"),
        (["yes", "no"], "look like values"),
        (["0.5", "1.0", "2"], "'0.5', '1.0' look like values"),
        (["a:0.9|b:0.2", "a:0.1"], "look like values"),
        (["3|-1", "4|5"], "'-1' look like values"),
        (["[a|b]", "c", "d"], "'[a', 'b]' look like values or pieces of a list"),
    ],
)
def test_labels_that_cannot_be_right(read, notes, cells, message):
    read(column(*cells))
    assert message in notes.text


def test_ordinary_labels_draw_no_warning(read, notes):
    read(column("0|27", "1|3", "python-3.x|.net", "[draft]|2.0", "a (b)|:]", "x|y"))
    assert not warnings(notes)


def test_settings_of_the_split_that_are_overruled(tmp_path, notes):
    from slp_lightning.data.files import TextFiles

    train, test = (str(write(tmp_path / name, column("a", "b"))) for name in ("train.csv", "test.csv"))
    TextFiles(train=train, test=test, val_fraction=0.2, test_fraction=0.3, folds=5).read_splits()
    assert [warning.split()[0] for warning in warnings(notes) if "no effect" in warning] == [
        "--data.test_fraction",
        "--data.folds",
    ]


@pytest.mark.parametrize(
    "cells",
    [
        ["[a]|[b]", "[b]"],
        ["(a); (b)", "(b)"],
        ["{a},{b}", "{b}"],
        ["<a> b", "<b>", "<a> <b>"],
        [[{"name": "a", "confidence": 1}, {"name": "b"}], [{"name": "b", "score": None}]],
    ],
)
def test_no_label_of_a_cell_is_lost_or_keeps_half_a_bracket(read, cells):
    assert labels_of(read(column(*cells), "data.jsonl"))[:2] == [["a", "b"], ["b"]]


def test_brackets_that_belong_to_names_stay(read):
    assert read(column("(A) joy (mild)|(B) fear", "(A) joy (mild)", "(A) joy (mild)")).label_names == [
        "(A) joy (mild)",
        "(B) fear",
    ]
    layout = read(column("[draft]", "a|b", "a")).layout
    assert labels_of(read(column("[draft]", "[draft]", "a"), like=layout)) == [["[draft]"]] * 2 + [["a"]]


def test_a_few_answers_in_a_table_of_mostly_single_rows_count(read):
    rows = [[number, f"text {number}", "ab"[number % 2], 1] for number in range(30)]
    assert labels_of(read([["id", "text", "label", "value"], *rows, [1, "text 1", "a", 0]]))[1] == ["b"]
    assert unknown_of(read([["id", "text", "label", "present"], *rows, [30, "text", "a", "?"]])) == [
        (30, "a")
    ]


def test_prodigy_choices_need_no_answer(read):
    options = [{"id": 0, "text": "a"}, {"id": 1, "text": "b"}]
    grid = [
        ["text", "label", "options", "accept"],
        ["one", "TOPIC", options, [0, 1]],
        ["two", "TOPIC", options, [1]],
    ]
    assert labels_of(read(grid, "data.jsonl")) == [["a", "b"], ["b"]]


@pytest.mark.parametrize("line", ['{"text": "%s", "labels": ["a"]}\n', '["%s", {"cats": {"a": 1}}]\n'])
def test_json_lines_are_known_however_long_the_first_is(read, line):
    assert labels_of(read(line % ("word " * 20_000) + line % "short", "data.json")) == [["a"], ["a"]]


def test_every_slot_is_read_under_any_name_and_in_a_later_file(read):
    first = read("text,Label,Label 2\none,a,b\ntwo,c,\n")
    later = read("text,Label,Label 2,Label 3\none,a,b,c\n", like=first.layout)
    assert (labels_of(first), labels_of(later)) == ([["a", "b"], ["c"]], [["a", "b", "c"]])
    for setting, labels in ((None, ["a", "b"]), ("tag1", ["a"])):
        like = read("text,tag1\none,a\n", label_columns=setting).layout
        assert labels_of(read("text,tag1,tag2\none,a,b\n", like=like)) == [labels]


@pytest.mark.parametrize("setting", [None, "label_*"])
def test_a_later_table_can_bring_a_label_column(read, notes, setting):
    like = read("size,flag,label_a\n1.5,0,1\n2.5,1,0\n", kind="table", label_columns=setting).layout
    later = read("size,flag,spare,label_a,label_b\n1.5,1,1,0,1\n", kind="table", like=like)
    assert later.label_names == ["label_a", "label_b"] and "'spare' were not labels" in notes.text


def test_a_yes_no_feature_beside_a_text_is_no_label_in_a_later_file(read):
    content = "text,paid,a,b\none,1,1,0\ntwo,0,0,1\n"
    like = read(content, text_columns="text", feature_columns="paid").layout
    assert read(content, kind="text", like=like).label_names == ["a", "b"]


def test_a_cutoff_in_votes_leaves_a_later_yes_no_file_alone(read, notes):
    votes = read("text,a,b\none,2,1\ntwo,0,3\n", label_columns="a,b", label_cutoff=2)
    later = read("text,a,b\none,1,0\ntwo,0,1\n", like=votes.layout)
    assert labels_of(votes) == labels_of(later) == [["a"], ["b"]] and "not as votes" in notes.text


def test_a_mark_of_review_erases_no_label(read, notes):
    assert labels_of(read("text,tags,checked\none,a,yes\ntwo,b,no\n")) == [["a"], ["b"]]
    assert "whatever 'checked' says" in notes.text
    assert labels_of(read("text,tags,checked\none,a,yes\none,b,no\n")) == [["a"]]


def test_years_that_pandas_has_saved_as_floats_are_times(read):
    rows = read("text,tags,year\none,a,2019.0\ntwo,b,\n", time_column="year")
    assert rows.times.tolist() == [2019, float("-inf")]


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
@pytest.mark.parametrize("chunk_rows", [1, 9])
def test_an_empty_row_shifts_no_row_number(tmp_path, name, chunk_rows):
    empty = ["", ""]
    grid = [empty, ["text", "tags"], empty, ["two", "x"], empty, empty, ["five", "y"], empty]
    chunks = stream_inputs(write(tmp_path / name, grid), kind="text", chunk_rows=chunk_rows)
    found = [pair for chunk in chunks for pair in zip(chunk.ids, chunk.inputs, strict=True)]
    assert found == [("2", "two"), ("5", "five")] and read_rows(tmp_path / name).ids == ["2", "5"]
