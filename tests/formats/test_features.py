"""Feature vectors from ordinary tables."""

import numpy as np
import pytest

from slp_lightning.errors import InputError


def numbers(read, *cells, **settings):
    content = "size;tags\n" + "".join(f"{cell};a\n" for cell in cells)
    return read(content, kind="table", **settings)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet", ".xlsx"])
def test_numeric_nominal_and_missing(read, suffix):
    grid = [
        ["id", "size", "colour", "tags"],
        [7, 1.234, "red", "a|b"],
        [8, None, "blue", "a"],
        [9, -2.0, None, "b"],
    ]
    rows = read(grid, f"data{suffix}")
    assert (rows.kind, rows.ids, rows.inputs.names) == ("table", ["7", "8", "9"], ["size", "colour"])
    assert rows.inputs.categories == {"colour": ["blue", "red"]}
    np.testing.assert_allclose(rows.inputs.values, [[1.234, 1], [np.nan, 0], [-2, np.nan]], rtol=1e-6)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,5", "1.234,5", "1.234", "1,250"], [1.5, 1234.5, 1234, 1.25]),
        (["1.5", "1,234.5", "1,234", "1.250"], [1.5, 1234.5, 1234, 1.25]),
        (["1\u00a0234,5", "−2", "(3)", "4-", "1e3", "１２"], [1234.5, -2, -3, -4, 1000, 12]),
        (["1", "NA", "?", "", "n/a", "NaN"], [1, *[np.nan] * 5]),
    ],
)
def test_numbers_as_people_write_them(read, cells, values):
    np.testing.assert_allclose(numbers(read, *cells).inputs.values[:, 0], values)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "about 2", "3"], "row 3, column 'size': 'about 2' is not a number"),
        (["1", "inf"], "row 3, column 'size'.*infinite"),
        (["1,234", "12"], "could be 1.234 or 1234"),
        (["1.5 kg", "2.5 kg", "3 kg"], "with a unit"),
    ],
)
def test_doubtful_numbers_are_refused(read, cells, message):
    with pytest.raises(InputError, match=message):
        numbers(read, *cells)


def test_a_later_file_keeps_the_decimal_mark(read):
    assert numbers(read, "1,250", like=numbers(read, "1,5").layout).inputs.values.tolist() == [[1.25]]


def test_yes_no_features_are_not_taken_for_labels(read):
    content = "age,smoker,a,b\n30,1,0,1\n41,0,1,1\n52,0,0,0\n"
    with pytest.raises(InputError, match=r"labels or features.*'smoker..b'"):
        read(content, kind="table")
    assert read(content, label_columns="a..b").inputs.names == ["age", "smoker"]
    assert read(content, feature_columns="age,smoker").label_names == ["a", "b"]
    assert read(content.replace("a,b", "label_a,label_b")).inputs.names == ["age", "smoker"]


def test_a_later_file_is_matched_by_name_and_keeps_nominal_columns(read):
    like = read("size,grade,tags\n1,low,a\n2,high,b\n3,7,a\n", kind="table").layout
    table = read("note,GRADE,Size,tags\nany word,7,5,a\n,8,6,b\n", kind="table", like=like).inputs
    assert (table.names, table.categories) == (["size", "grade"], {"grade": ["7", "high", "low", "8"]})
    assert table.values.tolist() == [[5, 0], [6, 3]]
    with pytest.raises(InputError, match="no column 'grade'"):
        read("size,tags\n1,a\n", kind="table", like=like)


def test_the_index_that_pandas_writes_is_no_feature(read):
    assert read(",size,tags\n0,5,a\n1,6,b\n2,7,a\n", kind="table").inputs.names == ["size"]


def test_an_arff_file_need_not_name_its_labels_again(read):
    arff = "@relation {}\n@attribute a {{0,1}}\n@attribute size numeric\n@data\n1,2.5\n0,3\n"
    like = read(arff.format("'toy: -C 1'"), "train.arff").layout
    for name, content in [("test.arff", arff.format("toy")), ("test.csv", "size,a\n2.5,1\n3,0\n")]:
        rows = read(content, name, kind="table", like=like)
        assert (rows.label_names, rows.inputs.values.tolist()) == (["a"], [[2.5], [3]])
    with pytest.raises(InputError, match=r"configs/table\.yaml"):
        read(arff.format("'toy: -C 1'"), "train.arff", kind="text")


def test_one_hot_features_are_not_taken_for_labels(read):
    with pytest.raises(InputError, match="labels or features"):
        read("age,class_first,class_second,a,b\n30,1,0,0,1\n41,0,1,1,1\n", kind="table")


def test_numbers_can_be_declared_categories(read):
    rows = numbers(read, "2", "10", "4+", "2", nominal_columns="size")
    assert rows.inputs.categories == {"size": ["10", "2", "4+"]}
    later = numbers(read, "2", "10", like=rows.layout)
    assert later.inputs.values.ravel().tolist() == [1, 0]
    with pytest.raises(InputError, match="nominal_columns"):
        numbers(read, "2", "10", "4+")
