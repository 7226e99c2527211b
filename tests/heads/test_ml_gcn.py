import numpy as np
import pytest
import torch
from torch.nn import functional as F

from slp_lightning.errors import InputError
from slp_lightning.models.heads import MLGCN
from tests.heads.support import built

# Label 1 implies 0 and 2 implies 0. Label 0 implies 1 in exactly 0.4 of its rows. Label 3 never occurs.
TARGETS = torch.tensor([[1, 1, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 0, 0], [1, 0, 0, 0]])
FEATURES = torch.linspace(-1, 1, 15).view(5, 3)
GRAPH = torch.tensor([[1, 0.25, 0, 0], [0.125, 1, 0, 0], [0.125, 0, 1, 0], [0, 0, 0, 1]])


def literal_logits(head, vectors):
    sums = GRAPH.sum(1)
    normalised = torch.tensor(
        [[GRAPH[k, j] / (sums[k] * sums[j]).sqrt() for k in range(4)] for j in range(4)]
    )
    torch.testing.assert_close(head.adjacency, normalised)
    return FEATURES @ (normalised @ F.leaky_relu(normalised @ vectors @ head.weight1, 0.2) @ head.weight2).T


def test_one_hot_labels():
    head = built(MLGCN(), FEATURES, TARGETS)
    torch.testing.assert_close(head(FEATURES), literal_logits(head, torch.eye(4)))


def test_word_vectors_outlive_their_file(tmp_path):
    path, vectors = tmp_path / "vectors.npy", torch.arange(8.0).view(4, 2)
    np.save(path, vectors.numpy())
    state = built(MLGCN(label_vectors=str(path), vector_size=2), FEATURES, TARGETS).state_dict()
    path.unlink()
    head = MLGCN(label_vectors=str(path), vector_size=2)
    head.build(3, 4)
    head.load_state_dict(state)
    torch.testing.assert_close(head(FEATURES), literal_logits(head, vectors))


@pytest.mark.parametrize(
    ("vectors", "message"),
    [(None, "Cannot read"), (np.zeros((3, 2)), r"shape \(3, 2\)"), (np.full((4, 2), np.nan), "Row 1")],
)
def test_bad_word_vectors(vectors, message, tmp_path):
    path = tmp_path / "vectors.npy"
    if vectors is not None:
        np.save(path, vectors)
    with pytest.raises(InputError, match=message):
        built(MLGCN(label_vectors=str(path), vector_size=2), FEATURES, TARGETS)
