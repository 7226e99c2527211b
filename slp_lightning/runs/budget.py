"""`--time_budget`: trying slower additions to a recipe, and keeping those that clearly gain."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from slp_lightning.data.module import Splits
from slp_lightning.errors import InputError
from slp_lightning.evaluation.bootstrap import resampled_headline
from slp_lightning.evaluation.metrics import HEADLINE
from slp_lightning.evaluation.scores import Scores
from slp_lightning.evaluation.significance import Difference, normal_test, verdict
from slp_lightning.evaluation.thresholds import ThresholdRule
from slp_lightning.models.encoders import TransformerEncoder
from slp_lightning.preprocessing.words import split_words
from slp_lightning.runs.auto import Setup
from slp_lightning.runs.config import Config, Layer, shipped_configs
from slp_lightning.runs.finish import finish_model
from slp_lightning.runs.folder import RunFolder
from slp_lightning.runs.networks import Trained
from slp_lightning.runs.parser import RunParser
from slp_lightning.runs.trainer import make_trainer
from slp_lightning.runs.training import fitted_cuts, headline, train_configured
from slp_lightning.utils.devices import to_device
from slp_lightning.utils.limits import OutOfTimeError, within

log = logging.getLogger(__name__)

# In the mean of the three figures. Less than this is not worth a slower model.
_LEAST_GAIN = 0.001
_NAME_WIDTH = 29

ENCODERS = {
    "english": ["sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"],
    "other": ["sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"],
}
"""For each language, a small sentence encoder and perhaps a larger one."""

_ENGLISH = frozenset(
    {"the", "of", "and", "to", "is", "for", "with", "that", "it", "you", "how", "what", "from"}
)
_WINDOW = 128
_PROBED_ROWS, _PROBED_CHARACTERS = 32, 1000
_ROWS_TO_FINE_TUNE_A_LABEL, _MOST_EPOCHS = 20, 4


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


@dataclass(frozen=True)
class Candidate:
    """A plan with the time that it really took, the user's settings over it, and what came of it."""

    plan: Plan
    parser: RunParser
    trained: Trained

    @property
    def seconds(self) -> float:
        """How long it would take to train again."""
        return max(self.plan.seconds - self.plan.cached_seconds, self.plan.seconds / 10)


Addition = Callable[[Candidate, Splits, float], Plan | str]
"""From the best so far, the rows and the seconds left: a plan, or the reason why there is none."""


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
    found["a longer run"] = _longer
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


def _frozen(name: str, best: Candidate, splits: Splits, seconds_left: float) -> Plan | str:
    model = best.parser.full_config()["model"]
    if model and "sentence_encoder" not in model["encoder"]:
        return "the fine-tuned encoder has taken its place"
    names, training = splits.train.label_names, len(splits.train) + len(splits.val or ())
    encoder, device = TransformerEncoder(name, _WINDOW, frozen=True), best.trained.device
    encoder.setup([])
    a_row, a_name = (_seconds_a_row(encoder, texts, device) for texts in (splits.train.inputs, names))
    settings = {"sentence_encoder": name, "max_length": _WINDOW}
    return Plan(
        [*best.plan.layers, {"model": {"encoder": settings}} if model else {"rerank": settings}],
        2 * best.seconds + a_row * training + a_name * len(names) * (5 if model else 1),
        a_row * len(splits.test or ()),
        a_row * training,
    )


def _slp(best: Candidate, splits: Splits, seconds_left: float) -> Plan:
    loss = {"class_path": "MultiLabelLoss", "perturbation": {"class_path": "SLP", "log_proportion": True}}
    return Plan([*best.plan.layers, {"model": {"loss": loss}}], 3 * best.seconds)


