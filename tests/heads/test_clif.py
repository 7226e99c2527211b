import pytest
import torch
from torch.nn import functional as F

from slp_lightning.models.heads import CLIF
from tests.heads.support import built

TARGETS = torch.tensor([[1.0, 1, 0, 0], [1, 0, 1, 0], [1, 1, 0, 0], [1, 0, 0, 0]])
GRAPH = torch.tensor([[0, 0.75, 0.625, 0], [0.75, 0, 0, 0], [0.625, 0, 0, 0], [0, 0, 0, 0]]).double()


@torch.no_grad()
def test_graph_embeddings_logits_and_penalty_are_the_literal_ones():
    features = torch.linspace(-1, 1, 12, dtype=torch.float64).view(4, 3)
    head = built(CLIF(embedding_size=7, graph_weight=3.0), features, TARGETS)
    torch.testing.assert_close(head.adjacency, GRAPH)

    def graph_layer(layer, nodes, self_weight):
        layer.self_weight.fill_(self_weight)
        nodes = (1 + self_weight) * nodes + GRAPH @ nodes
        for linear in layer.network[::3]:
            nodes = linear(nodes)
            nodes = F.leaky_relu((nodes - nodes.mean(0)) / (nodes.var(0, correction=0) + 1e-5).sqrt(), 0.1)
        return nodes

    first = graph_layer(head.graph_layers[0], head.nodes, 0.2)
    embeddings = first + graph_layer(head.graph_layers[1], first, -0.3)
    result = head.training_pass(features, TARGETS, None)

    graph_loss = 0.0
    for k, embedding in enumerate(embeddings):
        for i, row in enumerate(features):
            gated = F.leaky_relu(head.trunk[0](row), 0.1) * head.gate(embedding).sigmoid()
            torch.testing.assert_close(
                result.logits[i, k], head.output(F.leaky_relu(head.decoder(gated), 0.1))[k]
            )
        for j, other in enumerate(embeddings):
            graph_loss += (
                F.cosine_similarity(embedding, other, dim=0) - GRAPH[k, j] - int(k == j)
            ).item() ** 2
    assert result.penalty.item() == pytest.approx(3 * graph_loss / 16, rel=1e-4)
