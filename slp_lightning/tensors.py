"""Moving nested batches, for the code that runs without Lightning."""

from typing import Any

import torch
from lightning_utilities import apply_to_collection


def to_device(batch: Any, device: torch.device) -> Any:
    return apply_to_collection(batch, torch.Tensor, lambda tensor: tensor.to(device))
