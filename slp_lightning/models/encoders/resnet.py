"""The SLP paper's image encoder."""

from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from slp_lightning.errors import InputError
from slp_lightning.inputs import Inputs
from slp_lightning.models.encoders.pixels import PixelEncoder, Preprocessing


class ResNet50Encoder(PixelEncoder):
    """torchvision's ResNet-50, with its stem and first stage frozen and its batch-norm statistics fixed.

    Args:
        weights: torchvision's name for a set of weights, a hub model with the same layers such as
            `timm/resnet50.a1_in1k`, a `.pth` or `.safetensors` file, or null for random weights.
        size: The side of the square that images are resized to.
        augment: Crop, flip and jitter the training images. A frozen encoder sees them plain.
        frozen: Train only the head, on features that are computed once and cached.
    """

    def __init__(
        self,
        weights: str | None = "IMAGENET1K_V1",
        size: int = 224,
        augment: bool = True,
        frozen: bool = False,
    ) -> None:
        super().__init__()
        self.weights, self.size, self.augment, self.frozen = weights, size, augment, frozen

    def setup(self, train_inputs: Inputs) -> None:
        self._build()
        if self.weights is None:
            return
        try:
            state = _read_weights(self.weights)
            self.backbone.load_state_dict({key: state[key] for key in state if not key.startswith("fc.")})
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(
                f"Could not load the ResNet-50 weights {self.weights!r}: {str(error).splitlines()[0]}\n"
                "Set --model.encoder.weights to IMAGENET1K_V1, timm/resnet50.a1_in1k or a file."
            ) from error

    def restore(self, assets: dict[str, Any]) -> None:
        self._build()

    def _build(self) -> None:
        from torchvision.models import resnet50

        backbone = resnet50()
        backbone.fc = nn.Identity()
        for stage in (backbone.conv1, backbone.bn1, backbone.layer1):
            stage.requires_grad_(False)
        self.assemble(backbone, Preprocessing(self.size, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))

    def train(self, mode: bool = True) -> Self:
        # The mode matters only to batch norm here, whose statistics are to stay fixed.
        return super().train(False)


def _read_weights(source: str) -> dict[str, Tensor]:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torchvision.models import ResNet50_Weights

    if source in ResNet50_Weights.__members__:
        return dict(ResNet50_Weights[source].get_state_dict(check_hash=True))
    if source.endswith(".safetensors"):
        return load_file(source)
    if Path(source).is_file():
        return torch.load(source, map_location="cpu", weights_only=True)
    return load_file(hf_hub_download(source, "model.safetensors"))
