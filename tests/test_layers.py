"""Includes run one way: down the table of layers in docs/architecture.md."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def layers():
    """Each folder's row, counted from the top."""
    section = (ROOT / "docs/architecture.md").read_text().split("## Layers")[1].split("\n## ")[0]
    rows = [line.split("|")[1] for line in section.splitlines() if line.startswith("| `")]
    return {folder: row for row, cell in enumerate(rows) for folder in re.findall("`(.+?)`", cell)}


def includes():
    """Yields each C++ file of a layer's top folder with each of our headers that it names."""
    for top in {folder.split("/")[0] for folder in layers()}:
        for path in (ROOT / top).rglob("*"):
            if path.suffix in (".h", ".cpp"):
                for header in re.findall('^#include "(.+)"', path.read_text(), re.MULTILINE):
                    if (ROOT / header).exists():
                        yield path.relative_to(ROOT).as_posix(), header


def test_a_folder_includes_only_those_below_it():
    rows = layers()

    def folder_of(file):
        folders = [folder for folder in rows if file.startswith(folder)]
        assert folders, f"{file} is in no layer"
        return folders[0]

    def may_include(user, used):
        both_backends = user.startswith("backends/") and used.startswith("backends/")
        return user == used or (rows[user] < rows[used] and not both_backends)

    pairs = list(includes())
    assert pairs
    assert [pair for pair in pairs if not may_include(*map(folder_of, pair))] == []
