"""What can be told from one FX node alone."""

import enum
import operator
import os
import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from torch_glow import _native
from torch_glow._names import as_text

# Keys of a node's `meta`.
ORIGIN = "glow_origin"  # The name of the operator that the user called, and that this is part of.
WEIGHT = "glow_weight"  # A `Weight`, on a placeholder or a get_attr.
OWNER = "glow_owner"  # It is a parameter, or a view of one: plans last as long as its memory.
SAVED = "glow_saved"  # On each input of a backward graph that is not a gradient.
MODULE = "glow_module"  # The path of the module that it is part of.
DECLINED = "glow_declined"  # Why a rule refused it.
LATE = "glow_late"  # It is a view that belongs in the group of the next node.

NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN = (type(None), float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_FRAME = re.compile(r'File "(.+)", line (\d+)')
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(_native.__file__) + os.sep)
# Dynamo names a module by the expression that reaches it, such as L['self'].layers[0].
_ROOT = re.compile(r"^(getattr\()*[LG]\['\w+'\]")
_STEP = re.compile(r"(?:\._modules)?\['?(.*?)'?\]|, '(.*?)'\)")
_CONVOLUTION = re.compile(r"aten::(conv(_transpose)?\dd|convolution)")


class Weight(enum.Enum):
    LIVE = enum.auto()  # It seldom changes.
    FROZEN = enum.auto()  # It is a get_attr that nothing can change.


def value_of(node: Node) -> Any:
    return node.meta.get("val")


def tensors_in(node: Node) -> list[Tensor]:
    value = value_of(node)
    if isinstance(value, Tensor):
        return [value]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def tensors_around(node: Node) -> Iterator[Tensor]:
    """Its operands and its results."""
    for each in (*node.all_input_nodes, node):
        yield from tensors_in(each)


def memory_of(item: object) -> StorageWeakRef | None:
    value = value_of(item) if isinstance(item, Node) else None
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return None
    return StorageWeakRef(value.untyped_storage())  # type: ignore[no-untyped-call]


def is_weight(node: Node) -> bool:
    return WEIGHT in node.meta or OWNER in node.meta


def is_item(node: Node) -> bool:
    return node.target is operator.getitem


def is_view(node: Node) -> bool:
    whole = node.all_input_nodes[0] if is_item(node) else node
    return bool(getattr(whole.target, "is_view", False))


def base_of(node: Node) -> Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def is_tensor_operator(node: Node) -> bool:
    """Work on tensors, as `explain` counts it."""
    if isinstance(node.target, OpOverload):
        return bool(tensors_in(node)) or _has_tag(node, torch.Tag.data_dependent_output)
    return isinstance(node.target, HigherOrderOperator)


def writes(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def arguments_of(node: Node) -> dict[str, Any]:
    """Every argument of an operator's schema, in order."""
    assert isinstance(node.target, OpOverload)
    return {
        formal.name: node.args[place]
        if place < len(node.args)
        else node.kwargs.get(formal.name, formal.default_value)
        for place, formal in enumerate(node.target._schema.arguments)
    }


def kind_of(node: Node) -> str:
    """The name that it would have in a TorchScript graph."""
    if isinstance(node.target, OpOverload):
        return str(node.meta.get(ORIGIN, node.target._schema.name))
    return f"higher_order::{getattr(node.target, '__name__', node.target)}"


def is_blocklisted(node: Node, blocklist: Collection[str]) -> bool:
    kind = kind_of(node)
    # The tracer records every convolution under this name.
    return kind in blocklist or (
        "aten::_convolution" in blocklist and bool(_CONVOLUTION.fullmatch(kind))
    )


def source_of(node: Node) -> str:
    """The file and line in the user's code, if the node remembers them."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
    return as_text(":".join(own[-1])) if own else ""


def module_of(node: Node) -> str:
    """Such as "layer1.0.conv1", if the node remembers it."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if MODULE in node.meta or not stack:
        return str(node.meta.get(MODULE, ""))
    path, is_expression = _ROOT.subn("", list(stack.values())[-1][0])
    if is_expression:
        path = _STEP.sub(lambda step: f".{step[1] or step[2]}", path).removeprefix(".")
    return as_text(path)


def is_seeded(node: Node) -> bool:
    """Whether its operator draws random numbers for some arguments."""
    return _has_tag(node, torch.Tag.nondeterministic_seeded)


def is_random(node: Node) -> bool:
    if not is_seeded(node):
        return False
    arguments = arguments_of(node)
    if "train" in arguments:
        rate = arguments.get("p", arguments.get("dropout"))
        return arguments["train"] is not False and (rate != 0 or "native" in str(node.target))
    return bool(arguments.get("dropout_p", 1) != 0)


def has_rule(op: OpOverload) -> bool:
    return _native.has_rule(op._schema.name, op._schema.overload_name)


def why_unsupported(node: Node) -> str:
    """Why no call of it can be compiled, or nothing if some can."""
    if not isinstance(node.target, OpOverload):
        return "it is not an ATen operator"
    if is_random(node):
        return "it draws random numbers"
    if isinstance(value_of(node), NUMBERS):
        return "it turns data into a Python value"
    if node.meta.get("unbacked_bindings"):
        return "its result's shape depends on data"
    if not has_rule(node.target):
        return "there is no rule for this operator"
    if not all(map(_is_plain, (*node.args, *node.kwargs.values()))) or not _gives_tensors(node):
        return "it takes or gives a type other than tensors, real numbers and their lists"
    if not (tensors := list(tensors_around(node))):
        return "it has no tensors"
    if not all(t.layout == torch.strided and _native.has_dtype(t.dtype) for t in tensors):
        return "a tensor has a dtype or a layout that no backend has"
    if len({tensor.device for tensor in tensors}) > 1:
        return "the tensors are on several devices"
    return ""


def _has_tag(node: Node, tag: torch.Tag) -> bool:
    return isinstance(node.target, OpOverload) and tag in node.target.tags


def _is_plain(argument: object) -> bool:
    if isinstance(argument, Node):
        return isinstance(value_of(argument), (Tensor, *NUMBERS))
    if isinstance(argument, list | tuple):
        return all(map(_is_plain, argument))
    if isinstance(argument, int):
        return -(2**63) <= argument < 2**63
    return isinstance(argument, _PLAIN)


def _gives_tensors(node: Node) -> bool:
    return isinstance(value_of(node), Tensor) or all(
        is_item(user) and (isinstance(value_of(user), Tensor) or not user.users)
        for user in node.users
    )
