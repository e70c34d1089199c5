"""Works sizes out from a graph's inputs, so that no size has to wait for a group."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from torch_glow._fx.nodes import value_of

aten = torch.ops.aten
_READS = (aten.sym_size.int, aten.sym_numel.default, aten.sym_stride.int)


class Sizes:
    """Adds Python arithmetic to the start of a graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._start = next(node for node in graph.nodes if node.op != "placeholder").prev
        self._sources: dict[Any, tuple[Node, int | None]] = {}
        self._known: dict[Any, Any] = {}
        for node in graph.find_nodes(op="placeholder"):
            value = value_of(node)
            sizes = enumerate(value.shape) if isinstance(value, Tensor) else [(None, value)]
            for axis, size in sizes:
                if isinstance(size, torch.SymInt):
                    self._sources.setdefault(size.node.expr, (node, axis))

    def find(self, size: int | torch.SymInt) -> Node | int | None:
        """None if it depends on data."""
        if isinstance(size, int):
            return size
        expression = size.node.expr
        if expression in self._known:
            return self._known[expression]  # type: ignore[no-any-return]
        if not expression.free_symbols <= self._sources.keys():
            return None
        end = self._start.next
        with self._graph.inserting_before(end):
            symbols = {symbol: self._read(symbol) for symbol in expression.free_symbols}
            result = sympy_interp(PythonReferenceAnalysis, symbols, expression)
        self._start = end.prev
        if isinstance(result, Proxy):
            result = result.node
            result.meta["val"] = size
        self._known[expression] = result
        return result  # type: ignore[no-any-return]

    def _read(self, symbol: Any) -> Proxy:
        node, axis = self._sources[symbol]
        if axis is not None:
            node = self._graph.call_method("size", (node, axis))
        return Proxy(node, GraphAppendingTracer(self._graph))


def read_sizes_early(graph: Graph, sizes: Sizes) -> None:
    for node in list(graph.nodes):
        if node.target in _READS and (size := sizes.find(value_of(node))) is not None:
            for user in list(node.users):
                user.args, user.kwargs = torch.fx.map_arg(
                    (user.args, user.kwargs),
                    lambda operand: size if operand is node else operand,  # noqa: B023
                )
            graph.erase_node(node)
