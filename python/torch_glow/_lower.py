"""Compiles one model under settings of its own."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.jit._recursive import wrap_cpp_module
from torch.nn.parameter import is_lazy

from torch_glow import _native
from torch_glow._held import held_tensors
from torch_glow._lowered import LoweredModule
from torch_glow._observers import settle_observers
from torch_glow._runners import CaptureRunner, Runner, ScriptRunner, refuse_gradients
from torch_glow._settings import Backend, Settings, changed, checked_count, get_settings
from torch_glow._snapshot import snapshot
from torch_glow._structure import split

_TRAINING_LAYERS = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._BatchNorm)
# PyTorch's `convert` leaves these in training mode, which they ignore.
_QUANTIZED_LAYERS = ("torch.ao.nn.quantized.modules", "torch.ao.nn.intrinsic.quantized.modules")


def as_arguments(example_inputs: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example_inputs, Tensor):
        return (example_inputs,), {}
    if isinstance(example_inputs, tuple | list):
        return tuple(example_inputs), {}
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    raise TypeError(
        "example_inputs is a tensor, a tuple or list of arguments, or a dict of keyword "
        f"arguments, not {type(example_inputs).__name__}"
    )


def refuse_training(model: object) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        return
    for path, module in model.named_modules():
        if type(module).__module__.startswith(_QUANTIZED_LAYERS):
            continue
        rate = getattr(module, "dropout", None) if module.training else None
        drops = isinstance(rate, float) and rate > 0
        if drops or (module.training and isinstance(module, _TRAINING_LAYERS)):
            raise ValueError(
                f"A lowered module is for inference, but {path or 'the model'} "
                f"({type(module).__name__}) is in training mode. Call model.eval() first."
            )


def _refuse_lazy(model: nn.Module) -> None:
    """The copy would draw weights of its own, which the model would never share."""
    for path, tensor in held_tensors(model):
        if is_lazy(tensor):
            raise ValueError(
                f"`{path}` belongs to a lazy module, and has no values yet. Call the model once, "
                "or load its state, before you lower it."
            )


def pinned_settings(
    base: Settings,
    backend: str | Backend,
    convert_to_fp16: bool | None,
    num_devices: int | None,
    replication_count: int | None,
    options: Mapping[str, str] | None,
) -> Settings:
    if options:
        raise ValueError(f"Unknown backend option {next(iter(options))!r}: no backend has options")
    chosen = changed(
        base, backend=backend, convert_to_fp16=convert_to_fp16, num_devices=num_devices
    )
    if replication_count is None:
        return chosen
    replicas = checked_count("replication_count", replication_count, 1)
    if chosen.backend == "CUDA":  # A GPU serves any number of streams with one copy.
        return chosen
    return changed(chosen, num_devices=chosen.num_devices * replicas)


def runner_for(model: object, settings: Settings, method: str = "forward") -> Runner:
    if isinstance(model, LoweredModule):
        if hasattr(model._runner, "with_settings"):
            return model._runner.with_settings(settings)  # type: ignore[no-any-return]
        model = model._runner.source
    # A program's `module()` is the only kind of module that has these.
    is_program_module = isinstance(model, GraphModule) and hasattr(model, "range_constraints")
    if is_program_module or isinstance(model, ExportedProgram):
        # This imports sympy, which takes a second and which only such a model has loaded.
        from torch_glow._fx import exported

        if isinstance(model, ExportedProgram):
            return exported.runner_for(model.module(), settings)
        if isinstance(model, GraphModule) and exported.is_unedited(model):
            return exported.runner_for(model, settings)
    if isinstance(model, torch.jit.ScriptFunction):
        return ScriptRunner(model, settings)
    if isinstance(model, torch.jit.ScriptModule) and _native.is_lowered(model._c):
        copy = wrap_cpp_module(_native.with_settings(model._c, settings))  # type: ignore[no-untyped-call]
        return ScriptRunner(copy, settings, method)
    if isinstance(model, torch.jit.ScriptModule):
        return ScriptRunner(snapshot(model), settings, method)
    if not isinstance(model, nn.Module):
        kinds = "an nn.Module, a ScriptModule or an ExportedProgram"
        raise TypeError(f"Expected {kinds}, not {type(model).__name__}")
    _refuse_lazy(model)
    twin = snapshot(model)
    settle_observers(twin)
    return CaptureRunner(twin, settings)


def lower(
    model: nn.Module | ExportedProgram,
    example_inputs: Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any] | None = None,
    backend: str | Backend = "Auto",
    convert_to_fp16: bool | None = None,
    num_devices: int | None = None,
    replication_count: int | None = None,
    backend_specific_options: Mapping[str, str] | None = None,
    *,
    blocklist: Iterable[str] | None = None,
) -> LoweredModule:
    """Compiles a snapshot of `model` for inference, and leaves the model as it is.

    The result is called like the model, on the examples' shapes or on others. An argument that is
    None takes its value from the current settings, and later changes to those do not reach it.
    An exported program needs no example, since it has its own.
    """
    settings = pinned_settings(
        changed(get_settings(), blocklist=blocklist),
        backend,
        convert_to_fp16,
        num_devices,
        replication_count,
        backend_specific_options,
    )
    own_example = model.example_inputs if isinstance(model, ExportedProgram) else None
    if own_example and (example_inputs is None or example_inputs is own_example):
        args, kwargs = own_example
    else:
        args, kwargs = as_arguments(example_inputs)
    refuse_gradients(split((args, kwargs))[1])
    refuse_training(model)
    lowered = LoweredModule(runner_for(model, settings))
    lowered._compile_for(args, kwargs, dry=True)
    return lowered
