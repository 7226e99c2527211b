"""Networks as ONNX graphs."""

import logging
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slp_lightning.errors import InputError
from slp_lightning.evaluation.calibration import Calibration
from slp_lightning.models.encoders import TfidfEncoder
from slp_lightning.models.encoders.base import Interface
from slp_lightning.models.name_matches import NameMatcher
from slp_lightning.models.scorers import Network, mean_probability
from slp_lightning.runtime.scorers import NAME_MATCHES


class _Graph(nn.Module):
    """Preprocessed tensors to the named outputs, through frozen encoders too."""

    def __init__(
        self, networks: list[Network], inputs: list[str], outputs: list[str], calibration: Calibration | None
    ) -> None:
        super().__init__()
        self.networks: Any = nn.ModuleList(networks)
        self.inputs, self.outputs = inputs, outputs
        if calibration:
            self.slopes = nn.Buffer(torch.tensor(calibration.slopes).float())
            self.offsets = nn.Buffer(torch.tensor(calibration.offsets).float())

    def forward(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        named = dict(zip(self.inputs, tensors, strict=True))
        matches = named.pop(NAME_MATCHES, None)
        batch = tensors[0] if len(named) == 1 else named
        members, made = [], {}
        for network in self.networks:
            encoded = network.encoder(batch)
            features, prepared = (
                network.for_head(encoded),
                (batch, matches) if network.text_evidence else encoded,
            )
            members.append(network.with_name_evidence(network.head(features), features, prepared))
        made["logits"] = members[0] if len(members) == 1 else mean_probability(members)
        if "probs" in self.outputs:
            made["probs"] = (made["logits"] * self.slopes + self.offsets).sigmoid()
        if "vectors" in self.outputs:
            if isinstance(network.encoder, TfidfEncoder):
                features = network.encoder.embedding_in(features)
            made["vectors"] = features.mean(1) if features.ndim == 3 else features
        return tuple(made[name] for name in self.outputs)


def matcher_of(networks: list[Network]) -> NameMatcher | None:
    return next((network.text_evidence.matcher for network in networks if network.text_evidence), None)


def write_graph(
    path: Path, networks: list[Network], outputs: list[str], calibration: Calibration | None = None
) -> Interface:
    """Write the mean of networks that preprocess alike, and return how the graph is fed.

    Args:
        path: The file to write.
        networks: One, or the members of an ensemble.
        outputs: Any of `logits`, the calibrated `probs`, and the encoder's `vectors`, one a row.
        calibration: What `probs` needs.
    """
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError("`export` needs the onnx extra. Run: pip install onnx onnxscript onnxruntime")
    if torch.__version__ < "2.9":
        raise InputError(f"`export` needs torch 2.9 or later, and this is {torch.__version__}. Upgrade it.")
    interface = networks[0].encoder.interface()
    axes = dict.fromkeys(interface.examples, interface.free_axes)
    if matcher := matcher_of(networks):
        interface.examples[NAME_MATCHES] = matcher.prepare(["", ""]).take(np.arange(2))
        interface.preprocessing[NAME_MATCHES], axes[NAME_MATCHES] = matcher.description(), (0,)
    names, examples = list(interface.examples), tuple(interface.examples.values())
    free_axes = tuple(dict.fromkeys(axes[name], torch.export.Dim.DYNAMIC) for name in names)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program: Any = torch.onnx.export(
            _Graph(networks, names, outputs, calibration).eval(),
            (examples,),
            input_names=names,
            output_names=outputs,
            dynamic_shapes=(free_axes,),
            verbose=False,
        )
    path.write_bytes(program.model_proto.SerializeToString())
    return interface
