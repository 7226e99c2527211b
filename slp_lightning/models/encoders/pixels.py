"""From image files to normalised tensors: what all image encoders share."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from slp_lightning.errors import InputError
from slp_lightning.models.encoders.base import ImageEncoder, Interface
from slp_lightning.models.encoders.hub import loading
from slp_lightning.preprocessing.images import load_for_size, load_squares
from slp_lightning.preprocessing.inputs import Inputs


@dataclass(frozen=True)
class Preprocessing:
    """Resize to a square without keeping the shape, since a crop could cut a label out; then normalise."""

    size: int
    mean: list[float]
    std: list[float]
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        if self.size < 1 or len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0:
            raise InputError(
                f"The image encoder got size={self.size}, mean={self.mean} and std={self.std}. It needs a "
                "size above 0, three means and three standard deviations above 0."
            )

    @classmethod
    def published(cls, name: str, size: int) -> Self:
        """From a hub model's preprocessor_config.json."""
        from transformers import ImageProcessingMixin

        with loading("preprocessing of", name):
            settings = ImageProcessingMixin.get_image_processor_dict(name)[0]
        mean, std = (settings.get(key, [0.5] * 3) for key in ("image_mean", "image_std"))
        return cls(size, mean, std, Image.Resampling(settings.get("resample", 2)).name.lower())


class PixelEncoder(ImageEncoder):
    """An image encoder around a backbone. Pixels stay uint8 until they reach its device."""

    augment: bool = False

    def assemble(self, backbone: nn.Module, preprocessing: Preprocessing) -> None:
        self.backbone = backbone.to(memory_format=torch.channels_last)
        self.preprocessing = preprocessing
        self.shift = nn.Buffer(255 * torch.tensor(preprocessing.mean).view(3, 1, 1), persistent=False)
        self.scale = nn.Buffer(255 * torch.tensor(preprocessing.std).view(3, 1, 1), persistent=False)
        # Asking the backbone is the one way that is right for every architecture.
        with torch.no_grad():
            blank = torch.zeros(1, 3, preprocessing.size, preprocessing.size, dtype=torch.uint8)
            self._feature_shape = tuple(self.eval()(blank).shape[1:])
        self.out_features = self._feature_shape[-1]
        self.train()

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return self._feature_shape

    def assets(self) -> dict[str, Any]:
        return {"preprocessing": asdict(self.preprocessing)}

    def prepare(self, inputs: Inputs) -> "ImageStore":
        return ImageStore(inputs, self.preprocessing, self.augment)

    def forward(self, batch: Tensor) -> Tensor:
        return self.backbone((batch.float() - self.shift) / self.scale)

    def interface(self) -> Interface:
        size, interpolation = self.preprocessing.size, self.preprocessing.interpolation
        pixels = torch.zeros(2, 3, size, size, dtype=torch.uint8)
        return Interface(
            {"pixels": pixels}, {"size": size, "interpolation": interpolation, "layout": "NCHW, RGB"}
        )


class ImageStore:
    """Images that are decoded when a batch needs them."""

    def __init__(self, images: Any, preprocessing: Preprocessing, augment: bool) -> None:
        self.images, self.augment = images, augment
        self.size = preprocessing.size
        self.resample = Image.Resampling[preprocessing.interpolation.upper()]

    def take(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        images = [self.images[index] for index in indices]
        if self.augment and seeds is not None:
            pixels = np.stack([self._augmented(*pair) for pair in zip(images, seeds, strict=True)])
        else:
            pixels = load_squares(images, self.size, self.resample)
        return torch.from_numpy(pixels).permute(0, 3, 1, 2)

    def _augmented(self, source: Any, seed: int) -> np.ndarray:
        """The SLP paper's augmentation: a mild crop, a flip and colour jitter."""
        from torchvision.transforms.v2 import functional

        image, rng = load_for_size(source, self.size), np.random.default_rng(seed)
        full = np.array(image.size)
        kept = full * rng.uniform(0.8, 1.0, size=2)
        corner = (full - kept) * rng.random(2)
        box = (*corner, *np.minimum(corner + kept, full))
        image = image.resize((self.size, self.size), self.resample, box=box)
        if rng.random() < 0.5:
            image = functional.horizontal_flip(image)
        image = functional.adjust_brightness(image, 1 + rng.uniform(-32, 32) / 255)
        image = functional.adjust_contrast(image, rng.uniform(0.5, 1.5))
        image = functional.adjust_saturation(image, rng.uniform(0.5, 1.5))
        return np.asarray(functional.adjust_hue(image, rng.uniform(-18, 18) / 360))
