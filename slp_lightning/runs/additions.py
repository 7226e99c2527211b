"""What a time budget may add to a recipe, in the order in which it is tried, and how long each would take."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from slp_lightning.data.module import Splits
from slp_lightning.inputs import Inputs, take_inputs
from slp_lightning.models.encoders import TransformerEncoder
from slp_lightning.models.words import split_words
from slp_lightning.runs.layers import Config, Layer, shipped_configs
from slp_lightning.tensors import to_device

ENCODERS = {
    "english": ["sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"],
    "other": ["sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"],
}
"""For each language, a small sentence encoder and perhaps a larger one."""

_ENGLISH = frozenset(
    {"the", "of", "and", "to", "is", "for", "with", "that", "it", "you", "how", "what", "from"}
)
_LENGTHS = (128, 64, 32, 16)
_PROBED_ROWS = 32
_ROWS_TO_FINE_TUNE_A_LABEL, _MOST_EPOCHS = 20, 4


@dataclass(frozen=True)
class State:
    """The best recipe so far.

    Attributes:
        config: Its full config.
        seconds: How long it would take to train again.
        seconds_left: What remains of the budget.
    """

    layers: list[Layer]
    config: Config
    seconds: float
    seconds_left: float
    splits: Splits
    device: torch.device


@dataclass(frozen=True)
class Plan:
    """A recipe to try.

    Attributes:
        seconds: An estimate of its training.
        test_seconds: One of scoring the test rows with it, which must fit the budget too.
        cached_seconds: The part of `seconds` that the next addition will find done.
    """

    layers: list[Layer]
    seconds: float
    test_seconds: float = 0.0
    cached_seconds: float = 0.0


Addition = Callable[[State], Plan | str]
"""Gives a plan, or the reason why there is none."""


def additions(splits: Splits, has_network: bool) -> dict[str, Addition]:
    """By name, the likeliest gains first."""
    found: dict[str, Addition] = {}
    encoders = ENCODERS[language(splits.train.inputs)] if splits.train.kind == "text" else []  # type: ignore[arg-type]
    if encoders:
        found["a frozen sentence encoder"] = partial(_frozen, encoders[0])
    if not has_network:
        return found
    if splits.train.kind != "image":
        found["SLP"] = _slp
    found["a longer run"] = _ensemble if splits.train.kind == "table" else _longer
    if encoders:
        found["a fine-tuned encoder"] = partial(_fine_tuned, encoders)
    if encoders[1:]:
        found["a larger frozen encoder"] = partial(_frozen, encoders[1])
    return found


def language(texts: Sequence[str]) -> str:
    """`english` if the commonest English words abound, and few of the longer texts lack them.

    >>> language(["How to boil an egg", "The price of oil"]), language(["Wie kocht man ein Ei"])
    ('english', 'other')
    """
    sample = [split_words(text[:2000]) for text in texts[:: len(texts) // 1000 + 1]]
    counts, lengths = np.array([(sum(word in _ENGLISH for word in words), len(words)) for words in sample]).T
    lacking = (counts[lengths > 60] < 0.01 * lengths[lengths > 60]).sum()
    return "english" if counts.sum() > 0.05 * lengths.sum() and lacking < 0.2 * len(sample) else "other"


def _frozen(name: str, state: State) -> Plan | str:
    model, splits = state.config["model"], state.splits
    if model and "sentence_encoder" not in model["encoder"]:
        return "the fine-tuned encoder has taken its place"
    names, training = splits.train.label_names, len(splits.train) + len(splits.val or ())
    encoder = TransformerEncoder(name, _LENGTHS[0], frozen=True)
    encoder.setup([])
    for length in _LENGTHS:
        encoder.tokenizer.enable_truncation(length)
        a_row, a_name = (
            _seconds_a_row(encoder, texts, state.device) for texts in (splits.train.inputs, names)
        )
        settings = {"sentence_encoder": name, "max_length": length}
        plan = Plan(
            [*state.layers, {"model": {"encoder": settings}} if model else {"rerank": settings}],
            2 * state.seconds + a_row * training + a_name * len(names) * (5 if model else 1),
            a_row * len(splits.test or ()),
            a_row * training,
        )
        if plan.seconds + plan.test_seconds < 0.85 * state.seconds_left:
            break
    return plan


def _slp(state: State) -> Plan:
    slp = {"class_path": "SLP", "log_proportion": True, "relax": 0}
    loss = {"class_path": "MultiLabelLoss", "perturbation": slp}
    return Plan([*state.layers, {"model": {"loss": loss}}], 3 * state.seconds)


def _longer(state: State) -> Plan:
    longer: Config = {"trainer": {"max_epochs": 3 * (state.config["trainer"]["max_epochs"] or 6)}}
    if state.config["model"]["head"]["class_path"].endswith("SparseLinearHead"):
        longer["model"] = {"head": {"dropout": 0.4}}
    return Plan([*state.layers, longer], 3 * state.seconds)


def _ensemble(state: State) -> Plan:
    """The MLP stops by itself, so more time goes into more seeds."""
    return Plan([*state.layers, {"ensemble": [{}] * 5}], 5 * state.seconds)


def _fine_tuned(encoders: list[str], state: State) -> Plan | str:
    splits = state.splits
    if np.median(splits.train.label_counts) < _ROWS_TO_FINE_TUNE_A_LABEL or not splits.val:
        return f"it needs validation rows, and {_ROWS_TO_FINE_TUNE_A_LABEL} rows for most labels"
    encoder = TransformerEncoder(encoders[-1 if state.device.type == "cuda" else 0], _LENGTHS[0])
    encoder.setup([])
    a_row, a_trained_row = (
        _seconds_a_row(encoder, splits.train.inputs, state.device, training) for training in (False, True)
    )
    an_epoch = a_trained_row * len(splits.train) + a_row * len(splits.val)
    finishing, testing = state.seconds + a_row * len(splits.val), a_row * len(splits.test or ())
    epochs = int(np.clip((0.9 * state.seconds_left - finishing - testing) // an_epoch, 1, _MOST_EPOCHS))
    settings = {
        "model": {"encoder": {"name": encoder.name, "max_length": encoder.max_length}},
        "trainer": {"max_epochs": epochs},
    }
    return Plan(
        [shipped_configs() / "auto/fine_tuned.yaml", settings], epochs * an_epoch + finishing, testing
    )


def _seconds_a_row(
    encoder: TransformerEncoder, texts: Inputs, device: torch.device, training: bool = False
) -> float:
    """Measured on this machine, on three batches after a first that warms it up."""
    rows = np.random.default_rng(0).integers(len(texts), size=(4, _PROBED_ROWS))
    store = encoder.to(device).train(training).prepare(take_inputs(texts, rows.ravel()))
    optimizer, times = torch.optim.AdamW(encoder.parameters(), lr=0.0), []
    for batch in np.arange(rows.size).reshape(rows.shape):
        started = time.monotonic()
        with torch.set_grad_enabled(training):
            total = encoder(to_device(store.take(batch), device)).sum()
        if training:
            total.backward()
            optimizer.step()
        total.item()  # An accelerator has finished only when it is asked for a value.
        times.append(time.monotonic() - started)
    return float(np.mean(times[1:])) / _PROBED_ROWS
