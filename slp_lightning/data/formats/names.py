"""How people name columns and labels."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

from slp_lightning.preprocessing.cells import CACHED_NAMES, loose_name

# Labels as Stack Exchange and Annif write them: <a><b>, or <a> <b>.
TAG_LIST = re.compile(r"(?:<[^<>]++>\s*+)++")
_URIS = re.compile(r"(?:(?:<\w++:[^<>\s]++>|https?://[^<>\s|,;]++)\s*+)++")


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# Loose names that give a column's role away.
TEXT_NAMES = word_set(
    "text texts body content message comment review tweet sentence description abstract document summary "
    "title subject question headline caption post utterance narrative plot synopsis overview feedback input "
    "texte texto testo tekst nachricht beschreibung 文本 内容"
)
IMAGE_NAMES = word_set("image images img photo picture path file filename filepath bild 图片")
LABEL_NAMES = word_set(
    "label labels tag tags category categories class classes topic topics genre genres target targets "
    "emotion emotions intent intents keywords sentiment cats y kategorie kategorien schlagworte étiquettes "
    "catégories etiquetas categorías 标签"
)
ID_NAMES = word_set("id uid uuid guid identifier")
# Columns and keys that say whether the label beside them applies. Some may also mean something else.
SURE_ANSWER_NAMES = word_set("confidence present ispresent presence applies applicable selected checked")
# Where an item has one row, these may as well say that somebody has looked at it.
REVIEW_NAMES = word_set("selected checked")
ANSWER_NAMES = SURE_ANSWER_NAMES | word_set(
    "answer value score probability vote verdict decision judgement judgment accepted correct relevant target"
)
GROUND_TRUTH = "(ground truth)"
"""The column that is added to annotations, to mark those that need no votes."""
# Pillow cannot read the last two, but they are photos: better refused by name than passed over.
IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif",
    ".jp2", ".heic", ".heif",
)  # fmt: skip


def lookalikes(names: Iterable[str]) -> list[list[str]]:
    """Sets of names that differ only in case, spacing, character width or a full stop.

    >>> lookalikes(["Bug", "ui", "bug."])
    [['Bug', 'bug.']]
    """
    spellings = defaultdict(list)
    for name in names:
        spellings[loose_name(name).rstrip(".")].append(name)
    return [same for same in spellings.values() if len(same) > 1]


def name_words(name: str) -> list[str]:
    """The words of a column's name, in lower case.

    >>> name_words("ticketID (old)")
    ['ticket', 'id', 'old']
    """
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


@lru_cache(maxsize=CACHED_NAMES)
def is_role_name(name: str) -> bool:
    """Whether a cell reads like the name of a text, image, label or id column."""
    words = name_words(name)
    return 0 < len(words) <= 2 and any(
        words[-1] in names for names in (TEXT_NAMES, IMAGE_NAMES, LABEL_NAMES, ID_NAMES)
    )


def is_called(column: str, names: frozenset[str]) -> bool:
    """Whether a column's name is one of these, or ends in one, as `review_text` does."""
    return loose_name(column) in names or bool(set(name_words(column)[-1:]) & (names - {"y"}))


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def are_numbered(columns: Iterable[str]) -> bool:
    """Whether names differ only in a final number, as `tag1` and `tag2` do."""
    return len({re.sub(r"\d+$", "", loose_name(column)) for column in columns}) == 1


def character(setting: str) -> str:
    """The separator that an option means, as some are awkward to type."""
    spelt = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}
    return (spelt | {"newline": "\n", "\\n": "\n"}).get(setting.lower(), setting)


def is_uri_list(text: str) -> bool:
    return _URIS.fullmatch(text) is not None
