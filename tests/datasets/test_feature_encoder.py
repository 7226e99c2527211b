import json

import numpy as np
import pytest
from scipy import sparse
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import StandardScaler

from slp_lightning import keep_rows
from slp_lightning.errors import InputError
from slp_lightning.models.encoders import FeatureEncoder
from slp_lightning.preprocessing.inputs import FeatureTable

NAN = np.nan
LAYOUTS = pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])


def table(rows, names, categories=None, layout=np.asarray):
    return FeatureTable(layout(np.array(rows, dtype=np.float32)), list(names), categories or {})


# So that a few rows will do for a worked value.
@keep_rows()
def fitted(train, scaling="standard"):
    encoder = FeatureEncoder(scaling)
    encoder.setup(train)
    return encoder


def encode(encoder, inputs):
    count = inputs.shape[0] if sparse.issparse(inputs) else len(inputs)
    return encoder(encoder.prepare(inputs).take(np.arange(count))).numpy()


def mixed(layout=np.asarray):
    rows = [[1, 0, 1], [3, 1, 0], [NAN, 2, 1], [2, NAN, 0]]
    return table(rows, ["size", "colour", "flag"], {"colour": ["red", "green", "blue"]}, layout)


@LAYOUTS
def test_standard_scaling_equals_scikit_learn(layout):
    rng = np.random.default_rng(0)
    values = rng.normal(5, 3, (60, 4)) * (rng.random((60, 4)) < 0.6)
    values[rng.random((60, 4)) < 0.1] = NAN
    train, later = values[:40], values[40:]
    expected = StandardScaler().fit(train).transform(SimpleImputer().fit(train).transform(later))
    encoder = fitted(table(train, "abcd", layout=layout))
    np.testing.assert_allclose(encode(encoder, table(later, "abcd", layout=layout)), expected, atol=1e-5)


@LAYOUTS
def test_min_max_spares_binary_constant_and_empty_columns(layout):
    encoder = fitted(table([[2, 1, 7, NAN], [4, 0, 7, NAN]], "abcd", layout=layout), "min_max")
    encoded = encode(encoder, table([[3, 1, 8, NAN]], "abcd", layout=layout))
    np.testing.assert_allclose(encoded, [[1 / (2 + 1e-5), 1, 1, 0]], rtol=1e-6)


@LAYOUTS
def test_nominal_columns_become_indicators(layout):
    encoder = fitted(mixed(layout), "none")
    expected = [[1, 1, 1, 0, 0], [3, 0, 0, 1, 0], [2, 1, 0, 0, 1], [2, 0, 0, 0, 0]]
    assert encode(encoder, mixed(layout)).tolist() == expected
    assert encoder.out_features == 5
    assert not list(encoder.parameters())


@LAYOUTS
def test_later_tables_are_matched_by_name(layout, caplog):
    later = table(
        [[0, 1, 9, 5], [1, 0, 9, 6]], ["colour", "flag", "x", "size"], {"colour": ["blue", "pink"]}, layout
    )
    assert encode(fitted(mixed(), "none"), later).tolist() == [[5, 1, 0, 0, 1], [6, 0, 0, 0, 0]]
    assert "'pink'" in caplog.text
    assert "'x'" in caplog.text


def test_a_column_read_as_numbers_once_and_as_categories_once():
    as_numbers, as_categories = table([[2], [10]], "a"), table([[1], [0]], "a", {"a": ["10", "2"]})
    assert encode(fitted(as_categories), as_numbers).tolist() == [[0, 1], [1, 0]]
    assert encode(fitted(as_numbers, "none"), as_categories).tolist() == [[2], [10]]


def test_a_category_is_found_under_any_spelling_of_its_number_and_no_other():
    names = ["2.5", "1234567890123456789", "1e999", "sNaN"]
    encoder = fitted(table([[0], [1], [2], [3]], "a", {"a": names}))
    assert (
        encode(encoder, [["2.50"], [1234567890123456789], ["1E999"], ["sNaN"]]).tolist() == np.eye(4).tolist()
    )
    assert not encode(encoder, [["1234567890123456790"], ["2e999"]]).any()


