"""Lets a lowered module be part of a model that is traced or scripted.

Either way the outer graph calls back into the module, which so keeps its guards and its settings.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_glow._example import Example
from torch_glow._outcome import Arguments, Outcome, Trial
from torch_glow._reads import tracing_paused
from torch_glow._runners import Runner, refuse_gradients
from torch_glow._saving.embedded import CallSite
from torch_glow._saving.values import SaveError, Values, packed, plain, stand_ins, unpack
from torch_glow._structure import Structure, split


def _try_out(runner: Runner, arguments: Structure, tensors: Sequence[Tensor]) -> Trial:
    return Trial(lambda *args, **kwargs: runner.run(args, kwargs)[0], arguments, tensors)


class _FlatCall(CallSite):
    runner: Runner

    def __init__(self, runner: Runner, arguments: Structure) -> None:
        self.runner, self.arguments = runner, arguments
        self.outcome: Outcome | None = None

    def __call__(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        with tracing_paused():
            trial = _try_out(self.runner, self.arguments, tensors)
        self.outcome = self.outcome or trial.outcome
        if trial.outcome != self.outcome:
            raise RuntimeError("A lowered module's result has another structure than was traced")
        return tuple(trial.tensors)

    def shape(self, result: Any) -> Any:
        structure, tensors = split((result, []))
        if self.outcome != Outcome(structure, edits_arguments=False):
            raise SaveError("its result has another structure than was traced")
        return tuple(tensors)

    def arguments_at(self, node: Any) -> tuple[Arguments, Values]:
        tensors, values = stand_ins(list(node.inputs()))
        return self.arguments.fill(tensors), values

    def result_from(self, graph: Any, node: Any, returned: Any, is_shaped: bool) -> Any:
        if is_shaped:
            return returned
        assert self.outcome is not None
        if self.outcome.needs_arguments:
            raise SaveError("it changes or returns a list or a dict that it is given")
        tensors, values = stand_ins(node.output().type().elements())
        unpack(graph, returned, self.outcome.repeat(tensors), values)
        return packed(graph, tuple(tensors), values)

    def __repr__(self) -> str:
        # The tracer checks itself by comparing the text of two traces.
        return type(self.runner.source).__name__


class LoweredModuleCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _FlatCall, *tensors: Tensor) -> tuple[Tensor, ...]:
        return call(tensors)


def record_call(runner: Runner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs the call, and adds it to the current trace as one node."""
    arguments, tensors = split((args, kwargs))
    refuse_gradients(tensors)
    call = _FlatCall(runner, arguments)
    outputs = LoweredModuleCall.apply(call, *tensors)
    assert call.outcome is not None
    return call.outcome.repeat(outputs, (args, kwargs))


def _annotation(value: object) -> Any:
    if isinstance(value, Tensor):
        return Tensor
    if isinstance(value, tuple):
        return tuple[tuple(map(_annotation, value))]  # type: ignore[misc]
    if isinstance(value, list) and value:
        return list[_annotation(value[0])]  # type: ignore[misc]
    if isinstance(value, dict) and value:
        return dict[str, _annotation(next(iter(value.values())))]  # type: ignore[misc]
    return type(value) if isinstance(value, bool | int | float | str | None) else Any


@dataclass(frozen=True)
class CallTypes:
    """The types in an example call, which TorchScript needs in order to compile a caller."""

    positional: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    result: Any
    example: Example | None = None  # Unless it holds more than plain values.

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: dict[str, Any], result: object) -> "CallTypes":
        keywords = tuple((name, _annotation(value)) for name, value in kwargs.items())
        structure, tensors = split((args, kwargs))
        is_plain = all(isinstance(item, str) for item in structure.references)
        example = Example.of(structure, tensors) if is_plain else None
        return CallTypes(tuple(map(_annotation, args)), keywords, _annotation(result), example)

    def arguments(self, values: Sequence[Any]) -> Arguments:
        """TorchScript passes no keywords."""
        count = len(self.positional)
        names = (name for name, _ in self.keywords)
        return tuple(values[:count]), dict(zip(names, values[count:], strict=False))


class _ScriptedCall(CallSite):
    def __init__(self, runner: Runner, types: CallTypes) -> None:
        self.runner, self.types = runner, types

    def shape(self, result: Any) -> Any:
        return plain(result)

    def arguments_at(self, node: Any) -> tuple[Arguments, Values]:
        tensors, values = stand_ins(list(node.inputs())[1:])
        return self.types.arguments(tensors), values

    def result_from(self, graph: Any, node: Any, returned: Any, is_shaped: bool) -> Any:
        return returned


def scriptable_forward(runner: Runner, types: CallTypes) -> Callable[..., Any]:
    """A `forward` for TorchScript, which passes a `self` of its own."""

    def lowered_module_forward(self: object, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self, torch.jit.ScriptModule):
            trial = _try_out(runner, *split(types.arguments(args)))
            if trial.outcome.edits_arguments:
                raise RuntimeError(
                    "A lowered module changed a list or a dict, of which TorchScript gave it a copy"
                )
            return trial.result
        return type(self).__mro__[1].forward(self, *args, **kwargs)  # type: ignore[attr-defined]

    named = [(f"input{i}", kind) for i, kind in enumerate(types.positional)] + list(types.keywords)
    parameters = [
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=kind)
        for name, kind in [("self", inspect.Parameter.empty), *named]
    ]
    signature = inspect.Signature(parameters, return_annotation=types.result)
    lowered_module_forward.__signature__ = signature  # type: ignore[attr-defined]
    lowered_module_forward.__annotations__ = {**dict(named), "return": types.result}
    lowered_module_forward.call_site = _ScriptedCall(runner, types)  # type: ignore[attr-defined]
    return torch.jit.ignore(lowered_module_forward)  # type: ignore[no-any-return,no-untyped-call]
