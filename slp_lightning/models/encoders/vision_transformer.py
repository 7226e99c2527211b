"""Vision transformers as image encoders: plain ones, and the image towers of SigLIP and CLIP."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from slp_lightning.errors import InputError
from slp_lightning.models.encoders.base import TensorStore, TextEncoder
from slp_lightning.models.encoders.hub import Adaptable, load_model, loading, model_from_config, read_settings
from slp_lightning.models.encoders.pixels import PixelEncoder, Preprocessing
from slp_lightning.preprocessing.inputs import Inputs
from slp_lightning.utils.settings import bounded

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Pooling = Literal["cls_and_mean", "cls", "mean", "none"]
_IMAGE_TEXT_TYPES = ("siglip", "clip")


@dataclass(eq=False, repr=False)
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

    name: str = "facebook/dinov2-small"
    size: int = 224
    pooling: Pooling = "cls_and_mean"
    grid: int = bounded(8, at_least=1)
    augment: bool = True
    frozen: bool = False
    lora: int = bounded(0, at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.gives_tokens = self.pooling == "none"

    def setup(self, train_inputs: Inputs) -> None:
        with loading("image encoder", self.name):
            model = load_model(self.name)
        if not hasattr(getattr(model, "embeddings", None), "cls_token"):
            raise InputError(f"{self.name} is not a vision transformer with a class token. Try TimmEncoder.")
        registers = getattr(model.config, "num_register_tokens", 0)
        self._adopt(model, Preprocessing.published(self.name, self.size), registers)
        self.restore_adapters({})

    def assets(self) -> dict[str, Any]:
        own = {"config": self._config, "registers": self._registers}
        return super().assets() | own | self.adapter_assets()

    def restore(self, assets: dict[str, Any]) -> None:
        model, preprocessing = model_from_config(assets["config"]), Preprocessing(**assets["preprocessing"])
        # A model that was stored without this number was trained with its register tokens in the mean.
        self._adopt(model, preprocessing, assets.get("registers", 0))
        self.restore_adapters(assets)

    def transformer(self) -> "PreTrainedModel":
        return self.backbone.model

    def _adopt(self, model: "PreTrainedModel", preprocessing: Preprocessing, registers: int) -> None:
        self._config, self._registers = json.loads(model.config.to_json_string()), registers
        # DDP refuses unused parameters, and a freshly initialised pooler would change the cache key.
        model.pooler = model.embeddings.mask_token = None
        self.assemble(_Pooled(model, self.pooling, self.grid, registers), preprocessing)


class _Pooled(nn.Module):
    def __init__(self, model: "PreTrainedModel", pooling: Pooling, grid: int, registers: int) -> None:
        super().__init__()
        self.model, self.pooling, self.grid, self.registers = model, pooling, grid, registers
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
        parts = {"cls": tokens[:, 0], "mean": tokens[:, 1 + self.registers :].mean(1)}
        return torch.cat([parts[name] for name in self.pooling.split("_and_")], dim=1)


def _coarser(patches: Tensor, side: int, grid: int) -> Tensor:
    """`adaptive_avg_pool2d` as a product, since Apple's GPUs pool only to a size that divides the input."""
    if side <= grid:
        return patches
    weights = _grid_cells(side, grid, patches.device).to(patches.dtype)
    return weights / weights.sum(1, keepdim=True) @ patches


def _grid_cells(side: int, grid: int, device: torch.device) -> Tensor:
    """Cells x patches: whether each cell of a grid overlaps each patch of a square."""
    cells, places = torch.arange(grid, device=device)[:, None], torch.arange(side, device=device)
    windows = ((places + 1) * grid > cells * side) & (places * grid < (cells + 1) * side)
    return (windows[:, None, :, None] & windows[None, :, None, :]).reshape(grid * grid, side * side)


@dataclass(eq=False, repr=False)
class ImageTextEncoder(PixelEncoder):
    """The frozen image tower of SigLIP or CLIP. With it, `NameEvidence` works on images.

    An image's tokens are its embedding and, for SigLIP, those of the cells of a grid, each pooled by the
    model's own head. They all lie in the space of the text tower, which is no part of the encoder.

    Args:
        name: A model on the Hugging Face hub, or a folder written by `save_pretrained`.
        grid: The most cells a side. Features take 4 x (grid x grid + 1) x the model's width bytes an image.
    """

    frozen = gives_tokens = True

    name: str = "google/siglip-base-patch16-224"
    grid: int = bounded(7, at_least=1)

    def setup(self, train_inputs: Inputs) -> None:
        with loading("image-text model", self.name):
            model = _both_towers(self.name)
        preprocessing = Preprocessing.published(self.name, model.config.vision_config.image_size)
        self._adopt(model.vision_model, getattr(model, "visual_projection", None), preprocessing)

    def assets(self) -> dict[str, Any]:
        return {**super().assets(), "config": self._config, "projected_width": self._projected_width}

    def restore(self, assets: dict[str, Any]) -> None:
        tower, width = model_from_config(assets["config"]), assets["projected_width"]
        projection = nn.Linear(tower.config.hidden_size, width, bias=False) if width else None
        self._adopt(tower, projection, Preprocessing(**assets["preprocessing"]))

    def text_tower(self) -> TextEncoder:
        """The model's other half, fetched again, which embeds a phrase where the images that show it lie."""
        tower = _TextTower(self.name)
        tower.setup([])
        return tower

    def _adopt(self, tower: Any, projection: nn.Linear | None, preprocessing: Preprocessing) -> None:
        self._config = json.loads(tower.config.to_json_string(use_diff=False))
        self._projected_width = projection.out_features if projection else None
        self.assemble(_Whole(tower, projection) if projection else _Cells(tower, self.grid), preprocessing)