def test_absent_libsvm_features_are_zeros(caplog):
    encoder = fitted(table([[1, 2, 3]], ["f0", "f1", "f2"], layout=sparse.csr_array), "none")
    assert encode(encoder, table([[5]], ["f1"], layout=sparse.csr_array)).tolist() == [[0, 5, 0]]
    longer = table([[5, 6, 7]], ["f1", "f2", "f3"], layout=sparse.csr_array)
    assert encode(encoder, longer).tolist() == [[0, 5, 6]]
    assert "Ignoring 1 value" in caplog.text


def test_sparse_data_stays_sparse_until_the_batch():
    values = sparse.csr_array(([2.0, 3.0], ([0, 5], [1, 49_999])), shape=(500_000, 50_000), dtype=np.float32)
    wide = FeatureTable(values, [f"x{column}" for column in range(50_000)])
    batch = fitted(wide).prepare(wide).take(np.array([5, 0]))
    assert batch.nonzero().tolist() == [[0, 49_999], [1, 1]]


def test_python_inputs():
    encoder, expected = fitted(mixed(), "none"), [[4, 1, 0, 1, 0], [2, 0, 0, 0, 0]]
    assert encode(encoder, [[4, "green", True], [None, None, 0]]).tolist() == expected
    records = [{"flag": 1, "size": "4", "colour": "green"}, {"size": NAN, "colour": "pink", "flag": 0}]
    assert encode(encoder, records).tolist() == expected
    assert encode(encoder, []).shape == (0, 5)
    numbers = fitted(table([[1, 2]], "ab"), "none")
    for inputs in (np.array([[3, 4]]), sparse.coo_matrix([[3, 4]])):
        assert encode(numbers, inputs).tolist() == [[3, 4]]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (table([[1, 1]], ["sizes", "flag"]), "lacks columns .*'size', 'colour'.*Did you mean 'sizes'"),
        ([{"size": 1, "flag": 1}], "Row 1 lacks .*'colour'"),
        ([[1, "red"]], "3 values each"),
        ([[1, "red", 0], [1]], "3 values each"),
        ([1, "red", 0], "list of rows"),
        ([["big", "red", 0]], "Row 1, column 'size': 'big' is not a number"),
        ([[1, "red", 0], [1, "red", 1e99]], "Row 2, column 'flag': .* is infinite"),
    ],
)
def test_inputs_that_do_not_fit(inputs, message):
    with pytest.raises(InputError, match=message):
        fitted(mixed()).prepare(inputs)


def test_assets_alone_rebuild_the_preprocessing():
    encoder, rebuilt = fitted(mixed()), FeatureEncoder()
    rebuilt.restore(json.loads(json.dumps(encoder.assets(), allow_nan=False)))
    np.testing.assert_array_equal(encode(rebuilt, mixed()), encode(encoder, mixed()))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_few_outliers_do_not_squash_a_column(form):
    rng = np.random.default_rng(0)
    salary, bonus, age = rng.normal([50_000, 900, 40], [9000, 100, 10], (600, 3)).T
    salary[:3], bonus[100:] = 999_999_999, 0
    table = FeatureTable(form(np.float32([salary, bonus, age]).T), ["salary", "bonus", "age"])
    encoder = FeatureEncoder()
    encoder.setup(table)
    scaled = encoder(encoder.prepare(table).take(np.arange(600))).numpy()
    assert scaled[3:, 0].std() > 0.7 and scaled[3:, 0].max() < scaled[0, 0] < 12
    for position, column in ((1, bonus), (2, age)):
        np.testing.assert_allclose(scaled[:, position], (column - column.mean()) / column.std(), atol=1e-4)