def _longer(best: Candidate, splits: Splits, seconds_left: float) -> Plan:
    if splits.train.kind == "table":
        # The MLP stops by itself, so more time goes into more seeds.
        return Plan([*best.plan.layers, {"ensemble": [{}] * 5}], 5 * best.seconds)
    config = best.parser.full_config()
    longer: Config = {"trainer": {"max_epochs": 3 * (config["trainer"]["max_epochs"] or 6)}}
    if config["model"]["head"]["class_path"].endswith("SparseLinearHead"):
        longer["model"] = {"head": {"dropout": 0.4}}
    return Plan([*best.plan.layers, longer], 3 * best.seconds)


def _fine_tuned(encoders: list[str], best: Candidate, splits: Splits, seconds_left: float) -> Plan | str:
    if np.median(splits.train.label_counts) < _ROWS_TO_FINE_TUNE_A_LABEL or not splits.val:
        return f"it needs validation rows, and {_ROWS_TO_FINE_TUNE_A_LABEL} rows for most labels"
    device = best.trained.device
    encoder = TransformerEncoder(encoders[-1 if device.type == "cuda" else 0], _WINDOW)
    encoder.setup([])
    a_row = _seconds_a_row(encoder, splits.train.inputs, device)
    a_trained_row = _seconds_a_row(encoder, splits.train.inputs, device, training=True)
    an_epoch = a_trained_row * len(splits.train) + a_row * len(splits.val)
    finishing, testing = best.seconds + a_row * len(splits.val), a_row * len(splits.test or ())
    epochs = int(np.clip((0.9 * seconds_left - finishing - testing) // an_epoch, 1, _MOST_EPOCHS))
    settings = {"model.encoder": {"name": encoder.name, "max_length": _WINDOW}, "trainer.max_epochs": epochs}
    recipe = shipped_configs() / "auto/fine_tuned.yaml"
    return Plan([recipe, settings], epochs * an_epoch + finishing, testing)


def _seconds_a_row(
    encoder: TransformerEncoder, texts: Any, device: torch.device, training: bool = False
) -> float:
    """Measured on this machine, on the starts of some texts: three batches after one that warms it up."""
    rows = np.random.default_rng(0).integers(len(texts), size=(4, _PROBED_ROWS))
    starts = [texts[row][:_PROBED_CHARACTERS] for row in rows.flat]
    store = encoder.to(device).train(training).prepare(starts)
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
    whole, probed = (np.mean([len(text) + 1 for text in some]) for some in (texts, starts))
    return float(np.mean(times[1:]) * whole / probed) / _PROBED_ROWS


def train_within_budget(
    setup: Setup, splits: Splits, folder: RunFolder | None = None
) -> tuple[RunParser, Trained]:
    """The best recipe that can be trained in the time, with the leaderboard among its notes.

    Args:
        folder: Gets each best model so far, so that a run that is stopped still leaves one.
    """
    assert setup.choice is not None and setup.end is not None
    if make_trainer(setup.parser, None, []).world_size > 1:
        raise InputError(
            "--time_budget needs one process, since each would measure its own times and choose differently. "
            "Choose on one device, and run the resulting config.yaml on several."
        )
    started, rule = time.monotonic(), setup.parser.make("thresholds")
    trained = train_configured(setup.parser, splits)
    best = Candidate(Plan(setup.choice.layers, time.monotonic() - started), setup.parser, trained)
    if not trained.held_out:
        log.warning("--time_budget has no effect: there are no held-out rows on which to choose.")
        return best.parser, trained
    _keep(best, folder)
    titles = "".join(f"{name:>9}" for name in [*HEADLINE.values(), "minutes"])
    lines = [f"{'Held-out rows (%)':<{_NAME_WIDTH}}{titles}", _line("the quick recipe", best, rule, "kept")]
    for name, addition in additions(splits, bool(setup.parser.config.model)).items():
        tried = _attempt(name, addition, best, splits, setup)
        if isinstance(tried, str):
            lines.append(f"{'+ ' + name:<{_NAME_WIDTH}}{tried}")
            continue
        gain = _gain(tried.trained, best.trained, len(splits.train), rule)
        is_kept = gain.mean > _LEAST_GAIN and verdict(gain.mean, gain.p_value) == "win"
        outcome = f"{'kept' if is_kept else 'left out'}: {100 * gain.mean:+z.1f}, p = {gain.p_value:.2f}"
        lines.append(_line(f"+ {name}", tried, rule, outcome))
        log.info("With %s: %s.", name, outcome)
        if is_kept:
            best = tried
            _keep(best, folder)
    return best.parser, replace(best.trained, notes=[*best.trained.notes, "\n".join(lines)])


def _keep(best: Candidate, folder: RunFolder | None) -> None:
    if folder:
        config = best.parser.full_config()
        finish_model(best.trained, best.parser.make("thresholds"), config).save(folder.model)
        folder.write_config(config)


def _line(name: str, candidate: Candidate, rule: ThresholdRule, outcome: str) -> str:
    trained = candidate.trained
    assert trained.held_out is not None
    counts, is_calibrated = trained.data.splits.train.label_counts, trained.scorer.is_calibrated
    figures = headline(trained.held_out, rule, counts, is_calibrated)
    numbers = [*(100 * value for value in figures.values()), candidate.plan.seconds / 60]
    return f"{name:<{_NAME_WIDTH}}{''.join(f'{number:9.1f}' for number in numbers)}  {outcome}"


def _attempt(name: str, addition: Addition, best: Candidate, splits: Splits, setup: Setup) -> Candidate | str:
    """The trained candidate, or why there is none."""
    assert setup.end is not None
    last, end = best.plan, setup.end - best.plan.test_seconds
    if end - time.monotonic() < best.seconds:
        return "not tried: no time was left"
    try:
        plan = addition(best, splits, end - time.monotonic())
        if isinstance(plan, str):
            return f"not tried: {plan}"
        started = time.monotonic()
        if started + plan.seconds + plan.test_seconds > end:
            return f"not tried: it would take about {(plan.seconds + plan.test_seconds) / 60:.1f} min"
        if (parser := setup.over(plan.layers)).full_config() == best.parser.full_config():
            return "not tried: your own options settle it"
        log.info("Trying %s, for about %.1f min.", name, plan.seconds / 60)
        with within(end - started - plan.test_seconds):
            trained = train_configured(parser, splits)
    except OutOfTimeError:
        return "stopped: the time ran out"
    except (InputError, MemoryError, torch.OutOfMemoryError) as error:
        log.warning("Cannot add %s: %s", name, error)
        return f"failed: {str(error).splitlines()[0] if str(error) else 'out of memory'}"
    seconds, test_seconds = time.monotonic() - started, plan.test_seconds or last.test_seconds
    return Candidate(replace(plan, seconds=seconds, test_seconds=test_seconds), parser, trained)


def _gain(new: Trained, old: Trained, num_train: int, rule: ThresholdRule) -> Difference:
    """A paired test of the mean of the headline figures, on the rows that both have held out."""

    def rows(trained: Trained) -> np.ndarray:
        """Their positions among the training rows followed by the validation rows."""
        assert trained.held_out is not None
        positions = np.arange(len(trained.held_out.logits)) if trained.sample is None else trained.sample
        return positions + (0 if trained.out_of_fold else num_train)

    _, in_new, in_old = np.intersect1d(rows(new), rows(old), return_indices=True)
    if not (len(in_new) and new.held_out and old.held_out and old.held_out_rows):
        return Difference(0.0, None, 1.0)
    theirs = old.held_out.grouped(old.held_out_rows.groups).take(in_old)
    ours = Scores.of(new.held_out.logits[in_new], theirs.targets, theirs.mask)

    def resampled(trained: Trained, scores: Scores) -> np.ndarray:
        cuts = fitted_cuts(scores, rule, trained.data.splits.train.label_counts, trained.scorer.is_calibrated)
        values = resampled_headline(replace(scores, row_groups=theirs.row_groups), cuts, effort=2)
        return np.mean([values[key] for key in HEADLINE], axis=0)

    return normal_test(np.nan_to_num(resampled(new, ours) - resampled(old, theirs)), len(in_new))
