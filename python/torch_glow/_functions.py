"""A trace calls an autograd.Function, and also has the operators that its `forward` ran.

Those that write, draw, guard or call Python would outlast the removal of dead code, and run twice.
The guards matter only if the Function can leave a value where other code finds it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torch_glow import _native
from torch_glow._errors import CaptureError
from torch_glow._memory import Ledger
from torch_glow._sealed import is_sealed
from torch_glow._unchanged import base_of, looks_unchanged

_CALL, _GUARD = "prim::PythonOp", "glow::traced_guard"
_SIZES = {"aten::size", "aten::numel", "aten::dim"}
_SIZED_BY_ELEMENTS = (
    *("aten::nonzero", "aten::argwhere", "aten::masked_select", "aten::index", "aten::bincount"),
    *("aten::unique", "aten::_unique", "aten::repeat_interleave"),
)
_MAY_RETURN_OPERAND = {
    f"aten::{name}"
    for name in (
        *("contiguous", "to", "type_as", "flatten", "sum_to_size", "to_dense", "positive"),
        *("resolve_conj", "resolve_neg", "conj", "conj_physical", "real", "dequantize"),
        *("atleast_1d", "atleast_2d", "atleast_3d"),
        *("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"),
    )
}


def drop_insides_of_functions(
    graph: Any, ledger: Ledger, guard_operands: Callable[[Any], None]
) -> None:
    """`guard_operands` guards all the sizes of a node's tensors."""
    for call, inside in _calls_in(graph) if graph.findNode(_CALL) else ():
        # The graph would pass it this very tensor each time.
        others = tree_leaves(call.scalar_args())
        if any(isinstance(other, Tensor) and ledger.has_made(other) for other in others):
            raise CaptureError("an autograd.Function takes a tensor in a list, a tuple or a dict")
        for node in inside:
            _bypass_if_unchanged(node)
        _drop(inside, _keep_guards(call, inside, guard_operands) if _shares_state(call) else 0)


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


def _shares_state(call: Any) -> bool:
    """Whether it can reach a weight, a buffer, or a Python object that could be changed."""
    sources = (base_of(operand).node() for operand in call.inputs())
    if any(map(_native.is_tensor_constant, filter(_is_constant, sources))):
        return True
    return not is_sealed((call.pyobj().__self__.forward, *call.scalar_args()))


def _is_constant(node: Any) -> bool:
    return bool(node.kind() == "prim::Constant")


def _keep_guards(call: Any, nodes: list[Any], guard_operands: Callable[[Any], None]) -> int:
    """Makes the call wait for them, so that it does what it did in the trace. Counts what stays."""
    end = _count_repeatable(nodes)
    if late := [node for node in nodes[end:] if node.kind() == _GUARD]:
        if _reads_elements(late, nodes):
            raise CaptureError(
                "an autograd.Function that can reach the model's state reads an element after it "
                "has written or drawn. Read it before, or outside the Function"
            )
        guard_operands(call)
    count = max((i + 1 for i, node in enumerate(nodes[:end]) if node.kind() == _GUARD), default=0)
    if count:
        call.moveAfter(nodes[count - 1])
    return count


def _count_repeatable(nodes: list[Any]) -> int:
    """Those at the start that may run once more, before the call, and leave no trace."""
    writes = any(map(_targets, nodes))
    for count, node in enumerate(nodes):
        if node.kind() == _CALL:
            if writes or _shares_state(node):
                return count
        elif node.isNondeterministic() or any(
            base_of(target).node() not in nodes for target in _targets(node)
        ):
            return count
    return len(nodes)


def _reads_elements(guards: list[Any], nodes: list[Any]) -> bool:
    """Whether what they test may differ between operands of the same sizes."""
    if any(node.kind().startswith(_SIZED_BY_ELEMENTS) for node in nodes):
        return True
    fixed: set[int] = set()

    def is_fixed(value: Any) -> bool:
        return value.unique() in fixed or _is_constant(value.node())

    for node in nodes:
        is_pure = not _draws_or_calls(node) and all(map(is_fixed, node.inputs()))
        if is_pure or node.kind() in _SIZES:
            fixed.update(output.unique() for output in node.outputs())
    return not all(is_fixed(guard.inputsAt(0)) for guard in guards)


def _drop(nodes: list[Any], kept: int) -> None:
    has_effects = False
    for node in nodes[kept:]:
        has_effects |= _bypass_write(node) or _draws_or_calls(node)
    uses = (use for node in nodes for output in node.outputs() for use in output.uses())
    if not any(use.user.isAfter(nodes[-1]) for use in uses):
        for node in reversed(nodes[kept:]):
            node.destroy()
    elif has_effects:
        raise CaptureError(
            "an autograd.Function writes or draws, and hands on a tensor that it does not return"
        )


def _draws_or_calls(node: Any) -> bool:
    return bool(node.isNondeterministic() or node.kind() == _CALL)


def _bypass_if_unchanged(node: Any) -> None:
    """The tracer takes later uses of an operand that came back for uses of the result."""
    if (
        node.kind() in _MAY_RETURN_OPERAND
        and not node.isNondeterministic()
        and looks_unchanged(node)
    ):
        node.output().replaceAllUsesWith(node.inputsAt(0))


def _written(values: Any, formals: Any) -> list[Any]:
    return [value for value, formal in zip(values, formals, strict=True) if formal.is_write]


def _targets(node: Any) -> list[Any]:
    if node.kind().startswith("prim::") or "!" not in node.schema():
        return []
    return _written(node.inputs(), torch._C.parse_schema(node.schema()).arguments)


def _bypass_write(node: Any) -> bool:
    """Whether the node writes. Those that use what it has written then take its own operand."""
    if not (targets := _targets(node)):
        return False
    results = _written(node.outputs(), torch._C.parse_schema(node.schema()).returns)
    for result, target in zip(results, targets, strict=False):
        result.replaceAllUsesWith(target)
    return True
