"""Any transformers encoder, with its tokenizer."""

import json
import logging
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.functional import pad

from slp_lightning.errors import InputError
from slp_lightning.inputs import Inputs
from slp_lightning.models.encoders.base import Interface, TextEncoder
from slp_lightning.models.encoders.hub import is_encoder_half, load_model, loading, model_from_config
from slp_lightning.models.encoders.idle import IdleParameters
from slp_lightning.models.encoders.lora import Adaptable
from slp_lightning.models.encoders.pooling import POOLS, Usage, published_usage
from slp_lightning.models.tokens import Tokens
from slp_lightning.models.words import as_texts

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger(__name__)

# A CPU runs a batch in two parts when that saves at least this many padding tokens.
_TOKENS_WORTH_A_PASS = 512
_SAMPLED_TEXTS = 1000


class TransformerEncoder(Adaptable, TextEncoder):
    """A pretrained transformer, pooled to one vector a text.

    Args:
        name: A model on the Hugging Face hub, or a folder written by `save_pretrained`.
        max_length: Texts are cut to this many tokens.
        pooling: `auto` takes a sentence-transformers model's own pooling and prompt, and the mean for any
            other. The rest are the mean over the tokens, the first token, the last, the model's pooling
            layer, and every token, for `AttentionHead`.
        frozen: Train only the head, on features that are computed once and cached.
        prompt: Put before each text, in the place of the model's own prompt.
        lora: Above 0, train only low-rank adapters of this rank. It needs the `lora` extra.
    """

    def __init__(
        self,
        name: str = "sentence-transformers/all-MiniLM-L6-v2",
        max_length: int = 256,
        pooling: Literal["auto", "mean", "cls", "last", "pooler", "none"] = "auto",
        frozen: bool = False,
        prompt: str | None = None,
        lora: int = 0,
    ) -> None:
        super().__init__()
        if max_length < 3:
            raise InputError(f"max_length is {max_length}, which leaves no room for text. Try 128.")
        if frozen and pooling == "none":
            raise InputError(
                "A frozen text encoder would have to keep every token of every text. Set "
                "--model.encoder.frozen false, or --model.encoder.pooling mean with another head."
            )
        self.name, self.max_length, self.pooling, self.frozen = name, max_length, pooling, frozen
        self.prompt, self.gives_tokens = prompt, pooling == "none"
        self.caveat = ""
        self.set_lora(lora)

    def setup(self, train_inputs: Inputs) -> None:
        from transformers import AutoTokenizer

        with loading("text encoder", self.name):
            model = load_model(self.name)
            tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
            usage = published_usage(self.name) if self.pooling == "auto" else Usage()
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(
                f"The tokenizer of {self.name}, {type(tokenizer).__name__}, is a program and not a "
                "tokenizer.json, so a finished model could not hold it. Choose a model that has that file."
            )
        # XLNet, which has no limit, says -1.
        positions = max(getattr(model.config, "max_position_embeddings", None) or 0, 0)
        limit = min(tokenizer.model_max_length, positions or self.max_length)
        if self.max_length > limit:
            raise InputError(
                f"{self.name} reads at most {limit} tokens, but --model.encoder.max_length is "
                f"{self.max_length}. Lower it, or choose an encoder for longer texts."
            )
        self._adopt(model, tokenizer.backend_tokenizer.to_str(), tokenizer.pad_token_id or 0, usage)
        self.restore_adapters({})
        if usage != Usage():
            log.info(
                "Using %s with %s pooling and the prompt %r.", self.name, "+".join(usage.pools), self._prompt
            )
        self.warn_of_cut_texts(train_inputs)

    def warn_of_cut_texts(self, train_inputs: Inputs, option: str = "--model.encoder.max_length") -> None:
        sample = as_texts(train_inputs)[:: len(train_inputs) // _SAMPLED_TEXTS + 1]
        self.tokenizer.enable_truncation(self.max_length + 1)
        cut = (self.prepare(sample).lengths > self.max_length).sum()
        self.tokenizer.enable_truncation(self.max_length)
        if cut:
            self.caveat = (
                f"The transformer reads only a text's first {self.max_length} tokens, which cuts {cut:,} of "
                f"{len(sample):,} sampled training texts. {option} sets that limit."
            )
            log.warning(self.caveat)

    def assets(self) -> dict[str, Any]:
        return {
            "config": self._config,
            "tokenizer": self.tokenizer.to_str(),
            "pad_id": self.pad_id,
            "usage": asdict(self._usage),
            **self.adapter_assets(),
        }

    def restore(self, assets: dict[str, Any]) -> None:
        usage = Usage(**assets.get("usage", {})) if self.pooling == "auto" else Usage()
        self._adopt(model_from_config(assets["config"]), assets["tokenizer"], assets["pad_id"], usage)
        self.restore_adapters(assets)

    def transformer(self) -> "PreTrainedModel":
        return self.model

    def _adopt(self, model: "PreTrainedModel", tokenizer: str, pad_id: int, usage: Usage) -> None:
        self._config, self._usage = json.loads(model.config.to_json_string()), usage
        self._pools = [self.pooling] if self.pooling in POOLS else usage.pools
        self.out_features = model.config.hidden_size * len(self._pools)
        has_parts = model.config.is_encoder_decoder or is_encoder_half(model.config)
        # `from_pretrained` leaves dropout off, and Lightning does not turn it back on.
        self.model = (model.get_encoder() if has_parts else model).train()
        pooler = getattr(self.model, "pooler", None)
        if self.pooling == "pooler" and pooler is None:
            raise InputError(f"{self.name} has no pooling layer. Set --model.encoder.pooling to mean or cls.")
        if self.pooling != "pooler" and pooler is not None:
            # A freshly initialised pooler would change the cache key.
            self.model.pooler = None
        self._idle = IdleParameters()

        self.tokenizer, self.pad_id = Tokenizer.from_str(tokenizer), pad_id
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(self.max_length)
        self._prompt = usage.prompt if self.prompt is None else self.prompt
        # The prompt's tokens and the special ones before them.
        special = self.tokenizer.encode(self._prompt).special_tokens_mask
        prompt_length = max((place + 1 for place, flag in enumerate(special) if not flag), default=0)
        if self._prompt and len(special) >= self.max_length:
            raise InputError(
                f"The prompt {self._prompt!r} leaves no room for text in {self.max_length} tokens. Raise "
                "--model.encoder.max_length."
            )
        self._unpooled_tokens = 0 if usage.pools_prompt else prompt_length

    def prepare(self, inputs: Inputs) -> "TokenStore":
        return TokenStore(self.tokenizer, [self._prompt + text for text in as_texts(inputs)], self.pad_id)

    def forward(self, batch: dict[str, Any]) -> Tensor:
        input_ids, attention_mask = batch["input_ids"], batch["attention_mask"]
        # An accelerator loses more to each further pass than to the padding.
        if "groups" in batch and input_ids.is_cpu:
            features = self._encode_groups(input_ids, attention_mask, batch["groups"])
        else:
            features = self._encode(input_ids, attention_mask)
        return self._idle.attached_to(features, self.model)

    def embed(self, texts: Inputs) -> Tensor | None:
        from slp_lightning.models.frozen import encode

        if self.gives_tokens:
            return None
        was_training = self.training
        features = encode(self.eval(), texts)
        self.train(was_training)
        return features

    def interface(self) -> Interface:
        return Interface(
            examples=self.prepare(["one two three four", "five"]).take(np.arange(2)),
            preprocessing={
                "prompt": self._prompt,
                "max_length": self.max_length,
                "pad_id": self.pad_id,
                "padding_side": "right",
            },
            free_axes=(0, 1),
            files={"tokenizer.json": self.tokenizer.to_str()},
        )

    def _encode_groups(self, input_ids: Tensor, mask: Tensor, groups: list[tuple[np.ndarray, int]]) -> Tensor:
        parts = [self._encode(input_ids[rows, :length], mask[rows, :length]) for rows, length in groups]
        if self.pooling == "none":
            parts = [pad(part, (0, 0, 0, input_ids.shape[1] - part.shape[1])) for part in parts]
        return torch.cat(parts)[np.concatenate([rows for rows, _ in groups]).argsort()]

    def _encode(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        output = self.model(input_ids=input_ids, attention_mask=attention_mask)
        if self.pooling == "pooler":
            return output.pooler_output
        tokens, mask = output.last_hidden_state, attention_mask.unsqueeze(-1).float()
        if self.pooling == "none":
            return tokens * mask
        if self._unpooled_tokens:
            mask = mask * (mask.cumsum(1) > self._unpooled_tokens)
        return torch.cat([POOLS[pool](tokens, mask) for pool in self._pools], dim=1)


class TokenStore(Tokens):
    """Tokenised texts, cut into batches of tensors."""

    def take(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> dict[str, Any]:
        batch: dict[str, Any] = {name: torch.from_numpy(ids) for name, ids in self.padded(indices).items()}
        lengths = self.lengths[indices]
        groups = _group_by_length(np.argsort(lengths, kind="stable"), lengths)
        if len(groups) > 1:
            # Not tensors, so that they are never copied to a device.
            batch["groups"] = [(rows, max(int(lengths[rows[-1]]), 1)) for rows in groups]
        return batch


def _group_by_length(shortest_first: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """Cut the rows into groups of similar length, so that little time goes into padding."""
    ordered = lengths[shortest_first]
    saved = np.arange(1, len(ordered) + 1) * (ordered[-1] - ordered)
    if saved.max() < _TOKENS_WORTH_A_PASS:
        return [shortest_first]
    short, long = np.split(shortest_first, [saved.argmax() + 1])
    return _group_by_length(short, lengths) + _group_by_length(long, lengths)