def is_image_text_model(name: str) -> bool:
    with loading("image encoder", name):
        return (read_settings(name, "config.json") or {}).get("model_type") in _IMAGE_TEXT_TYPES


class _Whole(nn.Module):
    """CLIP reads an image from its class token, so it has no embedding of a part."""

    def __init__(self, model: nn.Module, projection: nn.Linear) -> None:
        super().__init__()
        self.model, self.projection = model, projection

    def forward(self, pixels: Tensor) -> Tensor:
        return self.projection(self.model(pixel_values=pixels).pooler_output)[:, None]


class _Cells(nn.Module):
    """SigLIP's pooling head, on the whole image and on each cell. Keys and values are made once for all."""

    def __init__(self, model: Any, grid: int) -> None:
        super().__init__()
        self.model = model
        side = model.config.image_size // model.config.patch_size
        self.outside = nn.Buffer(~_grid_cells(side, min(grid, side), torch.device("cpu")), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        output, head = self.model(pixel_values=pixels), self.model.head
        patches = output.last_hidden_state
        probes = head.probe.expand(patches.shape[0], len(self.outside), -1)
        cells, _ = head.attention(probes, patches, patches, attn_mask=self.outside)
        return torch.cat([output.pooler_output[:, None], cells + head.mlp(head.layernorm(cells))], dim=1)


@dataclass(eq=False, repr=False)
class _TextTower(TextEncoder):
    """An encoder, so that the feature cache keeps its embeddings. It is never stored in a model."""

    frozen = True

    name: str

    def setup(self, train_inputs: Inputs) -> None:
        with loading("image-text model", self.name):
            model, self.tokenizer = _both_towers(self.name), _tokenizer(self.name)
        self.model, self.projection = model.text_model, getattr(model, "text_projection", nn.Identity())
        config = model.config.text_config
        self.out_features = getattr(self.projection, "out_features", None) or config.projection_size
        # SigLIP reads the last position and has no mask, so it needs the padding that it was trained with.
        pad = (read_settings(self.name, "tokenizer_config.json") or {}).get("pad_token") or ""
        pad_id = self.tokenizer.token_to_id(pad if isinstance(pad, str) else pad["content"])
        self.tokenizer.enable_padding(pad_id=pad_id or 0, length=config.max_position_embeddings)
        self.tokenizer.enable_truncation(config.max_position_embeddings)
        self.requires_grad_(False).eval()

    def assets(self) -> dict[str, Any]:
        return {"padding": self.tokenizer.padding}

    def restore(self, assets: dict[str, Any]) -> None:
        self.setup([])

    def prepare(self, inputs: Inputs) -> TensorStore:
        phrases: Sequence[str] = inputs  # type: ignore[assignment]
        encoded = self.tokenizer.encode_batch([phrase.lower() for phrase in phrases])
        return TensorStore(torch.tensor([one.ids for one in encoded]))

    def forward(self, batch: Tensor) -> Tensor:
        return self.projection(self.model(input_ids=batch).pooler_output)


def _both_towers(name: str) -> Any:
    model = load_model(name)
    if model.config.model_type not in _IMAGE_TEXT_TYPES:
        raise InputError(
            f"{name} is a {model.config.model_type}, and ImageTextEncoder needs a whole SigLIP or CLIP. "
            "For an image model with no text tower, use --config configs/image_fast.yaml."
        )
    return model


def _tokenizer(name: str) -> Tokenizer:
    """From tokenizer.json, since transformers' class for SigLIP would need sentencepiece."""
    if (definition := read_settings(name, "tokenizer.json")) is None:
        raise InputError(
            f"{name} has no tokenizer.json, so the labels' names cannot be read. Add the one from its "
            "page on the hub, or pass --model.name_evidence null."
        )
    return Tokenizer.from_str(json.dumps(definition))
