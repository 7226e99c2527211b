"""The public data sets in SLP_DATA_DIR against their published counts. Nothing is downloaded."""

import csv
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from slp_lightning.data.benchmarks import (
    COCOMLT,
    VOCMLT,
    Cooking,
    GoEmotions,
    PascalVOC,
    Reuters,
    SemEval,
    TableBenchmark,
    TibSid,
)
from slp_lightning.data.formats import Rows
from slp_lightning.data.formats.checks import copied_labels
from slp_lightning.data.formats.image_files import object_names
from slp_lightning.data.formats.read import read_whole
from slp_lightning.data.formats.rows import encode_labels
from slp_lightning.data.formats.sources import identify
from slp_lightning.errors import InputError
from slp_lightning.utils.files import data_dir

pytestmark = pytest.mark.real_data


def need(name):
    if not (path := data_dir() / name).exists():
        pytest.skip(f"{path} is absent")
    return path


def read(name):
    return read_whole(identify(need(name)))


def published_labels(name):
    with need(f"mlt_splits/{name}/train_labels.csv").open() as file:
        (_, *names), *lines = csv.reader(file)
    return names, {line[0]: {names[k] for k, flag in enumerate(line[1:]) if flag == "1"} for line in lines}


@pytest.mark.parametrize(
    ("benchmark", "folder", "sizes", "groups"),
    [
        (Reuters, "reuters", [6769, 1000, 3019], [30, 31, 29]),
        (SemEval, "semeval2018", [6838, 886, 3259], [3, 4, 4]),
        (GoEmotions, "goemotions", [43410, 5426, 5427], [9, 9, 10]),
    ],
)
def test_text_sets(benchmark, folder, sizes, groups):
    need(folder)
    data = benchmark()
    splits = data.read_splits()
    parts = [splits.train, splits.val, splits.test]
    assert [len(rows) for rows in parts] == sizes
    assert [len(group) for group in data.label_groups(splits.train).values()] == groups
    assert splits.caveats == []
    if benchmark is SemEval:
        assert [(rows.targets.sum(axis=1) == 0).sum() for rows in parts] == [204, 14, 75]
    if benchmark is GoEmotions:
        assert sum(text.startswith('"') for text in splits.train.inputs) == 1097


@pytest.mark.parametrize(
    ("benchmark", "name", "size", "sizes"),
    [(VOCMLT, "voc_mlt", 1142, [6, 6, 8]), (COCOMLT, "coco_mlt", 1909, [22, 33, 25])],
)
def test_the_groups_of_the_long_tailed_cuts(benchmark, name, size, sizes):
    names, labels = published_labels(name)
    rows = Rows("image", list(labels), list(labels), *encode_labels(list(labels.values()), names))
    groups = benchmark().label_groups(rows)
    assert (len(rows), [len(group) for group in groups.values()]) == (size, sizes)
    published = json.loads(need(f"mlt_splits/{name}/classes.json").read_text())
    assert groups == {group: published[group] for group in groups}


def test_the_voc_mlt_annotations_parse_to_their_rows(tmp_path):
    _, labels = published_labels("voc_mlt")
    with zipfile.ZipFile(need("mlt_splits/voc_mlt_annotations_899.zip")) as archive:
        files = {name.rpartition("/")[2][:-4]: name for name in archive.namelist() if name.endswith(".xml")}
        parsed = {
            key: set(object_names(Path(archive.extract(name, tmp_path)))) for key, name in files.items()
        }
    assert len(parsed) == 899
    assert parsed == {key: labels[key] for key in parsed}


def test_the_coco_mlt_images_at_hand_have_their_published_labels():
    need("coco/train2017")
    _, labels = published_labels("coco_mlt")
    train = COCOMLT(allow_partial=True).read_splits().train
    names = np.array([name.replace(" ", "_") for name in train.label_names])
    assert [set(names[row]) for row in train.targets.toarray()] == [labels[key] for key in train.ids]


