"""Finds the traced operators that returned their operand itself, and would not for other layouts.

The tracer takes all later uses of that operand for uses of the result. So such a trace holds only
where the two are one tensor.
"""

from typing import Any

_COPIES = ("aten::contiguous", "aten::to")


def unchanged_nodes(graph: Any) -> list[Any]:
    """Those for which it matters. A copy differs from its source only once either is written."""
    sums = graph.findAllNodes("aten::sum_to_size", False)
    copies = [node for kind in _COPIES for node in graph.findAllNodes(kind, False)]
    copies = [node for node in copies if _may_copy(node) and looks_unchanged(node)]
    written = _written_bases(graph) if copies else set()
    return [
        *filter(looks_unchanged, sums),
        *(n for n in copies if base_of(n.output()).unique() in written),
    ]


def _may_copy(node: Any) -> bool:
    """Whether it has a memory format, which is the last argument."""
    return bool(list(node.inputs())[-1].type().kind() != "NoneType")


def looks_unchanged(node: Any) -> bool:
    values = node.inputsAt(0), node.output()
    return all(x.isCompleteTensor() for x in values) and values[0].type() == values[1].type()


def _written_bases(graph: Any) -> set[int]:
    bases = set()
    for node in graph.nodes():
        formals = node.schema().partition(" -> ")[0]
        if "!" in formals:
            operands = list(node.inputs())
            bases.add(base_of(operands[-1 if formals.endswith("!) out)") else 0]).unique())
    return bases


def base_of(value: Any) -> Any:
    """What it may be a view of."""
    node = value.node()
    while node.kind() == "prim::ListUnpack" or "(Tensor(a" in node.schema().partition(",")[0]:
        value = node.inputsAt(0)
        node = value.node()
    return value
