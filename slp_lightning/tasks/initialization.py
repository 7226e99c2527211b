"""A network before its training: its parts, its layers, and its first weights, new or an earlier model's."""

import logging
import math

import numpy as np
import torch

from slp_lightning.data.formats.rows import Rows
from slp_lightning.errors import InputError, some_of
from slp_lightning.inference.model import FinishedModel
from slp_lightning.losses import BCE, MultiLabelLoss
from slp_lightning.models.encoders import Encoder, FeatureEncoder, TfidfEncoder
from slp_lightning.models.heads import DirectHead, Head, SparseLinearHead
from slp_lightning.models.heads.layers import prior_log_odds
from slp_lightning.models.image_names import evidence_for
from slp_lightning.models.name_evidence import NameEvidence, read_meanings
from slp_lightning.models.network import Network
from slp_lightning.models.reranked import Reranked
from slp_lightning.preprocessing.inputs import cells_of
from slp_lightning.preprocessing.privacy import MIN_ROWS, keeps_rows, shared_categories
from slp_lightning.utils.class_paths import describe

log = logging.getLogger(__name__)

# These name the pretrained weights, which the earlier model's replace.
_SOURCE_ARGUMENTS = ("name", "weights")


def make_network(encoder: Encoder, head: Head, loss: MultiLabelLoss, names: NameEvidence | None) -> Network:
    """A network that has no layers yet. Parts that do not go together are refused."""
    head_name, has_own_loss = type(head).__name__, head.replaces_loss or isinstance(head, DirectHead)
    if has_own_loss and not loss.is_plain:
        raise InputError(
            f"{head_name} has an objective of its own, and would ignore the configured loss. "
            "Use its file in configs/methods, or pass --model.loss null."
        )
    if head.takes_tokens and not encoder.gives_tokens:
        raise InputError(
            f"{head_name} attends to tokens, but {type(encoder).__name__} gives one vector a "
            "row. Use a transformer with --model.encoder.pooling none, or another --model.head."
        )
    if (names := names and evidence_for(encoder, names)) and has_own_loss:
        log.info("%s has an objective of its own, so label names are not used.", head_name)
    return Network(encoder, head, None if has_own_loss else names)


def build_network(network: Network, train: Rows, init_from: str | None) -> None:
    """Create the layers, and fit the preprocessing to the training rows."""
    encoder, head, label_names = network.encoder, network.head, train.label_names
    if init_from:
        _start_from(init_from, network, train)
    else:
        encoder.limit_features(head.feature_limit(len(label_names)))
        encoder.setup(train.inputs)
        head.build(encoder.out_features, len(label_names))
        head.setup(train.targets)
    if train.kind == "text" and cells_of(train.inputs[0]) and not encoder.column_terms:  # type: ignore[index]
        raise InputError(
            f"{init_from or type(encoder).__name__} reads text alone. Drop --data.feature_columns, "
            "or train a new TfidfEncoder or TransformerEncoder."
        )
    if len(named := np.flatnonzero(train.is_new & (train.label_counts == 0))):
        # No row will train the head for a label that has only a name.
        head.silence(torch.from_numpy(named), -math.log(2 * len(train)))
    encoder.begin_training()
    if evidence := network.name_evidence:
        labels = read_meanings(evidence.descriptions, label_names, train.meanings)
        evidence.setup(encoder, train.inputs, labels, train.label_counts)  # type: ignore[arg-type]


@torch.no_grad()
def init_biases(head: Head, loss: MultiLabelLoss, train: Rows) -> None:
    """Initialise each label's bias where the loss has zero gradient. For BCE, that is its log-odds.

    A bias moves slowly, so the weights would otherwise have to carry the difference, at a cost to the
    ranking. Only a bias at its label's log-odds is moved: not a random one, nor one from an earlier model.
    """
    is_off = np.ones(len(train.label_names), dtype=bool)
    if type(loss.base) is BCE and loss.weighting is None and loss.perturbation is None:
        # The head took unknown targets for negatives. That suits a new label, whose rows were picked for it.
        is_off = ~train.is_new & (False if train.unknown is None else train.unknown.sum(axis=0) > 0)
    if not is_off.any():
        return
    log_odds = prior_log_odds(train.targets)
    for name, bias in head.named_parameters():
        is_by_label = name.endswith("bias") and bias.shape == log_odds.shape
        if not (is_by_label and bias.any()):
            continue
        moves = (bias == log_odds.to(bias)) & torch.as_tensor(is_off, device=bias.device)
        if moves.any():
            bias.copy_(loss.starting_logits().to(bias).where(moves, bias))


