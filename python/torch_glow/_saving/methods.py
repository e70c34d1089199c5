"""Describes one method of a saved module. fusion/saved/ has the other side of each class."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_glow._outcome import Arguments
from torch_glow._saving.values import SaveError, Values, packed, plain, plain_leaves
from torch_glow._settings import Settings

Shape = Callable[[Any], Any]
"""Gives a call's result the plain form that the method returns, or raises a SaveError."""

ANY_CALL = inspect.Signature(
    [Parameter("input", Parameter.VAR_POSITIONAL), Parameter("keywords", Parameter.VAR_KEYWORD)]
)


@dataclass(frozen=True)
class Variant:
    graph: Any
    settings: Settings | None
    owner: Any = None
    state: Sequence[Tensor] = ()
    conditions: dict[str, Any] = field(default_factory=dict)

    def under(self, conditions: dict[str, Any]) -> "Variant":
        return dataclasses.replace(self, conditions=self.conditions | conditions)


class Inferred(NamedTuple):
    """A parameter whose type follows from its values."""

    name: str
    values: list[Any]
    default: tuple[Any, ...]  # One or none.


@dataclass(frozen=True)
class Method:
    signature: inspect.Signature  # The model's own.
    parameters: Sequence[Inferred | torch.Argument]
    variants: Sequence[Variant]
    examples: dict[str, Tensor] = field(default_factory=dict)

    def with_examples(self, arguments: Arguments) -> "Method":
        named = by_name(self.signature, arguments)
        tensors = {p.name: named.get(p.name) for p in self.parameters}
        examples = {name: value for name, value in tensors.items() if isinstance(value, Tensor)}
        return dataclasses.replace(self, examples=examples)


@dataclass(frozen=True)
class Draft:
    """A variant whose graph has no result yet, and holds for calls like one example."""

    variant: Variant
    arguments: Arguments
    operands: Sequence[Any]  # The leaves of `arguments` that the graph takes.
    result: Any
    values: Values  # For the tensors in `result`.
    distinct: bool = False
    layouts: Sequence[list[int]] = ()


def by_name(signature: inspect.Signature, arguments: Arguments) -> dict[str, Any]:
    """The items of `*rest` are named rest0, rest1 and so on."""
    try:
        bound = signature.bind(*arguments[0], **arguments[1]).arguments
    except TypeError as error:
        raise SaveError(f"a call does not fit the signature of `forward`: {error}") from None
    named = {}
    for name, value in bound.items():
        kind = signature.parameters[name].kind
        if kind is Parameter.VAR_POSITIONAL:
            named.update({f"{name}{number}": item for number, item in enumerate(value)})
        else:
            named.update(value if kind is Parameter.VAR_KEYWORD else {name: value})
    if odd := [name for name in named if not (name.isidentifier() and name.isascii())]:
        raise SaveError(f"TorchScript cannot name a parameter {odd[0]!r}")
    return named


def script_method(schema: Any, variant: Variant) -> Method:
    parameters = schema.arguments[variant.owner is not None :]
    kind = Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([Parameter(item.name, kind, default=None) for item in parameters])
    return Method(signature, parameters, [variant])


def drafted_method(
    signature: inspect.Signature, drafts: Sequence[Callable[[], Draft]], shape: Shape
) -> Method:
    """Leaves out the drafts that TorchScript cannot express, unless that is all of them."""
    finished, failure = [], SaveError("it has not been called yet, so it has no graph")
    for make in drafts:
        try:
            draft = make()
            named = {name: plain(x) for name, x in by_name(signature, draft.arguments).items()}
            graph = draft.variant.graph
            graph.registerOutput(packed(graph, shape(draft.result), draft.values))
            finished.append((draft, named))
        except SaveError as error:
            failure = error
    if not finished:
        raise failure
    calls = [named for _, named in finished]
    parameters = [_parameter(signature, name, calls) for name in _names(signature, calls)]
    variants = [
        _guarded(draft, tuple(parameter.values[number] for parameter in parameters))
        for number, (draft, _) in enumerate(finished)
    ]
    return Method(signature, parameters, variants)


def _names(signature: inspect.Signature, calls: list[dict[str, Any]]) -> list[str]:
    """Each that can be given by position keeps its place, even if no call has used it."""
    formals = signature.parameters.values()
    names = [item.name for item in formals if item.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    for rest in (item.name for item in formals if item.kind is Parameter.VAR_POSITIONAL):
        count = max(map(len, calls))
        names += [f"{rest}{n}" for n in range(count) if any(f"{rest}{n}" in c for c in calls)]
    return list(dict.fromkeys([*names, *(name for call in calls for name in call)]))


def _parameter(signature: inspect.Signature, name: str, calls: list[dict[str, Any]]) -> Inferred:
    formal = signature.parameters.get(name)
    default = formal.default if formal else Parameter.empty
    is_needed = default is Parameter.empty and all(name in call for call in calls)
    # None stands for any other default, which only Python has.
    if not all(map(_can_be_default, plain_leaves(default))):
        default = None
    default = None if isinstance(default, dict) else plain(default)
    values = [call.get(name, default) for call in calls]
    return Inferred(name, values, () if is_needed else (default,))


def _can_be_default(leaf: object) -> bool:
    return type(leaf) in (bool, int, float) or (type(leaf) is str and leaf.isascii())


def _guarded(draft: Draft, arguments: tuple[Any, ...]) -> Variant:
    leaves = list(map(id, plain_leaves(arguments)))
    pattern = {
        "arguments": arguments,
        "operands": tuple(leaves.index(id(operand)) for operand in draft.operands),
        "distinct": draft.distinct,
        "layouts": tuple(draft.layouts),
    }
    return draft.variant.under({"pattern": pattern})
