"""`--time_budget`: trying slower additions to a recipe, and keeping those that gain on held-out rows."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from slp_lightning.data.module import Splits
from slp_lightning.deadline import OutOfTimeError, within
from slp_lightning.errors import InputError
from slp_lightning.evaluation.intervals import HEADLINE
from slp_lightning.evaluation.scores import Scores
from slp_lightning.evaluation.thresholds import ThresholdRule
from slp_lightning.runs.additions import Addition, State, additions
from slp_lightning.runs.auto import Setup
from slp_lightning.runs.factories import train_configured
from slp_lightning.runs.layers import Layer
from slp_lightning.runs.parsing import RunParser
from slp_lightning.runs.reranking import headline
from slp_lightning.runs.trainers import make_trainer
from slp_lightning.runs.training import Trained

log = logging.getLogger(__name__)

# In the mean of the three figures. Less than this is not worth a slower model.
_LEAST_GAIN = 0.001
_NAME_WIDTH = 29


@dataclass(frozen=True)
class Candidate:
    """A recipe, with the user's settings over it, and what came of it. The times are as in a `Plan`."""

    layers: list[Layer]
    parser: RunParser
    trained: Trained
    seconds: float
    cached_seconds: float = 0.0
    test_seconds: float = 0.0


def train_within_budget(
    setup: Setup, splits: Splits, keep: Callable[[RunParser, Trained], None] | None = None
) -> tuple[RunParser, Trained]:
    """The best recipe that can be trained in the time, with the leaderboard among its notes.

    Args:
        keep: Is given each best candidate so far, so that a run that is stopped still leaves a model.
    """
    assert setup.choice is not None and setup.end is not None
    if make_trainer(setup.parser, None, []).world_size > 1:
        raise InputError(
            "--time_budget needs one process, since each would measure its own times and choose differently. "
            "Choose on one device, and run the resulting config.yaml on several."
        )
    started, rule = time.monotonic(), setup.parser.make("thresholds")
    trained = train_configured(setup.parser, splits)
    best = Candidate(setup.choice.layers, setup.parser, trained, time.monotonic() - started)
    if not trained.held_out:
        log.warning("--time_budget has no effect: there are no held-out rows on which to choose.")
        return best.parser, trained
    keep = keep or (lambda parser, trained: None)
    keep(best.parser, trained)
    titles = "".join(f"{name:>9}" for name in [*HEADLINE.values(), "minutes"])
    lines = [f"{'Held-out rows (%)':<{_NAME_WIDTH}}{titles}", _line("the quick recipe", best, rule, "kept")]
    for name, addition in additions(splits, bool(setup.parser.config.model)).items():
        tried = _attempt(name, addition, best, splits, setup.end, setup.over)
        if isinstance(tried, str):
            lines.append(f"{'+ ' + name:<{_NAME_WIDTH}}{tried}")
            continue
        gain = _gain(tried.trained, best.trained, len(splits.train), rule)
        verdict = f"{'kept' if gain > _LEAST_GAIN else 'left out'}: {100 * gain:+z.1f} on the same rows"
        lines.append(_line(f"+ {name}", tried, rule, verdict))
        log.info("With %s: %s.", name, verdict)
        if gain > _LEAST_GAIN:
            best = tried
            keep(best.parser, best.trained)
    return best.parser, replace(best.trained, notes=[*best.trained.notes, "\n".join(lines)])


def _line(name: str, candidate: Candidate, rule: ThresholdRule, verdict: str) -> str:
    numbers = [*(100 * value for value in _figures(candidate.trained, rule).values()), candidate.seconds / 60]
    return f"{name:<{_NAME_WIDTH}}{''.join(f'{number:9.1f}' for number in numbers)}  {verdict}"


def _attempt(
    name: str,
    addition: Addition,
    best: Candidate,
    splits: Splits,
    end: float,
    parse: Callable[[list[Layer]], RunParser],
) -> Candidate | str:
    """The trained candidate, or why there is none."""
    seconds, end = max(best.seconds - best.cached_seconds, best.seconds / 10), end - best.test_seconds
    if end - time.monotonic() < seconds:
        return "not tried: no time was left"
    device, config = best.trained.trainer.strategy.root_device, best.parser.full_config()
    try:
        plan = addition(State(best.layers, config, seconds, end - time.monotonic(), splits, device))
        if isinstance(plan, str):
            return f"not tried: {plan}"
        started = time.monotonic()
        if started + plan.seconds + plan.test_seconds > end:
            return f"not tried: it would take about {(plan.seconds + plan.test_seconds) / 60:.1f} min"
        if (parser := parse(plan.layers)).full_config() == config:
            return "not tried: your own options settle it"
        log.info("Trying %s, for about %.1f min.", name, plan.seconds / 60)
        with within(end - started - plan.test_seconds):
            trained = train_configured(parser, splits)
    except OutOfTimeError:
        return "stopped: the time ran out"
    except (InputError, MemoryError, torch.OutOfMemoryError) as error:
        log.warning("Cannot add %s: %s", name, error)
        return f"failed: {str(error).splitlines()[0] if str(error) else 'out of memory'}"
    return Candidate(
        plan.layers,
        parser,
        trained,
        time.monotonic() - started,
        plan.cached_seconds,
        plan.test_seconds or best.test_seconds,
    )


def _figures(trained: Trained, rule: ThresholdRule, scores: Scores | None = None) -> dict[str, float]:
    scores = scores or trained.held_out
    assert scores is not None
    return headline(scores, rule, trained.data.splits.train.label_counts, trained.scorer.is_calibrated)


def _gain(new: Trained, old: Trained, num_train: int, rule: ThresholdRule) -> float:
    """In the mean of the headline figures, on the rows that both have held out."""

    def rows(trained: Trained) -> np.ndarray:
        """Their positions among the training rows followed by the validation rows."""
        assert trained.held_out is not None
        positions = np.arange(len(trained.held_out.logits)) if trained.sample is None else trained.sample
        return positions + (0 if trained.out_of_fold else num_train)

    _, in_new, in_old = np.intersect1d(rows(new), rows(old), return_indices=True)
    if not (len(in_new) and new.held_out and old.held_out):
        return 0.0
    theirs = old.held_out.take(in_old)
    ours = Scores.of(new.held_out.logits[in_new], theirs.targets, theirs.mask)
    return (sum(_figures(new, rule, ours).values()) - sum(_figures(old, rule, theirs).values())) / len(
        HEADLINE
    )
