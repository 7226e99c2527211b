"""Layering config files into one config. It needs no torch, so a mistyped file is refused at once.

jsonargparse can merge files too, but it carries the arguments of one class over to the next, so a recipe's
loss would leak into a method's.
"""

import re
from collections.abc import Iterable
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import yaml

from slp_lightning.errors import InputError, did_you_mean
from slp_lightning.utils.class_paths import update_class_paths
from slp_lightning.utils.files import protect
from slp_lightning.utils.options import split_options

Config: TypeAlias = dict[str, Any]
Layer: TypeAlias = Config | str | Path

PRESET_DEFAULTS: Config = {
    "mu": None,
    "focal_scale": 1.0,
    "class_balanced_scale": 1.0,
    "kappa": 0.05,
    "neg_scale": 2.0,
    "delta_eps": 3.0,
    "v": 3,
    "sampler": None,
    "dela": {"beta": 1.0, "latent_size": 50, "dropout": 0.0, "gate_lr_factor": 1.0},
}
_REFERENCE = re.compile(r"\$\{(?:fit\.)?preset\.([\w.]+)\}")
_OPAQUE = "dict_kwargs"
# The options whose class decides how the others are parsed.
_CLASS_OPTIONS = ("data", "model", "encoder", "name_evidence", "thresholds")


def layer(layers: Iterable[Layer], preset_options: Config | None = None) -> Config:
    """Merge files and dicts, the later over the earlier, and fill in the `${preset.NAME}` references.

    Args:
        preset_options: Preset values from the command line, by dotted name. Each must be referred to.
    """
    config: Config = {"preset": deepcopy(PRESET_DEFAULTS)}
    for source in layers:
        for part in [source] if isinstance(source, dict) else _read_with_bases(find_config(source), ()):
            config = merge(config, flatten(part))
    config = merge(config, flatten({"preset": preset_options or {}}))

    used: set[str] = set()
    config = _fill_references(config, config["preset"], used)
    for name in preset_options or {}:
        if not any(f"{name}.".startswith(f"{known}.") or known.startswith(f"{name}.") for known in used):
            raise InputError(
                f"--preset.{name} would have no effect: no config refers to ${{preset.{name}}}."
                f"{did_you_mean(name, used)} Add a method file that does, or set the option under --model."
            )
    for name in config["preset"].keys() - PRESET_DEFAULTS.keys() - used:
        if hint := did_you_mean(name, PRESET_DEFAULTS):
            raise InputError(f"The preset has {name!r}, which nothing refers to.{hint}")
    # Their references are filled in now, so layering this config again would take them for misspellings.
    for name in (config["preset"].keys() - PRESET_DEFAULTS.keys()) & used:
        del config["preset"][name]
    return config


def preview(config: Config, options: Iterable[str]) -> Config:
    """The config with the options over it, unchecked, for the choices that come before there is a parser."""
    for name, text, _ in split_options(options):
        value = parse_value(text)
        is_class = name.rpartition(".")[2] in _CLASS_OPTIONS and isinstance(value, str)
        config = merge(config, flatten({name: {"class_path": value} if is_class else value}))
    return config


def shipped_configs() -> Path:
    """The folder of the configs that come with the package, installed or in a checkout."""
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def find_config(name: str | Path, beside: Path = Path()) -> Path:
    """The file at that path, or else the shipped one, for a path such as `configs/demo.yaml`."""
    shipped = shipped_configs()
    for path in (beside / Path(name).expanduser(), shipped.parent / name):
        if path.is_file():
            return path
    known = [path.relative_to(shipped.parent).as_posix() for path in shipped.rglob("[!_]*.yaml")]
    raise InputError(f"There is no config file {name}.{did_you_mean(str(name), known)}")


def read_yaml(path: Path) -> Config:
    # A run's own config is the run's to write again.
    protect(None if path.name == "config.yaml" and path.with_name("run.json").is_file() else path)
    try:
        content = deepcopy(_parse_once(path.read_bytes()))
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict | None):
        raise InputError(
            f"{path} is not a config: it should hold lines such as `trainer: {{max_epochs: 5}}`."
        )
    update_class_paths(content)
    return content or {}


