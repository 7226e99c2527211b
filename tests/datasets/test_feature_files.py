import bz2
import gzip

import numpy as np
import pytest
from scipy import sparse
from scipy.io import savemat
from sklearn.datasets import dump_svmlight_file

from slp_lightning.data.formats import ReadOptions, Rows, read_rows, stream_inputs
from slp_lightning.data.formats.checks import copied_labels, warn_about_copied_labels
from slp_lightning.data.formats.libsvm import looks_like_libsvm
from slp_lightning.data.formats.read import read_whole
from slp_lightning.data.formats.rows import row_numbers
from slp_lightning.data.formats.sources import identify
from slp_lightning.errors import InputError
from slp_lightning.preprocessing.inputs import FeatureTable
from tests.formats.files import write

HEADER = """% A comment
@RELATION 'pets: -C -2'

@attribute 'body size' NUMERIC
@attribute colour {red, 'dark, blue', café}
@attribute tame {0,1}
@attribute cat {0,1}
@attribute dog\t{1,0} % the other way round
@data
"""
DENSE = HEADER + "1.5,red,1,1,0\n?, 'dark, blue' ,0,0,1 % a dog\n\n0,café,0,?,1\n"
SPARSE = HEADER + "{0 1.5,2 1,3 1,4 0}\n{0 ?, 1 'dark, blue'}\n{3 ?,1 café}\n"
UNDECLARED = DENSE.replace(": -C -2", "")


def dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else matrix


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, name="pets.arff", need_labels=True, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_whole(identify(tmp_path / name, ReadOptions(**options), need_labels=need_labels))

    return write_and_read


@pytest.mark.parametrize("text", [DENSE, SPARSE], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode("utf-16"),
        lambda text: text.encode("cp1252"),
        lambda text: gzip.compress(text.encode()),
        lambda text: bz2.compress(text.encode()),
    ],
    ids=["plain", "windows", "utf-16", "cp1252", "gzip", "bzip2"],
)
def test_arff(read, text, save):
    rows = read(save(text))
    assert rows.inputs.names == ["body size", "colour", "tame"]
    assert rows.inputs.categories == {"colour": ["red", "dark, blue", "café"]}
    np.testing.assert_array_equal(dense(rows.inputs.values), [[1.5, 0, 1], [np.nan, 1, 0], [0, 2, 0]])
    assert sparse.issparse(rows.inputs.values) == (text == SPARSE)
    assert rows.label_names == ["cat", "dog"]
    assert rows.targets.toarray().tolist() == [[1, 0], [0, 1], [0, 1]]
    assert rows.unknown.toarray().tolist() == [[0, 0], [0, 0], [1, 0]]


@pytest.mark.parametrize("first", ["1,0,2.5", "{0 1,2 2.5}"])
def test_arff_mixes_dense_sparse_and_weighted_rows(read, first, caplog):
    header = "@relation 'r: -C 1'\n@attribute y numeric\n@attribute a real\n@attribute b real\n@data\n"
    rows = read(f"{header}{first}\n{{}}\n0\t3\t4\n{{1 7}}, {{5}}\n")
    assert dense(rows.inputs.values).tolist() == [[0, 2.5], [0, 0], [3, 4], [7, 0]]
    assert rows.label_counts.tolist() == [1]
    assert "Weights are ignored" in caplog.text


@pytest.mark.parametrize("name", ["pets.arff", "pets-train.arff", "Pets_test-sparse.arff.gz"])
def test_mulan_labels_are_found_and_matched_by_name(read, tmp_path, name):
    labels = '<label name="dog"><label name="tame"/></label>'
    (tmp_path / "pets.xml").write_text(
        f'<labels xmlns="http://mulan.sourceforge.net/labels">{labels}</labels>'
    )
    (tmp_path / "pom.xml").write_text("<project/>")
    rows = read(UNDECLARED, name)
    assert (rows.label_names, rows.label_counts.tolist()) == (["tame", "dog"], [1, 2])


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        ('<labels><label name="fox"/></labels>', "not attributes of pets.arff: 'fox'"),
        ("<labels>", "not a readable XML"),
        ('<!DOCTYPE l [<!ENTITY e "cat">]><labels><label name="&e;"/></labels>', "EntitiesForbidden"),
    ],
)
def test_bad_label_files(read, tmp_path, xml, message):
    (tmp_path / "pets.xml").write_text(xml)
    with pytest.raises(InputError, match=message):
        read(UNDECLARED)


