"""Single ATen calls: recorded from eager code, then replayed as a fusion group of one node."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tools.opcheck.compare import Mismatch, copy_tensors, expect_same_effects
from torch_glow import _native
from torch_glow._explain import observe

# The results after the first serve only the backward pass, and are not computed.
FIRST_RESULT_ONLY = {
    "aten::embedding_bag",
    "aten::_embedding_bag",
    "aten::_embedding_bag_forward_only",
}


def has_rule(schema: torch.FunctionSchema) -> bool:
    return _native.has_rule(schema.name, schema.overload_name)


def in_place_name(name: str) -> str:
    return f"__i{name[2:]}" if name.startswith("__") else f"{name}_"


@dataclass(frozen=True)
class Call:
    op: torch._ops.OpOverload
    arguments: tuple  # One for each in the schema.

    @staticmethod
    def of(op: torch._ops.OpOverload, args: tuple, kwargs: dict) -> "Call":
        rest = op._schema.arguments[len(args) :]
        return Call(op, copy_tensors((*args, *(kwargs.get(a.name, a.default_value) for a in rest))))

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> "Call":
        return replace(self, arguments=tree_map_only(Tensor, change, self.arguments))

    def in_place(self) -> "Call | None":
        """The form that writes to its first argument, if there is one with a rule."""
        packet = getattr(torch.ops.aten, in_place_name(self.op.overloadpacket.__name__), None)
        types = [argument.type for argument in self.op._schema.arguments]
        for op in [getattr(packet, name) for name in packet.overloads()] if packet else ():
            if has_rule(op._schema) and [a.type for a in op._schema.arguments] == types:
                return replace(self, op=op)
        return None

    def eager(self, *arguments: object) -> object:
        pairs = list(zip(self.op._schema.arguments, arguments, strict=True))
        # It names the tensors' dtype, and so follows them when they are widened.
        if (
            pairs
            and pairs[-1][0].name == "input_dtype"
            and arguments[-1] == self.arguments[0].dtype
        ):
            pairs[-1] = pairs[-1][0], arguments[0].dtype
        results = self.op(
            *(value for formal, value in pairs if not formal.kwarg_only),
            **{formal.name: value for formal, value in pairs if formal.kwarg_only},
        )
        return results[:1] if self.op._schema.name in FIRST_RESULT_ONLY else results

    def __str__(self) -> str:
        shown = tree_map_only(
            Tensor, lambda t: f"{t.dtype}{[*t.shape]}{t.stride()}", self.arguments
        )
        return f"{self.op}{shown}".replace("torch.", "").replace("'", "")


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        plain = all(t.layout == torch.strided for t in tree_leaves(args) if isinstance(t, Tensor))
        gives_tensors = any("Tensor" in str(result.type) for result in op._schema.returns)
        if plain and gives_tensors and has_rule(op._schema):
            self.calls.append(Call.of(op, args, kwargs or {}))
        return op(*args, **(kwargs or {}))


def record(action: Callable[[], object], autograd: bool = False) -> list[Call]:
    """The calls with rules that `action` makes, up to and including one that raises."""
    # Without autograd, composite operators reach the recorder before they are decomposed.
    mode = torch.enable_grad() if autograd else torch.inference_mode()
    with mode, warnings.catch_warnings(action="ignore"), _Recorder() as recorder:
        try:
            action()
        except Exception:
            return recorder.calls
    return recorder.calls


def _as_group(call: Call, expected: object) -> torch.ScriptFunction:
    graph, schema = torch.Graph(), call.op._schema
    for formal, value in zip(schema.arguments, call.arguments, strict=True):
        wrapped = formal.type == torch.TensorType.get() and isinstance(value, int | float)
        graph.addInput().setType(torch.NumberType.get() if wrapped else formal.type)
    node = graph.insertNode(graph.create(schema.name, list(graph.inputs()), len(schema.returns)))
    for output, formal in zip(node.outputs(), schema.returns, strict=True):
        output.setType(formal.type)
    if isinstance(schema.returns[0].type, torch.ListType):
        count = 1 if expected is None else len(expected)
        node = graph.insertNode(graph.create("prim::ListUnpack", [node.output()], count))
    wanted = expected if isinstance(expected, tuple | list) else [True] * node.outputsSize()
    for output, result in zip(node.outputs(), wanted, strict=False):
        if result is not None:
            graph.registerOutput(output)
    graph.makeMultiOutputIntoTuple()
    _native.fuse(graph, None)
    return torch._C._create_function_from_graph("call", graph)


@dataclass(frozen=True)
class Outcome:
    verdict: str  # "compiled", "declined", "rejected" (by eager, and so by us) or "wrong"
    reason: str = ""


def check(call: Call) -> Outcome:
    """Runs the call in eager and on the current backend. Fusion has to be on."""
    theirs, ours = copy_tensors(call.arguments), copy_tensors(call.arguments)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        try:
            expected, error = call.eager(*theirs), None
        except Exception as raised:
            expected, error = None, str(raised).partition("\n")[0]
        # The executor would otherwise simplify the call away before the group is reached.
        with torch.jit._fuser.optimized_execution(False):
            try:
                group = _as_group(call, expected)
                actual, ran = observe(lambda: group(*ours))
            except Exception as raised:
                last_line = str(raised).strip().rpartition("\n")[2]
                agrees = error is not None and "torch_glow" not in last_line
                return Outcome("rejected") if agrees else Outcome("wrong", last_line)
        if not ran.groups:
            return Outcome(
                "declined", ran.leftovers[0].reason if ran.leftovers else "no group was made"
            )
        if error is not None:
            return Outcome("wrong", f"eager raises: {error}")
        try:
            actual, expected = _settled(call, actual, ours), _settled(call, expected, theirs)
            expect_same_effects(actual, ours, expected, theirs, call.eager, call.arguments)
        except Mismatch as mismatch:
            return Outcome("wrong", str(mismatch))
    return Outcome("compiled")


def _settled(call: Call, results: object, arguments: tuple) -> object:
    """Removes what PyTorch leaves unspecified: empty tensors' contents, and the order of ties."""
    name = call.op.overloadpacket.__name__
    named = {a.name: value for a, value in zip(call.op._schema.arguments, arguments, strict=True)}
    if "empty" in name:
        return [result.zero_() for result in tree_leaves(results)]
    if name not in ("topk", "sort", "argsort") or named.get("stable") or not arguments[0].dim():
        return results
    *values, indices = tree_leaves(results)
    dim = named["dim"]
    if not (indices.sort(dim).values.diff(dim=dim) > 0).all():
        raise Mismatch("an index is given twice")
    values.append(
        torch.empty_like(indices, dtype=arguments[0].dtype).copy_(arguments[0].gather(dim, indices))
    )
    return values if named.get("sorted", True) else [v.sort(dim).values for v in values]
