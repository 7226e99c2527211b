"""The manual's pages, taken apart."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks_of(page):
    """The language and the content of each fenced block."""
    return _BLOCK.findall(page.read_text(encoding="utf-8"))


def prose_of(page):
    return _BLOCK.sub("", page.read_text(encoding="utf-8"))


def table_under(page, heading):
    """The rows of a section's table. Each cell is the list of what it has in backticks."""
    section = prose_of(page).partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")][2:]
    return [[re.findall("`(.+?)`", cell) for cell in line.strip("|").split("|")] for line in lines]