@pytest.mark.parametrize("options", [{}, {"label_columns": "cat,dog", "encoding": "cp1251"}])
def test_a_later_arff_needs_no_label_file(tmp_path, options):
    train, later = write(tmp_path / "a" / "pets.arff", UNDECLARED), write(tmp_path / "new.arff", UNDECLARED)
    write(tmp_path / "a" / "pets.xml", '<labels><label name="cat"/><label name="dog"/></labels>')
    options = ReadOptions(**options)
    trained = read_rows(train, options)
    rows = read_rows(later, options, like=trained.layout)
    assert (rows.label_names, rows.label_counts.tolist()) == (["cat", "dog"], [1, 2])
    assert rows.inputs.categories["colour"][-1] == "café"
    (chunk,) = stream_inputs(later, options, kind="table", like=trained.layout)
    assert chunk.inputs.names == rows.inputs.names == ["body size", "colour", "tame"]


def test_options_settle_the_roles(read):
    assert read(DENSE, label_columns="t*, dog").label_names == ["tame", "dog"]
    assert read(UNDECLARED, label_columns="4..dog").label_names == ["cat", "dog"]
    rows = read(DENSE, feature_columns=["tame"], id_column="body size", group_column="colour")
    assert (rows.inputs.names, rows.ids, rows.groups[2]) == (["tame"], ["1.5", "", "0"], "café")
    with pytest.raises(InputError, match="Did you mean 'dog'"):
        read(DENSE, label_columns="dogs")


def test_strings_name_the_rows_and_are_no_features(read, caplog):
    header = "@relation 'r: -C 1'\n@attribute y {no,yes}\n@attribute ID string\n@attribute note string\n"
    rows = read(header + "@attribute a real\n@data\nyes,'it\\'s 5%,\\nno?',x,1\nno,don't,y,2\n")
    assert (rows.ids, rows.inputs.names) == (["it's 5%,\nno?", "don't"], ["a"])
    assert "left out: 'note'" in caplog.text
    with pytest.raises(InputError, match="save it as CSV"):
        read(header + "@data\nyes,a,b\n")


def test_prediction_needs_no_labels(read):
    assert read(DENSE, need_labels=False).inputs.names == ["body size", "colour", "tame"]
    assert read(UNDECLARED, need_labels=False, label_columns="fox").label_names == []
    assert read("1:2 3:1\n", "new.svm", need_labels=False).inputs.values.toarray().tolist() == [[2, 0, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (UNDECLARED, "does not say which attributes are labels"),
        (DENSE.replace("-C -2", "-C 9"), "only 5 attributes"),
        (DENSE.replace("tame", "cat"), "line 7: the name 'cat' is taken"),
        (DENSE.replace("NUMERIC", "relational"), "line 4: expected.*relational"),
        (DENSE.replace("@data\n", ""), "line 9: expected"),
        (HEADER, "no rows"),
        ("", "is empty"),
        ("% nothing", "no @data"),
        (HEADER + "1,red,1,1\n", "line 10 has 4 values"),
        (HEADER + "1,pink,1,1,0\n", "line 10: 'colour' is 'pink'"),
        (HEADER + "big,red,1,1,0\n", "line 10: 'body size' is 'big'"),
        (DENSE + "1e99,red,1,1,0\n", "line 14, column 'body size', is infinite"),
        (SPARSE + "{0 inf}\n", "line 13, column 'body size', is infinite"),
        (HEADER + "{5 1}\n", "line 10: '.5 1.' is not a sparse row.*from 0 to 4"),
        (HEADER + "{-1 1}\n", "line 10: '.-1 1.' is not a sparse row"),
        (HEADER + "{2 1,2 0}\n", "at most once"),
        (HEADER + "{0 1.25", "cut short"),
        (
            DENSE.replace("cat {0,1}", "cat {0,1,2}") + "1,red,1,2,0\n",
            "line 14: 'cat' is '2', but must be one of '0', '1'",
        ),
    ],
)
def test_bad_arff(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.fixture
def matrices():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(40, 7)).round(2) * (rng.random((40, 7)) < 0.4)
    targets = (rng.random((40, 12)) < 0.3).astype(int)
    features[5], targets[5:7] = 0, 0
    return features.astype(np.float32), targets


@pytest.mark.parametrize("zero_based", [True, False])
def test_libsvm_as_scikit_learn_writes_it(matrices, tmp_path, zero_based):
    features, targets = matrices
    path = tmp_path / "data.svm"
    dump_svmlight_file(features, targets, str(path), zero_based=zero_based, multilabel=True, comment="ours")
    assert looks_like_libsvm(path.read_text()[:400])
    rows = read_whole(identify(path))
    np.testing.assert_array_equal(rows.inputs.values.toarray(), features)
    np.testing.assert_array_equal(rows.targets.toarray(), targets)
    assert rows.inputs.names[0] == ("f0" if zero_based else "f1")
    assert rows.label_names == [str(number) for number in range(12)]