def test_pascal_voc_validates_on_a_tenth():
    need("voc/VOCdevkit")
    splits = PascalVOC(allow_partial=True).read_splits()
    assert len(splits.val) / (len(splits.train) + len(splits.val)) == pytest.approx(0.1, abs=0.02)
    assert splits.train.label_counts.all()


@pytest.mark.parametrize(
    ("name", "file", "labels_per_row"),
    [
        ("corel5k", "mulan/corel5k", 3.522),
        ("rcv1_s1", "mat/rcv1subset1_top944.mat", 2.880),
        ("corel16k_s1", "mat/Corel16k001.mat", 2.859),
        ("delicious", "mulan/delicious", 19.020),
        ("emotions", "mulan/emotions", 1.868),
        ("yeast", "mulan/yeast", 4.237),
        ("flags", "mulan/flags", 3.392),
        ("enron", "mulan/enron", 3.378),
    ],
)
def test_table_sets(name, file, labels_per_row, caplog):
    # Reading checks the numbers of rows, features and labels, and warns of labels among the features.
    need(file)
    splits = TableBenchmark(name=name).read_splits()
    parts = [splits.train, splits.val, splits.test]
    found = sum(rows.targets.nnz for rows in parts) / sum(map(len, parts))
    assert found == pytest.approx(labels_per_row, abs=6e-4)
    assert not caplog.messages and all(rows.unknown is None for rows in parts)
    is_comparable = name in ("corel5k", "corel16k_s1", "delicious")
    assert [name in caveat for caveat in splits.caveats] == ([] if is_comparable else [True])


@pytest.mark.parametrize(
    ("file", "rows", "features", "labels"),
    [
        ("mulan/corel5k/Corel5k-sparse.arff", 5000, 499, 374),
        ("mulan/corel5k/Corel5k-test.arff", 500, 499, 374),
        ("mulan/emotions/emotions.arff", 593, 72, 6),
        ("mulan/flags/flags.arff", 194, 19, 7),
        ("mulan/tmc2007/tmc2007-500-test.arff", 7077, 500, 22),
        ("meka/Enron.arff.bz2", 1702, 1001, 53),
        ("meka/Music.arff", 592, 71, 6),
    ],
)
def test_sound_feature_files(file, rows, features, labels):
    found = read(file)
    assert (*found.inputs.values.shape, len(found.label_names)) == (rows, features, labels)
    assert found.unknown is None
    assert copied_labels(found) == {}


def test_corel5k_dense_equals_sparse():
    dense, test = read("mulan/corel5k/Corel5k-test.arff"), read("mulan/corel5k/Corel5k-test-sparse.arff")
    np.testing.assert_array_equal(dense.inputs.values, test.inputs.values.toarray())
    np.testing.assert_array_equal(dense.targets.toarray(), test.targets.toarray())
    train = read("mulan/corel5k/Corel5k-train-sparse.arff")
    assert [(rows.label_counts == 0).sum() for rows in (train, test)] == [3, 111]


def test_a_file_with_no_known_label_loads():
    rows = read("meka/Music_missing_classes.arff")
    assert (rows.targets.nnz, rows.unknown.nnz) == (0, 592 * 6)


def test_targets_with_several_values_are_refused():
    with pytest.raises(InputError, match=r"line \d+: 'c-class' is '2'"):
        read("meka/solar_flare.arff")


def test_labels_among_the_features_are_noticed():
    copies = copied_labels(read("mat/corel5k.mat"))
    assert len(copies) > 300
    assert all(int(feature[1:]) > 499 for feature in copies)


@pytest.mark.parametrize(
    ("benchmark", "sizes"), [(Cooking, (12404, 3000, 735)), (TibSid, (90452, 19949, 35116))]
)
def test_tag_sets(benchmark, sizes):
    need(benchmark.folder)
    splits = benchmark().read_splits()
    assert (len(splits.train) + len(splits.val), len(splits.test), len(splits.train.label_names)) == sizes
    assert splits.train.label_counts.min() > 0 and splits.caveats == []
    if benchmark is Cooking:
        assert splits.hashes["val"].startswith("dfa8f5f7f9d5a5d9"), "published results rest on this split"