def _start_from(path: str, network: Network, train: Rows) -> None:
    """Build `network` from a finished model: its encoder and preprocessing, and what fits of its head."""
    earlier = FinishedModel.load(path)
    if isinstance(earlier.scorer, Reranked) and earlier.scorer.network:
        earlier.scorer = earlier.scorer.network
    if not isinstance(earlier.scorer, Network):
        raise InputError(
            f"{path} is an ensemble, or has no network. --model.init_from needs a single one. Drop it, and "
            "train on the old and new rows together."
        )
    old_columns, columns = (one.layout.get("feature_names") or [] for one in (earlier, train))
    if train.kind == earlier.scorer.kind == "text" and set(old_columns) != set(columns):
        raise InputError(
            f"{path} reads {some_of(old_columns) or 'no column'} beside its text, so the rows that it was "
            "trained on could not be kept out of the test rows. Give the same --data.feature_columns, or "
            "train without --model.init_from."
        )
    encoder, old_encoder = network.encoder, earlier.scorer.encoder
    old_encoder.end_training()
    mismatch = InputError(
        f"The encoder of {path} is {describe(old_encoder)}, which does not fit this run's "
        f"{describe(encoder)}. Use the same recipe and --model.encoder options as in the earlier run."
    )
    if type(encoder) is not type(old_encoder):
        raise mismatch
    for argument in _SOURCE_ARGUMENTS:
        if hasattr(encoder, argument) and getattr(encoder, argument) != getattr(old_encoder, argument):
            log.info("The encoder is %s, from %s.", getattr(old_encoder, argument), path)
            setattr(encoder, argument, getattr(old_encoder, argument))
    old_head, drops_rows = earlier.scorer.head, earlier.keeps_rows and not keeps_rows()
    if drops_rows:
        _forget_rows(earlier.scorer, earlier.label_counts, train, path)
    if isinstance(encoder, TfidfEncoder) and isinstance(old_encoder, TfidfEncoder):
        if not encoder.has_blocks_of(old_encoder):
            raise mismatch
        encoder.limit_features(network.head.feature_limit(len(train.label_names)))
        _grow_vocabulary(encoder, old_encoder, old_head, train, drops_rows)
    else:
        encoder.restore(old_encoder.assets())
    try:
        encoder.load_state_dict(old_encoder.state_dict())
    except RuntimeError as error:
        raise mismatch from error

    network.head.build(encoder.out_features, len(train.label_names))
    network.head.setup(train.targets)
    lost = sorted(set(earlier.label_names) - set(train.label_names))
    if 2 * len(lost) > len(earlier.label_names):
        old_rows = earlier.config["data"].get("train") or "the rows that it was trained on"
        log.warning(
            f"Starting from {path} drops {len(lost):,} of its {len(earlier.label_names):,} labels, which are "
            f"on no row here: {some_of(lost, 3)}. The new model cannot predict them, and its metrics leave "
            f"them out. To keep them, add the new rows to {old_rows}, and train on both."
        )
    if not _copy_head(old_head, earlier.label_names, network.head, train.label_names):
        log.warning(
            "Only the encoder comes from %s: its head does not fit this run's, which starts afresh.", path
        )
        return
    added = len(train.label_names) - (kept := len(earlier.label_names) - len(lost))
    log.info("Starting from %s: %d label(s) kept, %d added, %d removed.", path, kept, added, len(lost))


def _forget_rows(earlier: Network, label_counts: list[int], train: Rows, path: str) -> None:
    """Keep what a model with --keep_rows knows of single rows out of one without, or refuse."""
    encoder, is_stuck = earlier.encoder, isinstance(earlier.encoder, TfidfEncoder)
    if is_stuck and isinstance(earlier.head, SparseLinearHead):
        earlier.head.weight.data[:, torch.tensor(label_counts) < MIN_ROWS], is_stuck = 0, False
    elif isinstance(encoder, FeatureEncoder):
        shared = shared_categories(train.inputs)  # type: ignore[arg-type]
        is_stuck = any(
            {*own} - {*shared.get(name, ())} for name, own in encoder.assets()["categories"].items()
        )
    if is_stuck:
        raise InputError(
            f"{path} may hold words or categories of single rows, which this model would inherit. Allow that "
            "with --keep_rows true, or train without --model.init_from."
        )


def _grow_vocabulary(
    new: TfidfEncoder, old: TfidfEncoder, old_head: Head, train: Rows, drops_rows: bool
) -> None:
    """A new label needs its own words. Only a linear head can be rearranged for them, with weights of 0."""
    if not isinstance(old_head, SparseLinearHead):
        new.restore(old.assets())
        return
    new.setup(train.inputs)
    sources = torch.from_numpy(new.adopt_terms_of(old, only_own=drops_rows))
    old_head.weight.data = old_head.weight.data[sources] * (sources >= 0)[:, None]


def _copy_head(old: Head, old_names: list[str], new: Head, new_names: list[str]) -> bool:
    """Copy the weights, matching labels by name. False, and nothing copied, if the heads differ."""
    old_state, state = old.state_dict(), {key: value.clone() for key, value in new.state_dict().items()}
    if type(old) is not type(new) or old_state.keys() != state.keys():
        return False
    if old_names != new_names and not new.label_axes:
        return False
    old_position = {name: position for position, name in enumerate(old_names)}
    targets = torch.tensor([p for p, name in enumerate(new_names) if name in old_position], dtype=torch.long)
    sources = torch.tensor([old_position[new_names[position]] for position in targets], dtype=torch.long)
    for key, value in old_state.items():
        if (axis := new.label_axes.get(key)) is not None:
            value = value.index_select(axis, sources)
            if value.shape != state[key].index_select(axis, targets).shape:
                return False
            state[key].index_copy_(axis, targets, value)
        elif value.shape == state[key].shape:
            state[key] = value
        else:
            return False
    new.load_state_dict(state)
    return True
