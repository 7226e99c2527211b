"""A vision transformer from the transformers library as an image encoder."""

import json
import math
from typing import TYPE_CHECKING, Any, Literal

import torch
from PIL import Image
from torch import Tensor, nn

from slp_lightning.errors import InputError
from slp_lightning.inputs import Inputs
from slp_lightning.models.encoders.pixels import PixelEncoder, Preprocessing
from slp_lightning.models.encoders.transformer import model_from_config

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Pooling = Literal["cls_and_mean", "cls", "mean", "none"]


class VisionTransformerEncoder(PixelEncoder):
    """A pretrained vision transformer with a class token, such as DINOv2 or ViT.

    Args:
        name: A model on the Hugging Face hub, or a folder written by `save_pretrained`.
        size: The side of the square that images are resized to.
        pooling: The class token beside the mean of the patches, either alone, or the class token and a
            grid of patches, for `AttentionHead`.
        grid: With `pooling: none`, the patches are averaged down to at most this many a side. Frozen features
            take 4 x (grid x grid + 1) x the model's width bytes an image, on disk and in memory.
        augment: Crop, flip and jitter the training images. A frozen encoder sees them plain.
        frozen: Train only the head, on features that are computed once and cached.
    """

    def __init__(
        self,
        name: str = "facebook/dinov2-small",
        size: int = 224,
        pooling: Pooling = "cls_and_mean",
        grid: int = 8,
        augment: bool = True,
        frozen: bool = False,
    ) -> None:
        super().__init__()
        if grid < 1:
            raise InputError(f"--model.encoder.grid is {grid}. It must be at least 1.")
        self.name, self.size, self.pooling, self.augment, self.frozen = name, size, pooling, augment, frozen
        self.grid, self.gives_tokens = grid, pooling == "none"

    def setup(self, train_inputs: Inputs) -> None:
        from transformers import AutoModel, ImageProcessingMixin

        try:
            model = AutoModel.from_pretrained(self.name, dtype=torch.float32, trust_remote_code=False)
            published = ImageProcessingMixin.get_image_processor_dict(self.name)[0]
        except (OSError, ValueError) as error:
            raise InputError(
                f"Could not load the image encoder {self.name!r}: {str(error).splitlines()[0]}\n"
                "Set --model.encoder.name to a model on the Hugging Face hub, or to a folder that holds one."
            ) from error
        if not hasattr(getattr(model, "embeddings", None), "cls_token"):
            raise InputError(f"{self.name} is not a vision transformer with a class token. Try TimmEncoder.")
        preprocessing = Preprocessing(
            size=self.size,
            mean=published.get("image_mean", [0.5] * 3),
            std=published.get("image_std", [0.5] * 3),
            interpolation=Image.Resampling(published.get("resample", 2)).name.lower(),
        )
        self._adopt(model, preprocessing)

    def assets(self) -> dict[str, Any]:
        return {**super().assets(), "config": self._config}

    def restore(self, assets: dict[str, Any]) -> None:
        self._adopt(model_from_config(assets["config"]), Preprocessing(**assets["preprocessing"]))

    def _adopt(self, model: "PreTrainedModel", preprocessing: Preprocessing) -> None:
        self._config = json.loads(model.config.to_json_string())
        # DDP refuses unused parameters, and a freshly initialised pooler would change the cache key.
        model.pooler = model.embeddings.mask_token = None
        self.assemble(_Pooled(model, self.pooling, self.grid), preprocessing)


class _Pooled(nn.Module):
    def __init__(self, model: "PreTrainedModel", pooling: Pooling, grid: int) -> None:
        super().__init__()
        self.model, self.pooling, self.grid = model, pooling, grid

    def forward(self, pixels: Tensor) -> Tensor:
        tokens = self.model(pixel_values=pixels, interpolate_pos_encoding=True).last_hidden_state
        if self.pooling == "none":
            side = math.isqrt(tokens.shape[1] - 1)
            # Some models put register tokens between the class token and the patches.
            patches = tokens[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
            patches = nn.functional.adaptive_avg_pool2d(patches, min(self.grid, side))
            return torch.cat([tokens[:, :1], patches.flatten(2).transpose(1, 2)], dim=1)
        parts = {"cls": tokens[:, 0], "mean": tokens[:, 1:].mean(1)}
        return torch.cat([parts[name] for name in self.pooling.split("_and_")], dim=1)