def test_a_libsvm_feature_keeps_its_name(read, tmp_path):
    for text in ("a 2:5\n", "a 0:1 2:5\n", "1 9 1\n0 2:5\n", "1 3 1\n1 2:5 3:1\n"):
        table = read(text, "data.svm").inputs
        assert table.values[0, table.names.index("f2")] == 5
    like = {"feature_names": [f"f{index}" for index in range(1, 7)]}
    assert read_whole(identify(tmp_path / "data.svm", like=like)).inputs.names == like["feature_names"]


def test_the_libsvm_header_sets_the_sizes(read):
    rows = read("2 5 4\n0, 2 1:1 # note\n+2 qid:3 3:2\n", "data.txt")
    assert (rows.inputs.values.shape, rows.label_counts.tolist()) == ((2, 5), [1, 0, 2, 0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 1:1\n1 2:x\n", "line 2: cannot read '1 2:x'"),
        ("1 2:0,5\n", "decimal point"),
        ("1 2:inf\n", "finite"),
        ("1 2:1 2:3\n", "each feature once"),
        ("1 2 3:1\n", "commas between them"),
        ("3 5 2\n1 1:1\n", "declares 3 rows"),
        ("1 5 2\n1 7:1\n", "5 features.*does not fit"),
        ("1 5 2\n7 1:1\n", "2 labels.*does not fit"),
        ("1 99999999999999999999:1\n", "SLP_MAX_COLUMNS"),
        ("# nothing\n", "no rows"),
    ],
)
def test_bad_libsvm(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text, "data.svm")


@pytest.mark.parametrize(
    "head", ["", "text,tags\nhello,a\n", "1 2 3\n", "at\ttag\n12:30\ta\n", '{"a":1}\n', DENSE]
)
def test_other_files_do_not_look_like_libsvm(head):
    assert not looks_like_libsvm(head)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x, y: {"data": x, "target": 2 * y.T - 1, "name": "set"},
        lambda x, y: {"X": sparse.csc_array(x), "Y": sparse.csc_array(y)},
        lambda x, y: {"features": x.T, "labels": y.T.astype(bool)},
        lambda x, y: {"X_test": x[30:], "Y_test": y[30:], "X_train": x[:30], "Y_train": y[:30]},
        lambda x, y: {
            "train_data": x[:9],
            "train_target": y[:9].T,
            "test_data": x[9:],
            "test_target": y[9:].T,
        },
    ],
)
def test_mat(matrices, tmp_path, arrange):
    savemat(tmp_path / "set.mat", arrange(*matrices))
    rows = read_whole(identify(tmp_path / "set.mat"))
    np.testing.assert_array_equal(dense(rows.inputs.values), matrices[0])
    np.testing.assert_array_equal(rows.targets.toarray(), matrices[1])


def test_mat_with_other_names_and_unknown_labels(tmp_path):
    savemat(tmp_path / "set.mat", {"a": np.eye(3), "b": [[1, np.nan], [-1, 1], [-1, -1]]})
    with pytest.raises(InputError, match="'a 3x3', 'b 3x2'"):
        read_whole(identify(tmp_path / "set.mat"))
    rows = read_whole(identify(tmp_path / "set.mat", ReadOptions(feature_columns="a", label_columns="b")))
    assert rows.unknown.toarray().tolist() == [[0, 1], [0, 0], [0, 0]]
    assert rows.label_counts.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"X": np.eye(3), "Y": np.ones((4, 2))}, "share no length"),
        ({"X": np.eye(3), "Y": [[1], [2], [3]]}, "holds '1', '2', '3'"),
        ({"X": np.eye(3), "Y": [[1], [0], [-1]]}, "holds '-1', '0', '1'"),
        ({"X": [[1, np.inf]], "Y": [[1]]}, "row 1, column 'x2', is infinite"),
        (b"", "is empty"),
        (b"M", "not a readable MATLAB file"),
        (b"text " * 100, "not a readable MATLAB file"),
        (b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM", "-v7"),
    ],
)
def test_bad_mat(tmp_path, content, message):
    path = tmp_path / "set.mat"
    path.write_bytes(content) if isinstance(content, bytes) else savemat(path, content)
    with pytest.raises(InputError, match=message):
        read_whole(identify(path))


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_features_that_copy_a_label(matrices, layout, caplog):
    features, targets = matrices
    targets[:, 3] = np.arange(40) == 0
    near_copy = targets[:, 4] | (np.arange(40) == 5)
    copies = [3 * targets[:, 0], 1 - targets[:, 1], 2 * targets[:, 2] - 1, targets[:, 3], near_copy]
    table = FeatureTable(
        layout(np.column_stack([*copies, features]).astype(np.float32)), list("abcdefghijkl")
    )
    rows = Rows("table", table, row_numbers(40), list("ABCDEFGHIJKL"), sparse.csr_array(targets == 1))
    assert copied_labels(rows) == {"a": "A", "b": "B", "c": "C"}
    warn_about_copied_labels(rows)
    assert "'a = A'" in caplog.text
