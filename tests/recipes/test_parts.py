"""The parts of the recipes, each against something independent."""

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer

from slp_lightning import keep_rows
from slp_lightning.errors import InputError
from slp_lightning.models.encoders import TfidfEncoder, TransformerEncoder
from slp_lightning.models.encoders.base import SparseRowStore
from slp_lightning.models.heads import AttentionHead, SparseLinearHead
from slp_lightning.models.name_evidence import NameEvidence, read_meanings
from slp_lightning.preprocessing.inputs import Meaning
from slp_lightning.preprocessing.label_names import NameMatcher, weigh_words
from slp_lightning.preprocessing.words import Corpus, split_words, tokenise_once
from slp_lightning.tasks import LabelwiseAdamW
from tests.runs.support import write_transformer

TRAIN = ["Crude oil prices rose", "oil oil and gas", "原油价格上涨", "", "wheat prices fell; corn rose"]
NEW = ["gas prices rose and rose", "油价", "zzz", ""]
NO_BLOCK = {"words": 0, "pairs": 0, "characters": 0, "opening": 0}


def features_of(encoder, texts):
    return encoder.prepare(texts).take(np.arange(len(texts))).dense(encoder.out_features).numpy()


@pytest.mark.parametrize(
    ("block", "settings"),
    [
        ("words", {"analyzer": split_words}),
        ("opening", {"analyzer": lambda text: split_words(text)[:2]}),
        ("pairs", {"tokenizer": split_words, "token_pattern": None, "ngram_range": (2, 2)}),
        (
            "characters",
            {
                "analyzer": "char_wb",
                "ngram_range": (3, 3),
                "preprocessor": lambda t: " ".join(split_words(t)),
            },
        ),
    ],
)
@keep_rows()
def test_each_block_is_scikit_learns_tfidf(block, settings):
    encoder = TfidfEncoder(**{**NO_BLOCK, block: 2}, ngram_sizes=[3], opening_length=2)
    encoder.setup(TRAIN)
    reference = TfidfVectorizer(sublinear_tf=True, **settings).fit(TRAIN)
    order = [reference.vocabulary_[term] for term in encoder.interface().preprocessing["blocks"][0]["terms"]]
    assert len(order) == len(reference.vocabulary_)
    np.testing.assert_allclose(features_of(encoder, NEW), reference.transform(NEW).toarray()[:, order], 1e-5)


@keep_rows()
def test_the_vocabulary_is_cut_to_the_limit_and_blank_texts_are_served():
    encoder = TfidfEncoder()
    encoder.limit_features(12)
    encoder.setup(TRAIN)
    assert encoder.out_features == 12
    assert not features_of(encoder, ["", " "]).any()
    with pytest.raises(InputError, match="text_columns"):
        TfidfEncoder().setup(["", " "])


def test_words_keep_their_vowel_signs_and_widths_are_merged():
    assert split_words("हिन्दी ＯＩＬ 😀!") == ["हिन्दी", "oil", "😀", "!"]


def test_a_corpus_owes_nothing_to_the_texts_that_were_tokenised_before_it():
    with tokenise_once():
        Corpus.of(TRAIN).ngram_counts([3])
        corpus = Corpus.of(["rose, gas", "", "oil rose"])
        counts, ngrams = corpus.ngram_counts([4])
    assert corpus.words == ["rose", ",", "gas", "oil"]
    assert [corpus.tokens.tolist(), corpus.places.tolist()] == [[0, 1, 2, 3, 0], [0, 1, 2, 0, 1]]
    assert ngrams == [" ros", "rose", "ose ", " gas", "gas ", " oil", "oil "]
    assert counts.toarray().tolist() == [[1, 1, 1, 1, 1, 0, 0], [0] * 7, [1, 1, 1, 0, 0, 1, 1]]


