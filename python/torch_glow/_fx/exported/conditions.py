"""What export kept of the model's branches on sizes, beyond each size's own range."""

import ast
import inspect
import marshal
import math
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

_PREFIX = "Guard failed: "
_NAMES = {**SYMPY_INTERP, "math": math, "inf": math.inf}


class Conditions:
    """A function of the flat inputs. Its messages quote its tests, and so stand for its source."""

    def __init__(self, code: types.CodeType | bytes, python: str | None = None) -> None:
        # Pickles without a format have the function's bytecode.
        if isinstance(code, bytes) and python != sys.implementation.cache_tag:
            raise RuntimeError(f"This lowered module was pickled by another Python, {python}")
        function = marshal.loads(code) if isinstance(code, bytes) else code
        self.check = types.FunctionType(function, dict(_NAMES))
        texts = [item for item in function.co_consts if isinstance(item, str)]
        self.tests = [text.removeprefix(_PREFIX) for text in texts if text.startswith(_PREFIX)]

    @staticmethod
    def of(module: GraphModule) -> "Conditions | None":
        if not hasattr(module, "_guards_fn"):
            return None
        # Only the generated function has them all, and it is inside a decorator for Dynamo.
        function = module.get_submodule("_guards_fn").forward
        while function.__closure__:
            (function,) = filter(
                inspect.isfunction, inspect.getclosurevars(function).nonlocals.values()
            )
        return Conditions(function.__code__)

    @staticmethod
    def from_tests(tests: Sequence[str], paths: Sequence[str]) -> "Conditions":
        flat = {path: f"args[{place}]" for place, path in enumerate(paths)}
        lines = [f"torch._assert({renamed(test, flat)}, {_PREFIX + test!r})" for test in tests]
        scope: dict[str, Any] = {}
        exec("\n ".join(["def check(*args):", *lines, "return"]), scope)
        return Conditions(scope["check"].__code__)


def renamed(expression: str, texts: Mapping[str, str]) -> str:
    """With other texts for some of its parts, such as `pair[0]` or `torch.sym_max`."""
    table = {ast.unparse(ast.parse(old)): new for old, new in texts.items()}

    class Renamer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            is_path = isinstance(node, ast.Name | ast.Attribute | ast.Subscript)
            if is_path and (new := table.get(ast.unparse(node))):
                return ast.parse(new, mode="eval").body
            return self.generic_visit(node)

    return ast.unparse(Renamer().visit(ast.parse(expression)))
