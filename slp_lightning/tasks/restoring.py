"""What a task adds to its checkpoints, and how its parts are built again from one, with no data."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from slp_lightning.errors import InputError
from slp_lightning.models.encoders import Encoder
from slp_lightning.models.image_names import evidence_for
from slp_lightning.models.name_evidence import NameEvidence
from slp_lightning.models.parts import describe
from slp_lightning.models.scorers import Network

TrainLabels = tuple[sparse.csr_array, sparse.csr_array | None]
"""The training rows' targets and unknown entries, from which a loss is set up."""


def restored_network(own: Network, description: dict[str, Any], num_labels: int) -> Network:
    """The network's own parts, with the described preprocessing and sizes, ready for the weights."""
    if "head" not in description:
        raise InputError("The checkpoint is not of one plain network. Open it with load_from_checkpoint.")
    for name in ("encoder", "head"):
        stored, given = description[name]["class_path"].rpartition(".")[2], type(getattr(own, name)).__name__
        if stored != given:
            raise InputError(
                f"The checkpoint's {name} is a {stored}, but the task's is a {given}. load_from_checkpoint "
                "makes the task that fits."
            )
    own.encoder.restore(description["assets"])
    own.head.build(own.encoder.out_features, num_labels)
    if own.encoder.frozen:
        own.encoder.requires_grad_(False).eval()
    evidence = None
    if "name_evidence" in description:
        evidence = own.name_evidence or evidence_for(own.encoder, NameEvidence())
        evidence.restore(description["name_evidence"])
    # A new one, so that nothing which was prepared for the old is taken for it.
    return Network(own.encoder, own.head, evidence)


def frozen_state(task: nn.Module) -> dict[str, Tensor]:
    """The weights that never change, and that a run's checkpoints therefore leave out."""
    state: dict[str, Tensor] = {}
    for prefix, encoder in _encoders(task):
        state |= encoder.fixed_state(prefix)
    return state


def pretrained_state(task: nn.Module, expected_checksum: float) -> dict[str, Tensor]:
    """The `frozen_state`, from where the run itself got it."""
    state: dict[str, Tensor] = {}
    for prefix, encoder in _encoders(task):
        if encoder.fixed_state():
            pretrained = type(encoder)(**describe(encoder)["init_args"])
            pretrained.setup([])
            pretrained.begin_training()
            state |= pretrained.fixed_state(prefix)
    if not np.isclose(checksum(state), expected_checksum, rtol=1e-9):
        raise InputError(
            "This checkpoint leaves out the frozen weights, and the pretrained weights are not the ones that "
            "it was trained with. Use the run's best.ckpt, which holds them."
        )
    return state


def checksum(state: dict[str, Tensor]) -> float:
    """From the start of each tensor, which is enough to tell two models apart."""
    return sum(float(tensor.flatten()[:64].cpu().double().abs().sum()) for tensor in state.values())


def _encoders(task: nn.Module) -> Iterator[tuple[str, Encoder]]:
    for name, module in task.named_modules():
        if isinstance(module, Encoder):
            yield f"{name}.", module


def stored_labels(labels: TrainLabels) -> list[list[Tensor]]:
    matrices = [matrix for matrix in labels if matrix is not None]
    return [[torch.tensor(matrix.indices), torch.tensor(matrix.indptr)] for matrix in matrices]


def loaded_labels(stored: list[list[Tensor]], num_labels: int) -> TrainLabels:
    targets, *unknown = (
        sparse.csr_array(
            (np.ones(len(indices), dtype=bool), indices.cpu().numpy(), ends.cpu().numpy()),
            shape=(len(ends) - 1, num_labels),
        )
        for indices, ends in stored
    )
    return targets, unknown[0] if unknown else None


def needs_no_import(description: Any) -> bool:
    """Whether every class that a description names is ours, or in a module that the program has imported."""
    if isinstance(description, list):
        return all(map(needs_no_import, description))
    if not isinstance(description, dict):
        return True
    module = str(description.get("class_path", "slp_lightning.")).rpartition(".")[0]
    is_at_hand = module in sys.modules or module.partition(".")[0] == "slp_lightning"
    return is_at_hand and all(needs_no_import(item) for key, item in description.items() if key != "assets")