def test_name_matches_worked():
    texts = ["Shipping shipping news", "x " * 12 + "vegetable oil", "原油", "a tanker"]
    matcher = NameMatcher(
        weigh_words({"ship": Meaning("tanker"), "veg-oil": Meaning(), "原油": Meaning()}, texts)
    )
    matches = matcher.matches(texts).toarray().reshape(4, 6, 3)
    expected = np.zeros((4, 6, 3))
    expected[0, :, 0] = [0, 1, 1, np.log(2) / 2, 1, 0]
    expected[1, :, 1] = [0.5, 1, 1, 0, 0, 0]
    expected[2, :, 2] = [1, 1, 1, 0, 1, 0]
    expected[3, 5, 0] = 1
    np.testing.assert_allclose(matches, expected, 1e-6)


def test_a_synonym_makes_a_whole_match_as_the_name_does():
    texts = ["a ship", "an oil tanker", "oil"]
    matcher = NameMatcher(weigh_words({"ship": Meaning(synonyms=("oil tanker",))}, texts))
    exact, _, whole = matcher.matches(texts).toarray().T[:3].tolist()
    assert exact == [1, 1, 0.5] and whole == [1, 1, 0]


def test_descriptions_are_read_as_strings_and_checked(tmp_path):
    path = tmp_path / "labels.yaml"
    path.write_text("007: spies\nno: refusals\n")
    labels = read_meanings(str(path), ["no", "other", "007"], {"007": Meaning("secret")})
    assert [one.description for one in labels.values()] == ["refusals", "", "secret spies"]
    with pytest.raises(InputError, match="no training row has"):
        read_meanings(str(path), ["other"])
    path.write_text("- a list\n")
    with pytest.raises(InputError, match="label: description"):
        read_meanings(str(path), ["other"])


@keep_rows()
def test_a_text_is_most_similar_to_the_label_that_it_names(tmp_path):
    names = ["invoice", "password", "money"]
    encoder = TfidfEncoder(sentence_encoder=str(write_transformer(tmp_path)))
    encoder.setup(names)
    evidence = NameEvidence()
    evidence.setup(encoder, names, dict.fromkeys(names, Meaning()), np.ones(3))
    embeddings = encoder.embedding_in(encoder.prepare(names).take(np.arange(3)))
    assert evidence(torch.zeros(3, 6, 3), embeddings).argmax(0).tolist() == [0, 1, 2]


def test_the_sparse_head_is_a_matrix_product():
    matrix = sparse.random_array((5, 9), density=0.2, format="csr", dtype=np.float32, rng=0)
    head = SparseLinearHead()
    head.build(9, 3)
    torch.nn.init.normal_(head.weight)
    logits = head(SparseRowStore(matrix).take(np.arange(5)))
    np.testing.assert_allclose(logits.detach(), matrix @ head.weight.detach().numpy(), atol=1e-6)


@pytest.mark.parametrize("scale", [1.0, 1e-4])
def test_labelwise_steps_have_one_length_whatever_the_loss_scale(scale):
    weight, bias = torch.zeros(2, 3, requires_grad=True), torch.zeros(3, requires_grad=True)
    optimizer = LabelwiseAdamW([{"params": [weight], "labelwise": True}, {"params": [bias]}], 0.1, 2.0)
    weight.grad, bias.grad = scale * torch.tensor([[3.0, 0, 0], [4, 1, 0]]), torch.ones(3)
    optimizer.step()
    lengths = torch.tensor([25, 1, 0]).add(0.01 * 26 / 3).sqrt()
    torch.testing.assert_close(weight.detach(), -2 * torch.tensor([[3.0, 0, 0], [4, 1, 0]]) / lengths)
    torch.testing.assert_close(bias.detach(), torch.full((3,), -0.1))


def test_attention_follows_its_formula_and_ignores_padding(tmp_path):
    encoder = TransformerEncoder(str(write_transformer(tmp_path)), pooling="none")
    texts = ["money", *["my invoice please " * 60] * 2, *["help"] * 5]
    encoder.setup(texts)
    head = AttentionHead()
    head.build(8, 2)
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter)
    batch = encoder.eval().prepare(texts).take(np.arange(8))
    assert "groups" in batch
    tokens = encoder(encoder.prepare(texts).take(np.arange(1)))[0]
    pooled = (head.queries @ tokens.T).softmax(1) @ tokens
    expected = (pooled * head.output.weight).sum(1) + head.output.bias
    torch.testing.assert_close(head(encoder(batch))[0], expected, atol=1e-4, rtol=0)
