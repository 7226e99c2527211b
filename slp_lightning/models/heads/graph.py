"""Heads that learn from the labels' co-occurrence graph. See docs/dela.md.

CLIF: features gated by label embeddings (Hang and Zhang, TPAMI 2022).

With n_k the training rows of label k, and C_kl those that k and l share, the graph is
A_kl = (C_kl / n_k + C_kl / n_l) / 2, with a zero diagonal. Two graph-isomorphism layers turn fixed random
vectors into label embeddings e_k, and dense layers turn row i's features into z_i.

    o_ik = w_k . leakyReLU(W (z_i * sigmoid(G e_k + g)) + b) + t_k
    L    = mean_ik BCE(o_ik, y_ik) + graph_weight mean_kl (cosine(e_k, e_l) - (A + I)_kl)^2

ML-GCN: classifiers made by a graph network (Chen, Wei, Wang and Guo, CVPR 2019).

Label k implies l when at least `edge_threshold` of k's training rows have l. A label receives from those that
imply it. With A that graph after normalising by degree, and E the label vectors:

    logits = (A leakyReLU(A E W1) W2) x
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional as F

from slp_lightning.errors import InputError
from slp_lightning.models.heads.base import Head, TrainingPass
from slp_lightning.models.heads.layers import (
    AnyBatchNorm,
    full_precision,
    he_linear,
    map_rows,
    prior_log_odds,
)
from slp_lightning.utils.settings import bounded

SLOPE = 0.1
WIDTH = 512


class GraphIsomorphismLayer(nn.Module):
    """Adds each label's neighbours to it, and sends the sum through a two-layer network."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        middle = math.ceil(out_features / 2)
        self.self_weight = nn.Parameter(torch.zeros(()))
        self.network = nn.Sequential()
        for fan_in, fan_out in (in_features, middle), (middle, out_features):
            self.network.extend(
                [he_linear(fan_in, fan_out, SLOPE), AnyBatchNorm(fan_out), nn.LeakyReLU(SLOPE)]
            )

    def forward(self, nodes: Tensor, adjacency: Tensor) -> Tensor:
        updated = self.network((1 + self.self_weight) * nodes + adjacency @ nodes)
        return updated + nodes if updated.shape == nodes.shape else updated


@dataclass(eq=False, repr=False)
class CLIF(Head):
    """Learns label embeddings from the co-occurrence graph; each gates a shared representation for its label.

    Args:
        embedding_size: The size of a label's embedding.
        num_layers: The number of layers that make the shared representation.
        graph_weight: The weight of the loss that asks the embeddings' cosines to reproduce the graph.
    """

    embedding_size: int = bounded(256, at_least=1)
    num_layers: int = bounded(1, at_least=1)
    graph_weight: float = bounded(1.0, at_least=0)

    def build(self, in_features: int, num_labels: int) -> None:
        size = self.embedding_size
        self.adjacency = nn.Buffer(torch.zeros(num_labels, num_labels))
        self.nodes = nn.Buffer(torch.randn(num_labels, num_labels))
        self.graph_layers = nn.ModuleList(GraphIsomorphismLayer(width, size) for width in (num_labels, size))
        self.trunk = nn.Sequential()
        for fan_in in [in_features] + [WIDTH] * (self.num_layers - 1):
            self.trunk.extend([he_linear(fan_in, WIDTH, SLOPE), nn.LeakyReLU(SLOPE)])
        self.gate = nn.Linear(size, WIDTH)
        nn.init.uniform_(self.gate.weight, -math.sqrt(3 / size), math.sqrt(3 / size))
        nn.init.zeros_(self.gate.bias)
        self.decoder = he_linear(WIDTH, WIDTH, SLOPE)
        self.output = nn.Linear(WIDTH, num_labels)

    def setup(self, train_targets: sparse.csr_array) -> None:
        conditional = _conditional_rates(train_targets)
        self.adjacency.copy_((conditional + conditional.T) / 2)

    def label_embeddings(self) -> Tensor:
        """Labels x `embedding_size`."""
        embeddings: Tensor = self.nodes
        for layer in self.graph_layers:
            embeddings = layer(embeddings, self.adjacency)
        return embeddings

    def forward(self, features: Tensor) -> Tensor:
        return self._classify(features, self.label_embeddings())

    def training_pass(self, features: Tensor, targets: Tensor, mask: Tensor | None) -> TrainingPass:
        embeddings = self.label_embeddings()
        directions = full_precision(embeddings)
        directions = directions / (directions.norm(dim=1, keepdim=True) + 1e-6)
        graph = self.adjacency + torch.eye(len(embeddings), device=embeddings.device)
        graph_loss = (directions @ directions.T - graph).square().mean()
        logits = self._classify(features, embeddings)
        return TrainingPass(logits, self.graph_weight * graph_loss, {"clif/graph_loss": graph_loss.detach()})

    def _classify(self, features: Tensor, embeddings: Tensor) -> Tensor:
        gates = self.gate(embeddings).sigmoid()
        return map_rows(partial(self._decode, gates), self.trunk(features), floats_per_row=gates.numel())

    def _decode(self, gates: Tensor, shared: Tensor) -> Tensor:
        hidden = F.leaky_relu(self.decoder(shared[:, None] * gates), SLOPE)
        return (hidden * self.output.weight).sum(2) + self.output.bias


