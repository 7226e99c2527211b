"""Whether `auto` should let an image model read its labels' names."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from yaml import YAMLError

from slp_lightning.checkpoints import read_checkpoint
from slp_lightning.data.formats import Rows
from slp_lightning.models.encoders.image_text import is_image_text_model
from slp_lightning.models.name_matches import name_words
from slp_lightning.runs.layers import Config, flatten, merge, parse_yaml

_WORD = re.compile(r"(?=.*[aeiouy])(?!.*[^aeiouy]{6})[a-z]{3,}")


def are_words(names: Sequence[str]) -> bool:
    """Whether most names have a word in Latin letters that tells them from most of the others.

    >>> are_words(["cat", "TrafficLight", "tv"]), are_words(["class_1", "class_2"])
    (True, False)
    """
    words = [set(filter(_WORD.fullmatch, name_words(name))) for name in names]
    users = Counter(word for own in words for word in own)
    telling = [any(users[word] <= max(len(names) / 2, 1) for word in own) for own in words]
    return 2 * sum(telling) >= len(names)


def should_read_names(
    train: Rows, config: Config, options: Sequence[str], can_fine_tune: bool = False
) -> bool:
    """What the user has said of the model comes first, and then what the labels are called.

    Args:
        can_fine_tune: The images and the hardware suit that, so only a label with no rows needs names.
    """
    if train.kind != "image":
        return False
    model = _model_settings(config, options)
    encoder = model.get("encoder") or {}
    if model.get("init_from"):
        scorer = read_checkpoint(Path(model["init_from"]).expanduser(), "model")["scorer"]
        encoder = (scorer.get("network") or scorer).get("encoder") or {"class_path": ""}
    if "class_path" in encoder:
        return str(encoder["class_path"]).endswith("ImageTextEncoder")
    if "name" in encoder:
        return is_image_text_model(str(encoder["name"]))
    if "name_evidence" in model:
        return bool(model["name_evidence"])
    if encoder.keys() - {"grid"}:
        return False
    described = [
        f"{name} {' '.join([said.description, *said.synonyms])}" for name, said in train.meanings.items()
    ]
    others = [name for name in train.label_names if name not in train.meanings]
    has_only_a_name = train.is_new & (train.label_counts == 0)
    return bool(has_only_a_name.any()) or (not can_fine_tune and are_words(described + others))


def _model_settings(config: Config, options: Sequence[str]) -> Config:
    """The parts of the model that the choice depends on. They cannot be parsed until there is a recipe."""
    model = config.get("model") or {}
    for option, following in zip(options, [*options[1:], ""], strict=False):
        key, is_joined, value = option.removeprefix("--").partition("=")
        if option.startswith("--") and re.match(
            r"model\.(init_args\.)?(encoder|name_evidence|init_from)", key
        ):
            model = merge(model, flatten({key: _parsed(key, value if is_joined else following)})["model"])
    return model


def _parsed(key: str, value: str) -> object:
    is_part = key.endswith(("encoder", "name_evidence"))
    if value == "null" or (is_part and value.startswith("{")):
        with suppress(YAMLError):
            return parse_yaml(value)
    return {"class_path": value} if is_part else value
