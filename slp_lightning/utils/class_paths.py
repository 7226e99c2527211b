"""Classes as stored files name them: describing an object in builtins, and making it again from that."""

import importlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any, TypeVar

import numpy as np

from slp_lightning.errors import InputError

Part = TypeVar("Part")
is_trusted: ContextVar[bool] = ContextVar("is_trusted", default=False)

# Where the classes that stored files name are today, within this package.
MOVED = {
    "models.name_matches.NameMatcher": "preprocessing.label_names.NameMatcher",
    "models.term_blocks.TermBlocks": "preprocessing.tfidf.TermBlocks",
    "models.tokens.Tokens": "preprocessing.words.Tokens",
    "reranking.newcomers.Newcomers": "reranking.new_labels.NewLabelModel",
    "reranking.newcomers.Sketches": "reranking.new_labels.Prototypes",
    "reranking.reranker.Reranker": "reranking.stage.Reranker",
    "reranking.sources.centroids.Centroids": "reranking.sources.similarity.Centroids",
    "reranking.sources.cooccurrence.Cooccurrence": "reranking.sources.labels.Cooccurrence",
    "reranking.sources.cues.Cues": "reranking.sources.words.Cues",
    "reranking.sources.linear.Linear": "reranking.sources.similarity.Linear",
    "reranking.sources.logits.Logits": "reranking.sources.labels.Logits",
    "reranking.sources.names.Names": "reranking.sources.words.Names",
    "reranking.sources.neighbours.Neighbours": "reranking.sources.similarity.Neighbours",
    "reranking.terms.Terms": "preprocessing.tfidf.Terms",
    "reranking.terms.Vocabulary": "preprocessing.tfidf.Vocabulary",
    "runtime.feeds.ColumnFeed": "runtime.scorers.ColumnFeed",
    "runtime.feeds.PixelFeed": "runtime.scorers.PixelFeed",
    "runtime.feeds.TermFeed": "runtime.scorers.TermFeed",
    "runtime.feeds.TokenFeed": "runtime.scorers.TokenFeed",
}
# Today's names of the attributes that stored files name otherwise.
RENAMED = {"newcomers": "new_labels", "sketches": "prototypes"}


def current_state(stored: dict[str, Any]) -> dict[str, Any]:
    """A stored object's attributes, under today's names."""
    return {RENAMED.get(name, name): value for name, value in stored.items()}


def current_path(stored: str) -> str:
    """Today's path, within this package, of a class that a stored file names."""
    return MOVED.get(stored, stored)


def update_class_paths(stored: Any) -> None:
    """Replace each `class_path` in a stored config or description with today's, in place."""
    if isinstance(stored, dict):
        package, _, path = str(stored.get("class_path")).partition(".")
        if package == "slp_lightning":
            stored["class_path"] = f"{package}.{current_path(path)}"
        stored = list(stored.values())
    for item in stored if isinstance(stored, list) else ():
        if isinstance(item, dict | list):
            update_class_paths(item)


def describe(part: object) -> dict[str, Any]:
    """The class of a part and its constructor's arguments, read from the attributes of the same names."""
    cls = type(part)
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if missing := [name for name in names if not hasattr(part, name)]:
        raise InputError(
            f"{cls.__name__} cannot be saved, since it does not keep its argument {missing[0]!r}. Add "
            f"`self.{missing[0]} = {missing[0]}` to its constructor."
        )
    arguments = {name: builtin(getattr(part, name)) for name in names}
    return {"class_path": public_path(cls), "init_args": arguments}


def builtin(value: Any) -> Any:
    """Paths and NumPy's values as Python's own, the only ones that a checkpoint is loaded with."""
    if isinstance(value, list | tuple):
        items = [builtin(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return str(value) if isinstance(value, PurePath) else value


def public_path(cls: type) -> str:
    """The path through the package that exports the class, so that checkpoints outlive a move of its file."""
    package = cls.__module__.rpartition(".")[0]
    exported = package and getattr(importlib.import_module(package), cls.__name__, None) is cls
    return f"{package if exported else cls.__module__}.{cls.__name__}"


@contextmanager
def trusting(trust_checkpoint: bool) -> Iterator[None]:
    """Within the block, let checkpoints name any class, if this is true or was true already."""
    token = is_trusted.set(trust_checkpoint or is_trusted.get())
    try:
        yield
    finally:
        is_trusted.reset(token)


def recreate(description: dict[str, Any], base: type[Part]) -> Part:
    """An unbuilt part from its description."""
    return import_class(description["class_path"], base)(**description["init_args"])


def import_class(class_path: str, *bases: type) -> Any:
    """The class that a checkpoint names. Every class that one can have built comes through here.

    Unless it is trusted, the class must be of a kind in `bases`, and no module is imported for it but ours.
    """
    module, _, name = class_path.rpartition(".")
    try:
        if is_trusted.get() or module.partition(".")[0] == "slp_lightning":
            found = getattr(importlib.import_module(module), name)
        else:
            # Not `getattr`, by which some modules import others.
            found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"The checkpoint needs {class_path}, which cannot be imported ({error}). Install it, or add its "
            "folder to PYTHONPATH."
        ) from error
    if not (is_trusted.get() or (isinstance(found, type) and issubclass(found, bases))):
        raise InputError(
            f"The checkpoint would run {class_path}, which is not one of slp_lightning's parts. If you trust "
            "its source, pass --trust_checkpoint (in Python, trust_checkpoint=True)."
        )
    return found