@dataclass(eq=False, repr=False)
class MLGCN(Head):
    """A linear classifier whose weights come from a two-layer graph network over the labels.

    Args:
        edge_threshold: A label passes information to those that appear in at least this share of its rows.
        neighbour_weight: The weight that a label's neighbours share, against 1 for the label itself.
        width: The width of the graph network's hidden layer.
        prior_bias: Add a bias for each label, starting at its log-odds in the training rows. The method has
            none.
        label_vectors: A `.npy` file of labels x `vector_size` word vectors, in the order of the label names.
            Without one, the labels are one-hot. The vectors are saved with the model.
        vector_size: The length of each of the `label_vectors`.
    """

    edge_threshold: float = bounded(0.4, above=0, at_most=1)
    neighbour_weight: float = bounded(0.25, at_least=0)
    width: int = bounded(1024, at_least=1)
    prior_bias: bool = False
    label_vectors: str | None = None
    vector_size: int = bounded(300, at_least=1)

    def build(self, in_features: int, num_labels: int) -> None:
        one_hot = self.label_vectors is None
        self.adjacency = nn.Buffer(torch.eye(num_labels))
        self.vectors = None if one_hot else nn.Buffer(torch.zeros(num_labels, self.vector_size))
        self.weight1 = _graph_weight(num_labels if one_hot else self.vector_size, self.width)
        self.weight2 = _graph_weight(self.width, in_features)
        self.bias = nn.Parameter(torch.zeros(num_labels)) if self.prior_bias else None

    @torch.no_grad()
    def setup(self, train_targets: sparse.csr_array) -> None:
        implies = (_conditional_rates(train_targets) >= self.edge_threshold).double()
        graph = self.neighbour_weight * implies / (implies.sum(0) + 1e-6) + torch.eye(len(implies))
        scale = graph.sum(1).rsqrt()
        self.adjacency.copy_(scale[:, None] * graph.T * scale)
        if self.bias is not None:
            self.bias.copy_(prior_log_odds(train_targets))
        if self.label_vectors is not None and self.vectors is not None:
            self.vectors.copy_(_read_vectors(self.label_vectors, self.vectors.shape))

    def classifiers(self) -> Tensor:
        """Labels x features: each label's weight vector."""
        nodes = self.weight1 if self.vectors is None else self.vectors @ self.weight1
        return self.adjacency @ F.leaky_relu(self.adjacency @ nodes, 0.2) @ self.weight2

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.classifiers(), self.bias)


def _graph_weight(fan_in: int, fan_out: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(fan_in, fan_out).uniform_(-(fan_out**-0.5), fan_out**-0.5))


def _read_vectors(path: str, shape: torch.Size) -> Tensor:
    try:
        vectors = np.asarray(np.load(path), dtype=np.float32)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(
            f"Cannot read the label vectors in {path}: {error}. Give a matrix written by numpy.save."
        ) from error
    if vectors.shape != shape:
        raise InputError(
            f"The label vectors in {path} have shape {vectors.shape}, but {tuple(shape)} is needed. "
            "Give one row for each label, and set vector_size to the number of columns."
        )
    if not np.isfinite(vectors).all():
        row = np.nonzero(~np.isfinite(vectors))[0][0] + 1
        raise InputError(f"Row {row} of the label vectors in {path} is not finite. Give that label a vector.")
    return torch.from_numpy(vectors)


def _conditional_rates(train_targets: sparse.csr_array) -> Tensor:
    """Labels x labels: the share of label k's rows that have label l. The diagonal is 0."""
    targets = train_targets.astype(np.float64)
    shared = torch.from_numpy((targets.T @ targets).toarray())
    return (shared / shared.diagonal().clamp(min=1)[:, None]).fill_diagonal_(0)
