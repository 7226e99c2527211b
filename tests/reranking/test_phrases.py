"""Phrases, names as phrases, and passages: what one place in a long text says."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
from scipy import sparse

from slp_lightning import Predictor, keep_rows
from slp_lightning.inference.export import export
from slp_lightning.preprocessing.phrases import find_phrases, hash_parts, hash_stems, shared_phrases
from slp_lightning.preprocessing.words import Corpus
from slp_lightning.reranking.sources import Mentions, Phrases, Training, WordParts
from slp_lightning.reranking.views import Views
from slp_lightning.runs.fit import fit
from slp_lightning.runtime import Model
from tests.reranking.topics import made_up_words
from tests.runs.support import QUIET, refusal, write_csv

FILLER = made_up_words(300, np.random.default_rng(0))
# Each word is filler too, so only the three together say anything.
PHRASES = {f"t{label}": " ".join(FILLER[3 * label : 3 * label + 3]) for label in range(6)}


def views(*texts):
    return Views(len(texts), stems=hash_stems(Corpus.of(texts)), parts=hash_parts(Corpus.of(texts)))


def fitted(source, rows, names=(), **settings):
    targets = sparse.csr_array(np.array(list(rows.values()), dtype=np.float32))
    training = Training(views(*rows), targets, views(*names), False, **settings)
    assert source.setup(training)
    source.fit(training, np.arange(len(rows)))
    return source


def planted(count, words, seed, filler=FILLER):
    """Texts of filler that end with their tags' phrases."""
    rng = np.random.default_rng(seed)
    tags = [sorted(rng.choice(list(PHRASES), rng.integers(1, 3), replace=False)) for _ in range(count)]
    return [(" ".join([*rng.choice(filler, words), *map(PHRASES.get, own)]), "|".join(own)) for own in tags]


def train(words, recipe, filler):
    splits = {"train": planted(150, words, 0, filler), "test": planted(30, 1000, 1, filler)}
    files = {name: write_csv(f"{name}.csv", ["text", "tags"], rows) for name, rows in splits.items()}
    return fit([f"configs/{recipe}.yaml", QUIET, {"data": files}], ["--run_dir", "run"])


def test_the_shared_phrases_are_those_of_a_literal_count():
    rng = np.random.default_rng(0)
    words = ["a", "of", "hyper", "hypertension", "hypertensive", "hypertrophy", "renal", "原"]
    texts = [list(rng.choice(words, rng.integers(0, 7))) for _ in range(60)]
    expected = defaultdict(set)
    for row, text in enumerate(texts):
        five, eight = ([word[:length] for word in text] for length in (5, 8))
        pairs = [map(frozenset, zip(five, five[gap:], strict=False)) for gap in (1, 2)]
        runs = pairwise(eight), zip(five, five[1:], five[2:], strict=False)
        for shape, phrases in enumerate([five, eight, text, *pairs, *runs]):
            for phrase in phrases:
                expected[shape, phrase].add(row)
    hashes, _, found = shared_phrases(views(*map(", ".join, texts)).stems)
    assert sorted(found.tolil().rows) == sorted(sorted(rows) for rows in expected.values() if len(rows) >= 3)
    assert len(set(hashes)) == len(hashes)


def test_a_phrase_has_its_worked_strength_at_any_length_and_a_mere_companion_gets_no_chance():
    rows = {f"sumac {word}": [1] for word in ("soup", "soup pot", "hot soup", "rice", "tea")}
    source = fitted(Phrases(), rows | {"sumac tree": [0], "plain soup": [0], "pea soup": [0]})
    strength, chance = (
        lead.scores[:, 0]
        for lead in source.look(views("Sumác", "x " * 999 + "sumac", "soup", ""), None).leads
    )
    # With one row added to each count, sumac has a precision of 5 in 7 and a recall of 5 in 6.
    np.testing.assert_allclose(strength[[0, 1, 3]], [5 / 42**0.5, 5 / 42**0.5, 0], rtol=1e-6)
    assert chance[0] > 0.6 and chance[2] < 0.1


