"""An image-text model as an image encoder, whose features can be compared with the names of labels."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from slp_lightning.errors import InputError
from slp_lightning.inputs import Inputs
from slp_lightning.models.encoders.base import TensorStore, TextEncoder
from slp_lightning.models.encoders.hub import load_model, loading, model_from_config, read_settings
from slp_lightning.models.encoders.pixels import PixelEncoder, Preprocessing
from slp_lightning.models.encoders.vision_transformer import grid_cells

MODEL_TYPES = ("siglip", "clip")


class ImageTextEncoder(PixelEncoder):
    """The frozen image tower of SigLIP or CLIP. With it, `NameEvidence` works on images.

    An image's tokens are its embedding and, for SigLIP, those of the cells of a grid, each pooled by the
    model's own head. They all lie in the space of the text tower, which is no part of the encoder.

    Args:
        name: A model on the Hugging Face hub, or a folder written by `save_pretrained`.
        grid: The most cells a side. Features take 4 x (grid x grid + 1) x the model's width bytes an image.
    """

    frozen = gives_tokens = True

    def __init__(self, name: str = "google/siglip-base-patch16-224", grid: int = 7) -> None:
        super().__init__()
        if grid < 1:
            raise InputError(f"--model.encoder.grid is {grid}. It must be at least 1.")
        self.name, self.grid = name, grid

    def setup(self, train_inputs: Inputs) -> None:
        from transformers import ImageProcessingMixin

        with loading("image-text model", self.name):
            model = _both_towers(self.name)
            published = ImageProcessingMixin.get_image_processor_dict(self.name)[0]
        preprocessing = Preprocessing.published(model.config.vision_config.image_size, published)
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
        return (read_settings(name, "config.json") or {}).get("model_type") in MODEL_TYPES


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
        self.outside = nn.Buffer(~grid_cells(side, min(grid, side), torch.device("cpu")), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        output, head = self.model(pixel_values=pixels), self.model.head
        patches, attention = output.last_hidden_state, head.attention
        weights, biases = attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3)
        query, keys, values = (
            linear(tokens, weight, bias).unflatten(2, (attention.num_heads, -1)).transpose(1, 2)
            for tokens, weight, bias in zip((head.probe, patches, patches), weights, biases, strict=True)
        )
        scores = query @ keys.transpose(2, 3) / attention.head_dim**0.5
        shares = torch.where(self.outside, -torch.inf, scores).softmax(3)
        cells = attention.out_proj((shares @ values).transpose(1, 2).flatten(2))
        return torch.cat([output.pooler_output[:, None], cells + head.mlp(head.layernorm(cells))], dim=1)


class _TextTower(TextEncoder):
    """An encoder, so that the feature cache keeps its embeddings. It is never stored in a model."""

    frozen = True

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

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
    with _without_notices():
        model = load_model(name)
    if model.config.model_type not in MODEL_TYPES:
        raise InputError(
            f"{name} is a {model.config.model_type}, and ImageTextEncoder needs a whole SigLIP or CLIP. "
            "For an image model with no text tower, use --config configs/image_fast.yaml."
        )
    return model


@contextmanager
def _without_notices() -> Iterator[None]:
    """transformers warns of SigLIP's default token ids, which the model never uses."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return "_token_id must be" not in record.getMessage()

    logger = logging.getLogger("transformers.configuration_utils")
    logger.addFilter(is_relevant)
    try:
        yield
    finally:
        logger.removeFilter(is_relevant)


def _tokenizer(name: str) -> Any:
    """From tokenizer.json, since transformers' class for SigLIP would need sentencepiece."""
    from tokenizers import Tokenizer

    if (definition := read_settings(name, "tokenizer.json")) is None:
        raise InputError(
            f"{name} has no tokenizer.json, so the labels' names cannot be read. Add the one from its "
            "page on the hub, or pass --model.name_evidence null."
        )
    return Tokenizer.from_str(json.dumps(definition))
