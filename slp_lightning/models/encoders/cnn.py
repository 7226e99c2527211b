"""Convolutional image encoders: a small one to train from scratch, the SLP paper's, and any of timm's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from slp_lightning.errors import InputError, did_you_mean
from slp_lightning.models.encoders.hub import loading, read_settings
from slp_lightning.models.encoders.pixels import PixelEncoder, Preprocessing
from slp_lightning.preprocessing.inputs import Inputs
from slp_lightning.utils.settings import bounded


@dataclass(eq=False, repr=False)
class SmallCNN(PixelEncoder):
    """Three convolutions and a global maximum, so that an object counts wherever it stands.

    Args:
        size: The side of the square that images are resized to.
        width: The channels of the first layer; each later one has twice as many.
    """

    size: int = 20
    width: int = bounded(24, at_least=1)

    def setup(self, train_inputs: Inputs) -> None:
        self.restore({})

    def restore(self, assets: dict[str, Any]) -> None:
        backbone = nn.Sequential(
            nn.Conv2d(3, self.width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(self.width, 2 * self.width, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(2 * self.width, 4 * self.width, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(self.size // 2),
            nn.Flatten(),
        )
        self.assemble(backbone, Preprocessing(self.size, mean=[0.0] * 3, std=[0.25] * 3))


@dataclass(eq=False, repr=False)
class ResNet50Encoder(PixelEncoder):
    """torchvision's ResNet-50, with its stem and first stage frozen and its batch-norm statistics fixed.

    Args:
        weights: torchvision's name for a set of weights, a hub model with the same layers such as
            `timm/resnet50.a1_in1k`, a `.pth` or `.safetensors` file, or null for random weights.
        size: The side of the square that images are resized to.
        augment: Crop, flip and jitter the training images. A frozen encoder sees them plain.
        frozen: Train only the head, on features that are computed once and cached.
    """

    weights: str | None = "IMAGENET1K_V1"
    size: int = 224
    augment: bool = True
    frozen: bool = False

    def setup(self, train_inputs: Inputs) -> None:
        self.restore({})
        if self.weights is None:
            return
        fix = "Set --model.encoder.weights to IMAGENET1K_V1, timm/resnet50.a1_in1k or a file."
        with loading("ResNet-50 weights", self.weights, fix):
            state = _read_weights(self.weights)
            self.backbone.load_state_dict({key: state[key] for key in state if not key.startswith("fc.")})

    def restore(self, assets: dict[str, Any]) -> None:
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


@dataclass(eq=False, repr=False)
class TimmEncoder(PixelEncoder):
    """A timm model without its classifier. Size and normalisation are the model's own unless set.

    Args:
        name: A timm model name, or `local-dir:FOLDER` for one saved on disk.
        pretrained: Start from the published weights.
        size: The side of the square that images are resized to.
        mean: The mean of each colour channel, from 0 to 1.
        std: The standard deviation of each colour channel.
        augment: Crop, flip and jitter the training images. A frozen encoder sees them plain.
        frozen: Train only the head, on features that are computed once and cached.
    """

    name: str = "resnet50.a1_in1k"
    pretrained: bool = True
    size: int | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    augment: bool = True
    frozen: bool = False

    def setup(self, train_inputs: Inputs) -> None:
        import timm

        name = self.name.removeprefix("timm/")
        if ":" not in name and not timm.is_model(name):
            raise InputError(
                f"timm has no model {name!r} (--model.encoder.name).{did_you_mean(name, timm.list_models())}"
            )
        fix = "Check the network and --model.encoder.name; local-dir:FOLDER reads a model from disk."
        with loading("image encoder", name, fix):
            backbone = timm.create_model(name, pretrained=self.pretrained, num_classes=0)
            self.model_arguments = _model_arguments(name)
        published = backbone.pretrained_cfg
        self.architecture = published["architecture"]
        preprocessing = Preprocessing(
            size=self.size or published["input_size"][-1],
            mean=list(self.mean or published["mean"]),
            std=list(self.std or published["std"]),
            interpolation=published["interpolation"],
        )
        # Models with position embeddings must be built for the size.
        self.size_arguments = {"img_size": preprocessing.size} if published.get("fixed_input_size") else {}
        if self.size_arguments and preprocessing.size != published["input_size"][-1]:
            backbone = timm.create_model(name, self.pretrained, num_classes=0, **self.size_arguments)
        self.assemble(backbone, preprocessing)

    def assets(self) -> dict[str, Any]:
        return super().assets() | {
            "architecture": self.architecture,
            "sized": bool(self.size_arguments),
            "model_args": self.model_arguments,
        }

    def restore(self, assets: dict[str, Any]) -> None:
        import timm

        self.architecture = assets["architecture"]
        if ":" in self.architecture or not timm.is_model(self.architecture):
            raise InputError(f"This timm has no model {self.architecture!r}. Run: pip install -U timm")
        preprocessing = Preprocessing(**assets["preprocessing"])
        self.size_arguments = {"img_size": preprocessing.size} if assets["sized"] else {}
        self.model_arguments = assets.get("model_args", {})
        # A checkpoint must not be able to have weights fetched or read.
        fresh = {"pretrained": False, "checkpoint_path": None, "num_classes": 0}
        backbone = timm.create_model(self.architecture, **self.model_arguments | self.size_arguments | fresh)
        self.assemble(backbone, preprocessing)


def _model_arguments(name: str) -> dict[str, Any]:
    """What the `config.json` of an `hf-hub:` or `local-dir:` model changes in its architecture."""
    source, _, place = name.partition(":")
    if not place:
        return {}
    repository, _, revision = (place, "", "") if source == "local-dir" else place.partition("@")
    return (read_settings(repository, "config.json", revision or None) or {}).get("model_args") or {}
