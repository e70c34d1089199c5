"""Which calls an exported program stands for."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._export.utils import _check_input_constraints_for_graph
from torch.fx import GraphModule
from torch.utils._pytree import MappingKey, SequenceKey, TreeSpec, keystr, tree_leaves_with_path

from torch_glow import _native
from torch_glow._fx import nodes
from torch_glow._fx.exported.conditions import Conditions
from torch_glow._fx.exported.graph import written_and_returned

aten = torch.ops.aten
NOT_COVERED = "The exported program does not cover this call."
# Export drops a `contiguous` that does nothing to its example, and decompositions turn `reshape`
# into these, so they hold only for inputs that lie in memory as the examples did.
_NEED_STRIDES = (aten.view.default, aten._unsafe_view.default, aten.as_strided.default)


@dataclass(frozen=True)
class Promise:
    """What a program says about its calls, apart from its graph."""

    arguments: TreeSpec
    names: list[str]  # Of the positional arguments, and then of the keywords.
    ranges: dict[Any, Any]
    conditions: Conditions | None
    results: TreeSpec

    @staticmethod
    def of(module: Any) -> "Promise":
        names, ranges = module.graph._codegen.pytree_info.orig_args, module.range_constraints
        conditions = Conditions.of(module)
        return Promise(module._in_spec, names, dict(ranges), conditions, module._out_spec)

    def paths(self) -> list[str]:
        """How the conditions spell each of the flat inputs."""
        args, kwargs = self.arguments.unflatten(range(self.arguments.num_leaves))
        named = [*zip(self.names, args, strict=False), *kwargs.items()]
        return [name + keystr(p) for name, value in named for p, _ in tree_leaves_with_path(value)]

    def __reduce__(self) -> tuple[Any, ...]:
        tests = self.conditions and self.conditions.tests
        return _load_promise, (self.arguments, self.names, self.ranges, tests, self.results)


def _load_promise(
    arguments: TreeSpec, names: list[str], ranges: Any, tests: list[str] | None, results: TreeSpec
) -> Promise:
    promise = Promise(arguments, names, ranges, None, results)
    if tests is None:
        return promise
    return replace(promise, conditions=Conditions.from_tests(tests, promise.paths()))


class Signature:
    def __init__(self, promise: Promise, code: GraphModule) -> None:
        self._promise = promise
        self._placeholders = code.graph.find_nodes(op="placeholder")
        positional, keywords = promise.arguments.child(0), promise.arguments.child(1)
        self._positional = promise.names[: positional.num_children]
        # The inputs are tensors, and each is a positional argument of its own.
        self.is_plain = (
            keywords.num_children == 0
            and all(positional.child(i).is_leaf() for i in range(positional.num_children))
            and all(isinstance(nodes.value_of(node), Tensor) for node in self._placeholders)
        )
        self.accepted = _native.Layouts()
        self.orders: dict[int, list[int]] = {}
        if any(node.target in _NEED_STRIDES for node in code.graph.nodes):
            written, _ = written_and_returned(code)
            for place, node in enumerate(self._placeholders):
                if isinstance(example := nodes.value_of(node), Tensor) and node not in written:
                    self.orders[place] = _outermost_first(example)

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        named = self._positional[len(args) :]
        if named and kwargs.keys() >= set(named):
            args += tuple(kwargs[name] for name in named)
            kwargs = {name: value for name, value in kwargs.items() if name not in named}
        try:
            return self._promise.arguments.flatten_up_to((args, kwargs))
        except ValueError as error:
            keywords = self._promise.names[len(self._positional) :]
            raise TypeError(
                f"The program was exported with the positional arguments {self._positional} and "
                f"the keywords {keywords}, and this call's have another structure: {error}"
            ) from None

    def checked(self, inputs: list[Any]) -> list[Any]:
        """The inputs as the graph needs them."""
        if inputs in self.accepted:
            return inputs
        for node, value in zip(self._placeholders, inputs, strict=True):
            _check_kind(node.name, nodes.value_of(node), value)
        paths: Any = [(SequenceKey(1), MappingKey(node.name)) for node in self._placeholders]
        named: Any = list(zip(paths, inputs, strict=True))
        try:
            _check_input_constraints_for_graph(self._placeholders, named, self._promise.ranges)
            if self._promise.conditions:
                self._promise.conditions.check(*inputs)
        except (AssertionError, RuntimeError) as error:
            _refuse(str(error))
        arranged = list(inputs)
        for place, order in self.orders.items():
            if inputs[place].layout == torch.strided:
                arranged[place] = _in_order(inputs[place], order)
        if all(ours is given for ours, given in zip(arranged, inputs, strict=True)):
            self.accepted.add(inputs)
        return arranged


def _refuse(cause: str) -> NoReturn:
    raise RuntimeError(f"{NOT_COVERED} {cause}") from None


def _check_kind(name: str, example: Any, value: Any) -> None:
    if isinstance(example, Tensor):
        if not isinstance(value, Tensor):
            _refuse(f"`{name}` must be a tensor, not {type(value).__name__}.")
        for trait in ("dtype", "device", "layout", "ndim"):
            if (given := getattr(value, trait)) != (wanted := getattr(example, trait)):
                _refuse(f"The {trait} of `{name}` must be {wanted}, not {given}.")
    elif isinstance(example, torch.SymInt):
        if type(value) is not int:
            _refuse(f"`{name}` must be an integer, not {type(value).__name__}.")
    elif type(value) is not type(example) or repr(value) != repr(example):
        _refuse(f"`{name}` is a constant, and must be {example!r}, not {value!r}.")


def _outermost_first(example: Tensor) -> list[int]:
    axes = range(example.dim())
    if example.layout != torch.strided:
        return list(axes)
    return sorted(axes, key=lambda axis: -typical(example.stride()[axis]))


def typical(size: int | torch.SymInt) -> int:
    if isinstance(size, int):
        return size
    return int(size.node.expr.xreplace(dict.fromkeys(size.node.expr.free_symbols, 8)))


def _in_order(tensor: Tensor, order: list[int]) -> Tensor:
    permuted = tensor.permute(order)
    if permuted.is_contiguous():
        return tensor
    return permuted.contiguous().permute([order.index(axis) for axis in range(len(order))])
