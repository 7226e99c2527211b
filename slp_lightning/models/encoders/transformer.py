"""Any transformers encoder, with its tokenizer."""

import json
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.functional import pad

from slp_lightning.errors import InputError
from slp_lightning.inputs import Inputs
from slp_lightning.models.encoders.base import Interface, TextEncoder
from slp_lightning.models.words import as_texts

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# A batch is run in two parts when that saves at least this many padding tokens.
_TOKENS_WORTH_A_PASS = 512


class TransformerEncoder(TextEncoder):
    """A pretrained transformer, pooled to one vector a text.

    Args:
        name: A model on the Hugging Face hub, or a folder written by `save_pretrained`.
        max_length: Texts are cut to this many tokens.
        pooling: The mean over the tokens, the first token, the model's own pooling layer, or every token,
            for `AttentionHead`.
        frozen: Train only the head, on features that are computed once and cached.
    """

    def __init__(
        self,
        name: str = "sentence-transformers/all-MiniLM-L6-v2",
        max_length: int = 256,
        pooling: Literal["mean", "cls", "pooler", "none"] = "mean",
        frozen: bool = False,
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
        self.gives_tokens = pooling == "none"

    def setup(self, train_inputs: Inputs) -> None:
        from transformers import AutoModel, AutoTokenizer

        try:
            model = AutoModel.from_pretrained(self.name, dtype=torch.float32, trust_remote_code=False)
            tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"Could not load the text encoder {self.name!r}: {str(error).splitlines()[0]}\n"
                "Set --model.encoder.name to a model on the Hugging Face hub, or to a folder that holds one."
            ) from error
        positions = getattr(model.config, "max_position_embeddings", None) or self.max_length
        limit = min(tokenizer.model_max_length, positions)
        if self.max_length > limit:
            raise InputError(
                f"{self.name} reads at most {limit} tokens, but --model.encoder.max_length is "
                f"{self.max_length}. Lower it, or choose an encoder for longer texts."
            )
        self._adopt(model, tokenizer.backend_tokenizer.to_str(), tokenizer.pad_token_id or 0)

    def assets(self) -> dict[str, Any]:
        return {"config": self._config, "tokenizer": self.tokenizer.to_str(), "pad_id": self.pad_id}

    def restore(self, assets: dict[str, Any]) -> None:
        self._adopt(model_from_config(assets["config"]), assets["tokenizer"], assets["pad_id"])

    def _adopt(self, model: "PreTrainedModel", tokenizer: str, pad_id: int) -> None:
        self._config = json.loads(model.config.to_json_string())
        self.out_features = model.config.hidden_size
        # `from_pretrained` leaves dropout off, and Lightning does not turn it back on.
        self.model = (model.get_encoder() if model.config.is_encoder_decoder else model).train()
        pooler = getattr(self.model, "pooler", None)
        if self.pooling == "pooler" and pooler is None:
            raise InputError(f"{self.name} has no pooling layer. Set --model.encoder.pooling to mean or cls.")
        if self.pooling != "pooler" and pooler is not None:
            # DDP refuses unused parameters, and a freshly initialised pooler would change the cache key.
            self.model.pooler = None

        self.tokenizer, self.pad_id = Tokenizer.from_str(tokenizer), pad_id
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(self.max_length)

    def prepare(self, inputs: Inputs) -> "TokenStore":
        return TokenStore(self.tokenizer, as_texts(inputs), self.pad_id)

    def forward(self, batch: dict[str, Any]) -> Tensor:
        input_ids, attention_mask = batch["input_ids"], batch["attention_mask"]
        if "groups" not in batch:
            return self._encode(input_ids, attention_mask)
        parts = [
            self._encode(input_ids[rows, :length], attention_mask[rows, :length])
            for rows, length in batch["groups"]
        ]
        if self.pooling == "none":
            parts = [pad(part, (0, 0, 0, input_ids.shape[1] - part.shape[1])) for part in parts]
        return torch.cat(parts)[torch.cat([rows for rows, _ in batch["groups"]]).argsort()]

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
            preprocessing={"max_length": self.max_length, "pad_id": self.pad_id, "padding_side": "right"},
            free_axes=(0, 1),
            files={"tokenizer.json": self.tokenizer.to_str()},
        )

    def _encode(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        output = self.model(input_ids=input_ids, attention_mask=attention_mask)
        if self.pooling == "pooler":
            return output.pooler_output
        if self.pooling == "cls":
            return output.last_hidden_state[:, 0]
        weights = attention_mask.unsqueeze(-1).float()
        if self.pooling == "none":
            return output.last_hidden_state * weights
        return (output.last_hidden_state * weights).sum(1) / weights.sum(1).clamp(min=1)


def model_from_config(config: dict[str, Any]) -> "PreTrainedModel":
    """A model with fresh weights, built offline."""
    from transformers import AutoConfig, AutoModel

    # These keys can name code to fetch, which a checkpoint must not be able to do.
    settings = {
        key: value for key, value in config.items() if key != "auto_map" and "_implementation" not in key
    }
    return AutoModel.from_config(
        AutoConfig.for_model(**settings), dtype=torch.float32, trust_remote_code=False
    )


class TokenStore:
    """Texts tokenised once, end to end in one array."""

    def __init__(self, tokenizer: Tokenizer, texts: list[str], pad_id: int) -> None:
        self.pad_id = pad_id
        tokens = [np.empty(0, dtype=np.int32)]
        lengths: list[int] = []
        for start in range(0, len(texts), 4096):
            ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts[start : start + 4096])]
            tokens.append(np.fromiter(chain.from_iterable(ids), dtype=np.int32))
            lengths.extend(map(len, ids))
        self.tokens, self.lengths = np.concatenate(tokens), np.array(lengths, dtype=np.int64)
        self.starts = np.cumsum(self.lengths) - self.lengths

    def take(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> dict[str, Any]:
        lengths = self.lengths[indices]
        positions = np.arange(max(lengths.max(), 1))
        is_token = positions < lengths[:, None]
        input_ids = np.full(is_token.shape, self.pad_id, dtype=np.int64)
        input_ids[is_token] = self.tokens[(self.starts[indices, None] + positions)[is_token]]
        batch: dict[str, Any] = {
            "input_ids": torch.from_numpy(input_ids),
            "attention_mask": torch.from_numpy(is_token).long(),
        }
        groups = _group_by_length(np.argsort(lengths, kind="stable"), lengths)
        if len(groups) > 1:
            batch["groups"] = [(torch.from_numpy(rows), max(int(lengths[rows[-1]]), 1)) for rows in groups]
        return batch


def _group_by_length(shortest_first: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """Cut the rows into groups of similar length, so that little time goes into padding."""
    ordered = lengths[shortest_first]
    saved = np.arange(1, len(ordered) + 1) * (ordered[-1] - ordered)
    if saved.max() < _TOKENS_WORTH_A_PASS:
        return [shortest_first]
    short, long = np.split(shortest_first, [saved.argmax() + 1])
    return _group_by_length(short, lengths) + _group_by_length(long, lengths)
