"""From a finished model's scorer to the runtime's, with an ONNX graph wherever one is needed."""

from pathlib import Path
from typing import Any

from torch import Tensor

from slp_lightning.errors import InputError
from slp_lightning.models.encoders import Encoder, FeatureEncoder, TfidfEncoder, TransformerEncoder
from slp_lightning.models.encoders.pixels import PixelEncoder
from slp_lightning.models.heads import SparseLinearHead
from slp_lightning.models.scorers import Ensemble, Network, Scorer
from slp_lightning.reranking.scorer import Reranked
from slp_lightning.runs.export_graphs import matcher_of, write_graph
from slp_lightning.runtime import feeds, scorers


class Converter:
    """Writes graphs into a folder, and notes what the converted model needs.

    Attributes:
        libraries: What must be installed to run it.
        columns: The columns of a table model.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.libraries, self._graphs = folder, {"numpy", "scipy"}, 0
        self.columns: feeds.ColumnFeed | None = None

    def scorer(self, scorer: Scorer, with_vectors: bool = False) -> scorers.Scorer:
        if isinstance(scorer, Reranked):
            borrows = scorer.space is not None and scorer.own is None
            network = self.scorer(scorer.network, borrows) if scorer.network else None
            own = self._new_graph(scorer.own, ["vectors"]) if scorer.own else None
            return scorers.Reranked(network, own, scorer.terms, scorer.space, scorer.stage, scorer.row_ids)
        if isinstance(scorer, Ensemble):
            members = enumerate(scorer.members)
            return scorers.Ensemble([self.scorer(member, with_vectors and not n) for n, member in members])
        if not isinstance(scorer, Network):
            raise _refusal(scorer)
        if is_sparse_linear(scorer):
            return self._sparse_linear(scorer)
        return self._new_graph(scorer, ["logits", "vectors"] if with_vectors else ["logits"])

    def graph(self, path: Path, networks: list[Network]) -> scorers.Graph:
        """The scorer around a graph of these networks."""
        self.libraries.add("onnxruntime")
        return scorers.Graph(path, self._feed(networks[0].encoder), matcher_of(networks))

    def _new_graph(self, network: Network, outputs: list[str]) -> scorers.Graph:
        self._graphs += 1
        graph = self.graph(self.folder / f"runtime-{self._graphs}.onnx", [network])
        write_graph(graph.path, [network], outputs)
        return graph

    def _sparse_linear(self, network: Any) -> scorers.SparseLinear:
        names = None
        if evidence := network.name_evidence:
            arrays = map(_array, (evidence.label_weights(), evidence.label_vectors, evidence.centre))
            names = scorers.NameWeights(evidence.matcher, *arrays)
        head = network.head
        return scorers.SparseLinear(
            self._feed(network.encoder), _array(head.weight), _array(head.bias), names
        )

    def _feed(self, encoder: Any) -> Any:
        if _prepares_as(encoder, TfidfEncoder):
            # A reranker wraps its own encoder in a network with no head, which is what is needed here.
            embedder = encoder.embedder and Reranked("text", None, encoder.embedder).own
            return feeds.TermFeed(encoder.terms, self._new_graph(embedder, ["vectors"]) if embedder else None)
        if _prepares_as(encoder, TransformerEncoder):
            self.libraries.add("tokenizers")
            prompt = encoder.interface().preprocessing["prompt"]
            return feeds.TokenFeed(encoder.tokenizer.to_str(), prompt, encoder.pad_id)
        if _prepares_as(encoder, PixelEncoder):
            self.libraries.add("pillow")
            return feeds.PixelFeed(encoder.preprocessing.size, encoder.preprocessing.interpolation)
        if _prepares_as(encoder, FeatureEncoder):
            self.columns = feeds.ColumnFeed(encoder.assets()["columns"], encoder.assets()["categories"])
            return self.columns
        raise _refusal(encoder)


def is_sparse_linear(network: Network) -> bool:
    return type(network.encoder) is TfidfEncoder and type(network.head) is SparseLinearHead


def has_own_preprocessing(encoder: Encoder) -> bool:
    """Whether it prepares its inputs with code from outside this package, which the runtime lacks."""
    known = (TfidfEncoder, TransformerEncoder, PixelEncoder, FeatureEncoder)
    return not any(_prepares_as(encoder, cls) for cls in known)


def _prepares_as(encoder: Encoder, cls: Any) -> bool:
    return type(encoder).prepare is cls.prepare


def _refusal(part: object) -> InputError:
    return InputError(f"{type(part).__name__} cannot be exported. Use Predictor or `predict` with it.")


def _array(tensor: Tensor) -> Any:
    return tensor.detach().numpy()