@lru_cache
def _parse_once(text: bytes) -> Any:
    """An experiment layers the same few files for each of its hundreds of runs."""
    return yaml.load(text, _Loader)


class _Loader(yaml.SafeLoader):
    """Reads 1e-3 as a number, as YAML 1.2 does."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def parse_value(text: str) -> Any:
    """An option's value as YAML, or as the text that it is."""
    if re.fullmatch(r"[^\w\[{'\"]+", text):
        # A separator, such as | or #, which YAML takes for its own.
        return text
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError):
        return text


def _read_with_bases(path: Path, children: tuple[Path, ...]) -> list[Config]:
    if path.resolve() in children:
        raise InputError(f"{path} extends itself. Remove it from the `extends` of {children[-1]}.")
    content = read_yaml(path)
    bases = content.pop("extends", [])
    parts = []
    for base in [bases] if isinstance(bases, str) else bases:
        parts += _read_with_bases(find_config(base, path.parent), (*children, path.resolve()))
    return [*parts, content]


def flatten(node: Any) -> Any:
    """One spelling for merging: dotted keys are nested, and `init_args` stand beside their `class_path`."""
    if isinstance(node, list):
        return [flatten(item) for item in node]
    if not isinstance(node, dict):
        return node
    flat: Config = {}
    for key, value in node.items():
        first, dot, rest = str(key).partition(".")
        value = value if key == _OPAQUE else flatten({rest: value} if dot else value)
        is_arguments = first == "init_args" and isinstance(value, dict | None)
        flat = merge(flat, (value or {}) if is_arguments else {first: value}, appending=False)
    return flat


def merge(earlier: Config, later: Config, appending: bool = True) -> Config:
    """Merge two flattened configs, key by key. `key+` appends to a list."""
    merged = dict(earlier)
    for key, value in later.items():
        old = merged.get(key)
        if appending and key.endswith("+"):
            merged[key[:-1]] = [*as_list(merged.get(key[:-1])), *as_list(value)]
        elif isinstance(value, dict):
            # A class may be given by its name alone.
            if isinstance(old, str) and old.replace(".", "").isidentifier():
                old = {"class_path": old}
            kept = old if isinstance(old, dict) and not _replaces(key, old, value) else {}
            merged[key] = merge(kept, value, appending)
        else:
            merged[key] = value
    return merged


def _replaces(key: str, old: Config, new: Config) -> bool:
    if "class_path" not in new or "class_path" not in old:
        return False
    return key == "loss" or class_name(old) != class_name(new)


def class_name(block: Config) -> str:
    return str(block["class_path"]).rpartition(".")[2]


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def nest(node: Any) -> Any:
    """jsonargparse's spelling, with each class's arguments under `init_args`."""
    if isinstance(node, list):
        return [nest(item) for item in node]
    if not isinstance(node, dict):
        return node
    nested = {key: value if key == _OPAQUE else nest(value) for key, value in node.items()}
    if "class_path" not in nested:
        return nested
    outer = {key: nested.pop(key) for key in ("class_path", _OPAQUE) if key in nested}
    return {**outer, "init_args": nested} if nested else outer


def _fill_references(node: Any, preset: Config, used: set[str]) -> Any:
    if isinstance(node, dict):
        return {key: _fill_references(value, preset, used) for key, value in node.items()}
    if isinstance(node, list):
        return [_fill_references(item, preset, used) for item in node]
    if not (isinstance(node, str) and (reference := _REFERENCE.fullmatch(node))):
        return node
    used.add(reference[1])
    value: Any = preset
    for name in reference[1].split("."):
        if not isinstance(value, dict) or name not in value:
            raise InputError(
                f"A config refers to {node}, which no `preset:` sets.{did_you_mean(name, preset)}"
            )
        value = value[name]
    return deepcopy(value)
