"""A vision transformer from the transformers library as an image encoder."""

import json
import math
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from slp_lightning.errors import InputError
from slp_lightning.inputs import Inputs
from slp_lightning.models.encoders.hub import load_model, loading, model_from_config
from slp_lightning.models.encoders.lora import Adaptable
from slp_lightning.models.encoders.pixels import PixelEncoder, Preprocessing

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Pooling = Literal["cls_and_mean", "cls", "mean", "none"]


class VisionTransformerEncoder(Adaptable, PixelEncoder):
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
        lora: Above 0, train only low-rank adapters of this rank. It needs the `lora` extra.
    """

    def __init__(
        self,
        name: str = "facebook/dinov2-small",
        size: int = 224,
        pooling: Pooling = "cls_and_mean",
        grid: int = 8,
        augment: bool = True,
        frozen: bool = False,
        lora: int = 0,
    ) -> None:
        super().__init__()
        if grid < 1:
            raise InputError(f"--model.encoder.grid is {grid}. It must be at least 1.")
        self.name, self.size, self.pooling, self.augment, self.frozen = name, size, pooling, augment, frozen
        self.grid, self.gives_tokens = grid, pooling == "none"
        self.set_lora(lora)

    def setup(self, train_inputs: Inputs) -> None:
        from transformers import ImageProcessingMixin

        with loading("image encoder", self.name):
            model = load_model(self.name)
            published = ImageProcessingMixin.get_image_processor_dict(self.name)[0]
        if not hasattr(getattr(model, "embeddings", None), "cls_token"):
            raise InputError(f"{self.name} is not a vision transformer with a class token. Try TimmEncoder.")
        self._adopt(model, Preprocessing.published(self.size, published))
        self.restore_adapters({})

    def assets(self) -> dict[str, Any]:
        return {**super().assets(), "config": self._config, **self.adapter_assets()}

    def restore(self, assets: dict[str, Any]) -> None:
        self._adopt(model_from_config(assets["config"]), Preprocessing(**assets["preprocessing"]))
        self.restore_adapters(assets)

    def transformer(self) -> "PreTrainedModel":
        return self.backbone.model

    def _adopt(self, model: "PreTrainedModel", preprocessing: Preprocessing) -> None:
        self._config = json.loads(model.config.to_json_string())
        # DDP refuses unused parameters, and a freshly initialised pooler would change the cache key.
        model.pooler = model.embeddings.mask_token = None
        self.assemble(_Pooled(model, self.pooling, self.grid), preprocessing)


class _Pooled(nn.Module):
    def __init__(self, model: "PreTrainedModel", pooling: Pooling, grid: int) -> None:
        super().__init__()
        self.model, self.pooling, self.grid = model, pooling, grid
        self.is_mae = model.config.model_type == "vit_mae"
        if self.is_mae:
            model.config.mask_ratio = 0.0

    def forward(self, pixels: Tensor) -> Tensor:
        order = {}
        if self.is_mae:
            # Even in evaluation, MAE shuffles its patches by `noise` and then drops `mask_ratio` of them.
            count = (pixels.shape[-1] // self.model.config.patch_size) ** 2
            order["noise"] = torch.arange(count, device=pixels.device).expand(pixels.shape[0], -1)
        tokens = self.model(pixel_values=pixels, interpolate_pos_encoding=True, **order).last_hidden_state
        if self.pooling == "none":
            side = math.isqrt(tokens.shape[1] - 1)
            # Some models put register tokens between the class token and the patches.
            return torch.cat([tokens[:, :1], _coarser(tokens[:, -side * side :], side, self.grid)], dim=1)
        parts = {"cls": tokens[:, 0], "mean": tokens[:, 1:].mean(1)}
        return torch.cat([parts[name] for name in self.pooling.split("_and_")], dim=1)


def _coarser(patches: Tensor, side: int, grid: int) -> Tensor:
    """`adaptive_avg_pool2d` as a product, since Apple's GPUs pool only to a size that divides the input."""
    if side <= grid:
        return patches
    weights = grid_cells(side, grid, patches.device).to(patches.dtype)
    return weights / weights.sum(1, keepdim=True) @ patches


def grid_cells(side: int, grid: int, device: torch.device) -> Tensor:
    """Cells x patches: whether each cell of a grid overlaps each patch of a square."""
    cells, places = torch.arange(grid, device=device)[:, None], torch.arange(side, device=device)
    windows = ((places + 1) * grid > cells * side) & (places * grid < (cells + 1) * side)
    return (windows[:, None, :, None] & windows[None, :, None, :]).reshape(grid * grid, side * side)
