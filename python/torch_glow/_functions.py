"""A trace calls an autograd.Function, and also has the operators that its `forward` ran.

Those that write, draw, guard or call Python would outlast the removal of dead code, and run twice.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torch_glow._errors import CaptureError
from torch_glow._memory import Ledger
from torch_glow._unchanged import looks_unchanged

_CALL = "prim::PythonOp"
_MAY_RETURN_OPERAND = {
    f"aten::{name}"
    for name in (
        *("contiguous", "to", "type_as", "flatten", "sum_to_size", "to_dense", "positive"),
        *("resolve_conj", "resolve_neg", "conj", "conj_physical", "real", "dequantize"),
        *("atleast_1d", "atleast_2d", "atleast_3d"),
        *("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"),
    )
}


def drop_insides_of_functions(graph: Any, ledger: Ledger) -> None:
    for call, inside in _calls_in(graph) if graph.findNode(_CALL) else ():
        # The graph would pass it this very tensor each time.
        others = tree_leaves(call.scalar_args())
        if any(isinstance(other, Tensor) and ledger.has_made(other) for other in others):
            raise CaptureError("an autograd.Function takes a tensor in a list, a tuple or a dict")
        _drop(inside)


def _calls_in(graph: Any) -> list[tuple[Any, list[Any]]]:
    """The outermost calls, each with the nodes that it ran.

    Values are numbered as they are made, and a call gets its result once it has returned.
    """
    calls: list[tuple[Any, list[Any]]] = []
    result = 0
    for node in graph.nodes():
        if all(value.unique() < result for value in (*node.inputs(), *node.outputs())):
            if node.kind() != "prim::Constant":
                calls[-1][1].append(node)
        elif node.kind() == _CALL and node.outputsSize() > 0:
            calls.append((node, []))
            result = node.outputsAt(0).unique()
    return calls


def _drop(nodes: list[Any]) -> None:
    has_effects = False
    for node in nodes:
        _bypass_if_unchanged(node)
        has_effects |= _bypass_write(node) or node.isNondeterministic() or node.kind() == _CALL
    uses = (use for node in nodes for output in node.outputs() for use in output.uses())
    if not any(use.user.isAfter(nodes[-1]) for use in uses):
        for node in reversed(nodes):
            node.destroy()
    elif has_effects:
        raise CaptureError(
            "an autograd.Function writes or draws, and hands on a tensor that it does not return"
        )


def _bypass_if_unchanged(node: Any) -> None:
    """The tracer takes later uses of an operand that came back for uses of the result."""
    if (
        node.kind() in _MAY_RETURN_OPERAND
        and not node.isNondeterministic()
        and looks_unchanged(node)
    ):
        node.output().replaceAllUsesWith(node.inputsAt(0))


def _bypass_write(node: Any) -> bool:
    """Whether the node writes. Those that use what it has written then take its own operand."""
    if node.kind().startswith("prim::") or "!" not in node.schema():
        return False
    schema = torch._C.parse_schema(node.schema())
    targets = [
        x for x, formal in zip(node.inputs(), schema.arguments, strict=True) if formal.is_write
    ]
    results = [
        x for x, formal in zip(node.outputs(), schema.returns, strict=True) if formal.is_write
    ]
    for result, target in zip(results, targets, strict=False):
        result.replaceAllUsesWith(target)
    return True
