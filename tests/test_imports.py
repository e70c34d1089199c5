"""The package's modules depend on each other in one direction."""

import ast
import graphlib
from pathlib import Path

import torch_glow

ROOT = Path(torch_glow.__file__).parent


def name_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


def imports_of(path, modules):
    """Those inside functions too. `from package import module` counts as the module alone."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield whole if whole in modules else node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_module_imports_itself_through_others():
    paths = {name_of(path): path for path in ROOT.rglob("*.py")}
    modules = {*paths, "torch_glow._native"}
    graph = {name: modules.intersection(imports_of(path, modules)) for name, path in paths.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("torch_glow._settings") < order.index("torch_glow._lower")
