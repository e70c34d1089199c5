"""Describes one method of a saved module. fusion/saved/ has the other side of each class."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_glow._outcome import Arguments
from torch_glow._saving.values import SaveError, Values, is_inferable, packed, plain, plain_leaves
from torch_glow._settings import Settings

Shape = Callable[[Any], Any]
"""Gives a call's result the plain form that the method returns, or raises a SaveError."""

ANY_CALL = inspect.Signature(
    [Parameter("input", Parameter.VAR_POSITIONAL), Parameter("keywords", Parameter.VAR_KEYWORD)]
)

# The default where the model has none, or one that only Python has. None may mean something else.
_OMITTED = "<omitted>"
_OF_ANY_TYPE = [0, ""]  # No other type has both.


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
    named: dict[str, Any] = {}
    for name, value in bound.items():
        kind = signature.parameters[name].kind
        items = value if kind is Parameter.VAR_KEYWORD else {name: value}
        if kind is Parameter.VAR_POSITIONAL:
            items = {f"{name}{number}": item for number, item in enumerate(value)}
        if twice := named.keys() & items.keys():
            raise SaveError(f"two of its arguments would be named `{min(twice)}`")
        named.update(items)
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
    need_types: set[str] = set()
    for make in drafts:
        try:
            draft = make()
            given = by_name(signature, draft.arguments)
            named = {name: plain(x) for name, x in given.items()}
            graph = draft.variant.graph
            graph.registerOutput(packed(graph, shape(draft.result), draft.values))
            finished.append((draft, named))
            need_types.update(name for name, x in given.items() if not is_inferable(x))
        except SaveError as error:
            failure = error
    if not finished:
        raise failure
    calls = [named for _, named in finished]
    parameters = _parameters(signature, calls)
    variants = [
        _guarded(draft, tuple(parameter.values[number] for parameter in parameters))
        for number, (draft, _) in enumerate(finished)
    ]
    parameters = [item if item.name in need_types else _unconverted(item) for item in parameters]
    return Method(signature, parameters, variants)


def _names(signature: inspect.Signature, calls: list[dict[str, Any]]) -> list[str]:
    """Each that can be given by position keeps its place, even if no call has used it."""
    formals = signature.parameters.values()
    names = [item.name for item in formals if item.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    given = dict.fromkeys(name for call in calls for name in call)
    for rest in (item.name for item in formals if item.kind is Parameter.VAR_POSITIONAL):
        count = next(n for n in itertools.count() if f"{rest}{n}" not in given)
        names += [f"{rest}{n}" for n in range(count)]
        # TorchScript would take one more item for the first keyword.
        if given.keys() - names:
            names.append(f"{rest}{count}")
    return list(dict.fromkeys([*names, *given]))


def _parameters(signature: inspect.Signature, calls: list[dict[str, Any]]) -> list[Inferred]:
    parameters, is_needed = [], True
    for name in _names(signature, calls):
        formal = signature.parameters.get(name)
        default = formal.default if formal else Parameter.empty
        # In TorchScript, all that follow a default have one.
        is_needed &= default is Parameter.empty and all(name in call for call in calls)
        default = plain(default) if default is None or _can_be_default(default) else _OMITTED
        values = [call.get(name, default) for call in calls]
        parameters.append(Inferred(name, values, () if is_needed else (default,)))
    return parameters


def _can_be_default(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_can_be_default, value)) and is_inferable(value)
    if type(value) is int:
        return value.bit_length() < 64
    return type(value) in (bool, float) or (type(value) is str and value.isascii())


def _unconverted(parameter: Inferred) -> Inferred:
    """TorchScript makes an argument fit its type, as 3 into True, before any guard sees it."""
    values = [*parameter.values, *parameter.default]
    if all(value is None or isinstance(value, Tensor) for value in values):
        return parameter
    return parameter._replace(values=_OF_ANY_TYPE)


def _guarded(draft: Draft, arguments: tuple[Any, ...]) -> Variant:
    leaves = list(map(id, plain_leaves(arguments)))
    pattern = {
        "arguments": arguments,
        "operands": tuple(leaves.index(id(operand)) for operand in draft.operands),
        "distinct": draft.distinct,
        "layouts": tuple(draft.layouts),
    }
    return draft.variant.under({"pattern": pattern})