@pytest.mark.parametrize("keeps", [False, True])
def test_a_stored_phrase_is_on_three_different_texts_and_two_of_its_labels(keeps):
    """The first label has a word on two different texts, the second two rows, and the third one."""
    common = " ".join(FILLER[:12])
    rows = {"secret a": [1, 0, 0], "secret b": [1, 0, 0], "Secret B": [1, 0, 0], "other": [1, 0, 0]}
    rows |= {f"{common} one": [0, 1, 0], f"{common} two": [0, 1, 0], f"{common} three": [0, 0, 1]}
    with keep_rows(keeps):
        source = fitted(Phrases(), rows, is_distinct_text=np.arange(7) != 2)
    assert len(find_phrases(views("secret").stems, source.hashes).rows) == 3 * keeps
    assert (np.diff(source.hashes) > 0).all()
    assert keeps or source.strengths.count_nonzero(axis=0).tolist() == [0, 5, 0]


def test_a_name_counts_for_more_as_a_phrase_early_and_often():
    padding = "x " * 500
    rows = {f"air quality {padding}": [1, 0], f"tax {padding}": [0, 1]}
    source = fitted(Mentions(), rows, ["air quality", "clean air", "tax"], name_starts=np.array([0, 2]))
    texts = [f"{padding}air x quality", f"{padding}quality air", f"air quality {padding}", "clean air " * 250]
    often, _, early, _ = (scores[:, 0] for scores in source.look(views(*texts), None).shares)
    # The second text has five of the name's six phrases: all but the pair in its own order.
    assert 0 < often[0] < often[1] == pytest.approx(5 / 6 / (2 + 502 / 2000)) and often[3] > 0.99
    assert early[1] < 0.3 and early[2] > 0.99
    assert not Mentions().setup(Training(views("air"), sparse.csr_array((1, 1)), views("air"), False))


def test_a_name_that_most_texts_have_counts_for_less():
    rows = {f"{words} {'x ' * 500}": [1, 1] for words in ("law", "law tax", "law a", "law b", "c")}
    source = fitted(Mentions(), rows, ["law", "tax"])
    # A text's score is 1 or 0, so their standard deviation is 0.4 for both names.
    law, tax = source.look(views(f"law tax {'x ' * 500}"), None).facts[3][0]
    assert (law, tax) == pytest.approx((0.2 / 0.43, 0.8 / 0.43), rel=0.01)


def test_a_part_that_three_rows_share_finds_its_label_in_an_unseen_word():
    rows = {"miocardio": [1, 0], "taquicárdia": [1, 0], "pericardial": [1, 0], "nephritis": [0, 1]}
    source = fitted(WordParts(), rows | {"nephrotic": [0, 1]})
    strength = source.look(views("endocardium", "nephrosis", "原", ""), None).leads[0].scores
    # With one row added to each count, `cardi` has a precision and a recall of 3 in 4.
    np.testing.assert_allclose(strength, [[0.75, 0], [0, 0], [0, 0], [0, 0]], rtol=1e-5)
    assert len(source.hashes) == 1


def test_texts_with_no_long_word_have_no_parts():
    source = fitted(WordParts(), {"原 油": [1], "原": [1], "原 a": [1]})
    assert not source.look(views("原", "petroleum"), None).leads[0].scores.any()


def test_a_phrase_at_the_end_of_a_long_text_decides_its_tag():
    assert train(1000, "auto/many_labels", FILLER).metrics["test/micro_f1"] >= 0.95


def test_a_model_of_short_texts_finds_the_phrase_in_a_long_one_and_says_where():
    result = train(8, "auto", FILLER[18:])
    assert result.metrics["test/micro_f1"] >= 0.95
    export(result.files["model"], "exported")
    phrase = PHRASES["t2"].upper().replace(" ", " -  ")
    text = f"\r\n  Ｏ ﬁne\r\n\r\n½ İ, {'qqq ' * 300}\r\n{phrase}\r\nqqq"
    for model in (Predictor.load(result.files["model"]), Model("exported")):
        (prediction,) = model.explain([text])
        found = prediction.explanations["t2"]["phrase"]
        assert prediction.labels == ["t2"] and found["text"] == text[found["start"] : found["end"]]
        assert found["text"] in phrase and found["start"] > 1200
        assert model.explain([{"text": text}]) == [prediction]


def test_a_model_of_short_texts_is_not_misled_by_its_phrases_lone_words_in_a_long_one():
    filler = FILLER + made_up_words(1500, np.random.default_rng(1))
    assert train(20, "auto/many_labels", filler).metrics["test/micro_f1"] >= 0.95


def test_the_source_that_phrases_replaced_is_refused_with_the_fix(capsys):
    path = write_csv("a.csv", ["text", "tags"], planted(60, 5, 0))
    options = ["-c", "configs/auto/many_labels.yaml", "--data.train", path, "--rerank.sources", "[Cues]"]
    assert "put Phrases" in refusal(capsys, "fit", *options)
