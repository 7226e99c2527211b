"""The lower layers know nothing of Lightning or of each other."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "slp_lightning"
FOR_EVERYONE = {"digests", "errors", "images", "inputs", "limits", "storage", "tensors"}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", ["losses", "models", "evaluation", "data.formats"])
def test_a_lower_layer_stands_alone(layer):
    allowed = tuple(f"slp_lightning.{name}" for name in [layer, *FOR_EVERYONE])
    for path in PACKAGE.joinpath(*layer.split(".")).rglob("*.py"):
        for name in imports_of(path):
            assert name.partition(".")[0] != "lightning", path
            assert not name.startswith("slp_lightning") or name.startswith(allowed), f"{path} imports {name}"
