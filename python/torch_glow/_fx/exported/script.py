"""Spells an exported graph in TorchScript, which is the form that is saved."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule, Node, map_arg

from torch_glow import _native
from torch_glow._fx import nodes
from torch_glow._saving.values import SaveError, insert

_C: Any = torch._C
aten = torch.ops.aten

_SAME_NAME = ("add", "sub", "mul", "floordiv", "pow", "neg", "eq", "ne", "lt", "le", "gt", "ge")
_ON_NUMBERS: dict[Any, str] = {
    **{getattr(operator, name): f"aten::{name}" for name in _SAME_NAME},
    operator.truediv: "aten::div",
    operator.mod: "aten::remainder",
    operator.and_: "aten::__and__",
    operator.or_: "aten::__or__",
    operator.abs: "prim::abs",
    abs: "prim::abs",
    round: "aten::round",
    math.floor: "aten::floor",
    math.ceil: "aten::ceil",
    math.trunc: "aten::Int",
    torch.sym_int: "aten::Int",
    torch.sym_float: "aten::Float",
    torch.sym_not: "aten::__not__",
    torch.sym_max: "prim::max",
    torch.sym_min: "prim::min",
    torch.sym_sqrt: "aten::sqrt",
    aten.sym_size.int: "aten::size",
    aten.sym_stride.int: "aten::stride",
    aten.sym_numel.default: "aten::numel",
    aten.sym_storage_offset.default: "aten::storage_offset",
}
_ITEMS = (aten.item.default, aten._local_scalar_dense.default)
_HINTS = (aten.sym_constrain_range.default, aten.sym_constrain_range_for_size.default)
_CASTS = {torch.SymInt: "Int", int: "Int", torch.SymFloat: "Float", float: "Float"}
_MEMORY_FORMATS = [
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
]


class Writer:
    def __init__(self) -> None:
        self.graph: Any = _C.Graph()
        self.state: list[Tensor] = []  # The graph's last inputs.

    def add_input(self, example: object) -> Any:
        value = self.graph.addInput()
        return value.setType((_C.TensorType if isinstance(example, Tensor) else _C.IntType).get())

    def require(self, condition: Any, message: str) -> None:
        branch = insert(self.graph, "prim::If", [condition])
        branch.addBlock()
        with self.graph.insert_point_guard(branch.addBlock().returnNode()):
            texts = [self.graph.insertConstant(text) for text in (message, "builtins.RuntimeError")]
            insert(self.graph, "prim::RaiseException", texts)

    def inline(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        """Inputs and results are the graph's values, or constants."""
        values: dict[Node, Any] = dict(
            zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        )
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = self._attribute(node, operator.attrgetter(node.target)(module))
            elif node.op == "call_function":
                values[node] = self._call(node, values)
        return map_arg(module.graph.output_node().args[0], values.__getitem__)

    def value(self, given: Any, formal: Any = None) -> Any:
        """As an argument of the formal type, if that is known."""
        if isinstance(formal, _C.OptionalType) and given is not None:
            formal = formal.getElementType()
        if isinstance(formal, _C.ListType) and not isinstance(given, torch.Value):
            items = given if isinstance(given, list | tuple) else [given]
            parts = [self.value(item, formal.getElementType()) for item in items]
            return insert(self.graph, "prim::ListConstruct", parts, formal).output()
        if isinstance(given, torch.memory_format):
            given = _MEMORY_FORMATS.index(given)
        value = given if isinstance(given, torch.Value) else self.graph.insertConstant(given)
        if isinstance(formal, _C.FloatType) and not isinstance(value.type(), _C.FloatType):
            return self.graph.insert("aten::Float", [value])
        # TorchScript's Scalar is no bool, though it can hold one.
        if isinstance(formal, _C.NumberType) and isinstance(value.type(), _C.BoolType):
            return self.graph.insert(
                "aten::item", [self.graph.insert("prim::NumToTensor", [value])]
            )
        return value

    def _attribute(self, node: Node, held: Any) -> Any:
        if isinstance(held, GraphModule):
            return held
        if isinstance(held, Tensor) and nodes.WEIGHT not in node.meta:
            self.state.append(held)
            return self.add_input(held)
        return self.value(held)

    def _call(self, node: Node, values: dict[Node, Any]) -> Any:
        target: Any = node.target
        args: Any = map_arg(node.args, values.__getitem__)
        if nodes.is_item(node):
            return args[0][args[1]]
        if target in _ON_NUMBERS:
            result = self.graph.insert(_ON_NUMBERS[target], list(map(self.value, args)))
            return self._number(result, node)
        if target in _ITEMS:
            return self._number(args[0], node)
        if target is aten._assert_scalar.default:
            return self.require(self.value(args[0]), args[1])
        if target in _HINTS:
            return None
        if target is torch.ops.higher_order.cond:
            return self._cond(*args)
        if target is torch.ops.higher_order.while_loop:
            return self._while_loop(*args)
        # TorchScript would take the dtype for a size.
        if not isinstance(target, OpOverload) or target is aten.view.dtype:
            raise SaveError(f"TorchScript has nothing like {getattr(target, '__name__', target)}")
        arguments: Any = map_arg(nodes.arguments_of(node), values.__getitem__)
        return self._operator(node, target._schema, arguments)

    def _number(self, value: Any, node: Node) -> Any:
        cast = _CASTS.get(type(nodes.value_of(node)), "Bool")
        if value.type().kind() == f"{cast}Type":
            return value
        return self.graph.insert(f"aten::{cast}", [value])

    def _operator(self, node: Node, schema: Any, arguments: dict[str, Any]) -> Any:
        operands = [self.value(arguments[item.name], item.type) for item in schema.arguments]
        call = insert(self.graph, schema.name, operands, *(item.type for item in schema.returns))
        # A number may stand for a tensor, though most such operators have a form for numbers.
        if call.schema() == "(no schema)":
            with self.graph.insert_point_guard(call):
                for place, item in enumerate(schema.arguments):
                    if isinstance(item.type, _C.TensorType):
                        call.replaceInput(place, self._tensor(arguments[item.name]))
        if call.schema() == "(no schema)":
            raise SaveError(f"TorchScript cannot call {node.target} with these arguments")
        results = list(call.outputs())
        if len(results) != 1:
            return results
        if isinstance(results[0].type(), _C.ListType):
            types = [results[0].type().getElementType()] * len(nodes.value_of(node))
            return list(insert(self.graph, "prim::ListUnpack", results, *types).outputs())
        return results[0]

    def _tensor(self, given: Any) -> Any:
        if not isinstance(given, torch.Value):
            return _native.insert_python_number(self.graph, given)
        if isinstance(given.type(), _C.TensorType):
            return given
        return self.graph.insert("glow::python_number", [given])

    def _truth(self, condition: Any) -> Any:
        value = self.value(condition)
        is_bool = isinstance(value.type(), _C.BoolType)
        return value if is_bool else self.graph.insert("aten::Bool", [value])

    def _cond(self, condition: Any, yes: GraphModule, no: GraphModule, operands: Any) -> list[Any]:
        branch = insert(self.graph, "prim::If", [self._truth(condition)])
        for body in (yes, no):
            block = branch.addBlock()
            with self.graph.insert_point_guard(block.returnNode()):
                results = list(map(self.value, self.inline(body, operands)))
            for result in results:
                block.registerOutput(result)
        return [branch.addOutput().setType(_general_type(result)) for result in results]

    def _while_loop(self, test: GraphModule, body: GraphModule, first: Any, fixed: Any) -> Any:
        def goes_on(carried: list[Any]) -> Any:
            answer = self.inline(test, [*carried, *fixed])
            return self._truth(answer[0] if isinstance(answer, list | tuple) else answer)

        initial = list(map(self.value, first))
        loop = insert(self.graph, "prim::Loop", [self.value(2**63 - 1), goes_on(initial), *initial])
        block = loop.addBlock()
        block.addInputToBlock().setType(_C.IntType.get())
        carried = [block.addInputToBlock().setType(_general_type(value)) for value in initial]
        with self.graph.insert_point_guard(block.returnNode()):
            results = list(map(self.value, self.inline(body, [*carried, *fixed])))
            for result in (goes_on(results), *results):
                block.registerOutput(result)
        return [loop.addOutput().setType(value.type()) for value in carried]


def _general_type(value: Any) -> Any:
    return _C.TensorType.get() if isinstance(value.type(), _C.TensorType) else value.type()
