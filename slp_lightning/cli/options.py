"""Running a command, whose options are the parameters of its function, with the docstring as their help.

Parameters before the `*` are positional. A `bool` is a flag, and a `Sequence[str]` may be repeated. A
dataclass gives an option for each field: `--data.*` if it is called `data`, to which `data_x` adds one.
Three names are no options: `command` gets the command's name, `options` the words that the function does not
declare, and `overrides` the dotted options among those as a config layer. The flags in `_SHARED_FLAGS`
hold for all that a command does, so its function does not declare them.
"""

import inspect
import re
from argparse import SUPPRESS, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import docstring_parser
from jsonargparse import ArgumentParser, DefaultHelpFormatter, set_parsing_settings

from slp_lightning.errors import InputError
from slp_lightning.runs.config import parse_value
from slp_lightning.utils.class_paths import trusting
from slp_lightning.utils.files import guarding
from slp_lightning.utils.options import (
    PARSER_SETTINGS,
    Option,
    instantiating,
    parsing,
    split_options,
    wants_help,
)

_PATHS = (Path, Path | None)
# Each one's help, and the commands that have no use for it.
_SHARED_FLAGS = {
    "overwrite": ("Replace an output that exists already, unless it is an input.", ("inspect", "serve")),
    "trust_checkpoint": (
        "Let a checkpoint run code from outside this package.",
        ("inspect", "longtail", "thresholds"),
    ),
}


class _Help(RawDescriptionHelpFormatter, DefaultHelpFormatter):
    """Keeps a description's lines, and gives an option's default but not its Python type."""

    def _get_help_string(self, action: Any) -> str:
        has_default = action.default and action.default != SUPPRESS
        return f"{action.help} Default: {action.default}." if has_default else action.help


def run_command(command: str, function: Callable[..., int | None], args: Sequence[str]) -> int:
    """Call the function with what the arguments say, and return the exit status."""
    parameters = inspect.signature(function, eval_str=True).parameters
    # Reading the docstrings of fields is slow, and only the help needs them.
    set_parsing_settings(docstring_parse_attribute_docstrings=wants_help(args))
    parser = _parser_of(command, function)

    own, others = [], []
    for option in split_options(args):
        if (words := _own_words(option, parser)) is not None:
            own += words
        elif "options" in parameters or ("overrides" in parameters and "." in option.name):
            others.append(option)
        else:
            own += option.words  # For the parser to refuse.
    with parsing(parser):
        parsed = parser.parse_args(own)
    given = {name: parsed.pop(_dotted(name)) for name in parameters if _dotted(name) != name}
    with instantiating(command):
        given |= vars(parser.instantiate(parsed)) | {"command": command}
    given["options"] = [word for option in others for word in option.words]
    given["overrides"] = {option.name: parse_value(option.value) for option in others}
    for name, parameter in parameters.items():
        # As an unset shell variable leaves it. A path would then mean the working folder.
        if given.get(name) == "":
            spelled = f"--{_dotted(name)}" if parameter.kind == parameter.KEYWORD_ONLY else name.upper()
            raise InputError(f"{spelled} is empty. Give it a value; the working folder is `.`.")
        if parameter.annotation in _PATHS and given[name] is not None:
            given[name] = Path(given[name]).expanduser()
        elif name != "data" and is_dataclass(cls := parameter.annotation):
            given[name] = cls(**{one.name: given[one.name] for one in fields(cls)})  # type: ignore[operator]
    with guarding(given.get("overwrite", False)), trusting(given.get("trust_checkpoint", False)):
        return function(**{name: given[name] for name in parameters}) or 0


def _dotted(name: str) -> str:
    return re.sub("^data_", "data.", name)


def _declared(function: Any) -> Iterator[tuple[inspect.Parameter, str | None]]:
    """The parameters that are options, each with its help."""
    described = docstring_parser.parse(inspect.getdoc(function) or "")
    helps = {one.arg_name: one.description for one in described.params}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if name != "data" and is_dataclass(parameter.annotation):
            yield from _declared(parameter.annotation)
        elif name not in ("command", "options", "overrides"):
            yield parameter, helps.get(name)


def _parser_of(command: str, function: Any) -> ArgumentParser:
    declared = list(_declared(function))
    positional = [one.name for one, _ in declared if one.kind != one.KEYWORD_ONLY]
    parser = ArgumentParser(
        prog=f"slp-lightning {command}",
        usage=" ".join(["%(prog)s", *map(str.upper, positional), "[OPTIONS]"]),
        description=(inspect.getdoc(function) or "").partition("\n\nArgs:")[0],
        formatter_class=_Help,
        **PARSER_SETTINGS,
    )
    for parameter, text in declared:
        name, hint = parameter.name, parameter.annotation
        settings: dict[str, Any] = {"help": text}
        if name == "data":
            parser.add_class_arguments(hint, name, **settings)
            continue
        if hint is bool:
            settings["action"] = "store_true"
        elif hint == Sequence[str]:
            settings |= {"action": "extend", "nargs": "+"}
        elif inspect.isabstract(hint):
            # Only for a union does the parser's complaint name the base class, whose subclasses we suggest.
            settings["type"] = hint | None
        else:
            # A text is never read as YAML, in which "null" or "#1" would be no value at all.
            settings["type"] = str if hint in (*_PATHS, str | None) else hint
        if parameter.default is not parameter.empty:
            settings["default"] = list(parameter.default) if hint == Sequence[str] else parameter.default
        elif name not in positional:
            settings["required"] = True
        short = ["-c"] if name == "config" else []
        parser.add_argument(*short, name if name in positional else f"--{_dotted(name)}", **settings)
    for name, (text, without) in _SHARED_FLAGS.items():
        if command not in without:
            parser.add_argument(f"--{name}", action="store_true", help=text)
    return parser


def _own_words(option: Option, parser: ArgumentParser) -> list[str] | None:
    """The option as the parser spells it, or None if it is not the command's own.

    The prefix `data.` may be added or left out, so that options copied from a `fit` command work too.
    """
    # A bare --data names a DataModule, which only LightningCLI knows.
    known, (first, *values) = parser._option_string_actions.keys() - {"--data"}, option.words
    if not option.name or f"-{option.name}" in known:
        return option.words
    if option.name == "data.train" and any(action.dest == "path" for action in parser._actions):
        return values or [option.value]
    for name in (option.name, f"data.{option.name}", option.name.removeprefix("data.")):
        # An option that names a class takes the class's arguments too.
        if f"--{name}" in known or f"--{name.partition('.')[0]}.help" in known:
            return [first.replace(option.name, name, 1), *values]
    return None
