"""The module that `lower` returns."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from torch_glow import _native
from torch_glow._embedding import CallTypes, record_call, scriptable_forward
from torch_glow._example import Example
from torch_glow._held import held_tensors, tensors_in
from torch_glow._methods import forwarded
from torch_glow._rehearsal import detached, rehearsal
from torch_glow._runners import CaptureRunner, Runner, ScriptRunner
from torch_glow._saving.embedded import assembled
from torch_glow._saving.format import Format
from torch_glow._saving.methods import Method
from torch_glow._saving.replacing import replacing
from torch_glow._saving.values import SaveError, flat
from torch_glow._shortcut import Shortcut
from torch_glow._snapshot import snapshot
from torch_glow._structure import split


class LoweredModule(_native.FastCall, nn.Module):
    """A compiled snapshot of a model. It is called like the model, and has its attributes."""

    def __init__(self, runner: Runner, types: CallTypes | None = None) -> None:
        nn.Module.__init__(self)
        self.training = False
        self._runner = runner
        self._types = types
        self._shortcut: Shortcut | None = None
        self._form: list[int] = []
        if isinstance(runner, CaptureRunner):
            self.__class__ = _class_like(runner.source)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch._C._is_tracing():
            return record_call(self._runner, args, kwargs)
        # Before the call, which may reshape an input. It is empty if no shortcut takes such calls.
        form, tensors = _native.form_of(args, kwargs)
        result, shortcut = self._runner.run(args, kwargs)
        is_new = shortcut != self._shortcut or form != self._form
        if shortcut and form and is_new and shortcut.takes(args, kwargs, tensors):
            self._install(shortcut, form)
        return result

    def _install(self, shortcut: Shortcut, form: list[int]) -> None:
        hooks = [
            self._forward_pre_hooks,
            self._forward_hooks,
            torch_module._global_forward_pre_hooks,
            torch_module._global_forward_hooks,
            shortcut.veto,
        ]
        _native.set_shortcut(self, shortcut, form, hooks)
        self._shortcut, self._form = shortcut, form

    def _compile_for(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], dry: bool = False
    ) -> None:
        """Makes a call that leaves no trace but its compiled code, which need not run if `dry`."""
        structure, tensors = split((args, kwargs))
        source = self._runner.source
        held = held_tensors(source) if isinstance(source, nn.Module) else ()
        with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as undo:
            if isinstance(source, torch.jit.ScriptModule):
                undo.callback(_native.Attributes(source._c).restore)
            inputs = list(map(detached, tensors))
            with rehearsal(inputs + [t for _, t in held]):
                args, kwargs = structure.fill(inputs)
                if dry and isinstance(self._runner, ScriptRunner):
                    result = self._runner.prepare(args, kwargs)
                else:
                    result = self.forward(*args, **kwargs)
        self._types = self._types or CallTypes.of(args, kwargs, result)

    def __getattr__(self, name: str) -> Any:
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            if name.startswith("_") or not hasattr(self._runner.source, name):
                raise
        runner = self._runner
        value = getattr(runner.source, name)
        if inspect.ismethod(value) or isinstance(value, torch.ScriptMethod):
            return self._forwarded(value)
        # A script gives a copy of a list or a dict, but not of the tensors in it.
        is_copy = isinstance(runner.source, torch.jit.ScriptModule) and type(value) in (
            list,
            tuple,
            dict,
        )
        for place, part in enumerate(tensors_in(value) if is_copy else [value]):
            runner.exposure.add(f"{name}[{place}]" if is_copy else name, part)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        if is_own or isinstance(value, LoweredModule) or not hasattr(self._runner.source, name):
            super().__setattr__(name, value)
        elif isinstance(self._runner, CaptureRunner):
            self._runner.assign(name, value)
        else:
            raise AttributeError(
                f"`{name}` is compiled into this module. Set it on the model, and lower that again."
            )

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return self._exposed(self._weights().named_parameters(*args, **kwargs))

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        return self._exposed(self._weights().named_buffers(*args, **kwargs))

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The copy's. To a module that holds this one, it is code without state."""
        if args or "destination" in kwargs:
            return super().state_dict(*args, **kwargs)
        return self._forwarded(self._weights().state_dict)(**kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._forwarded(self._weights().load_state_dict)(*args, **kwargs)

    def _forwarded(self, method: Callable[..., Any]) -> Callable[..., Any]:
        runner = self._runner
        target = runner.run_for_method if isinstance(runner, CaptureRunner) else None
        return forwarded(runner.source, method, runner.exposure, target)

    def _exposed(self, named: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        for name, tensor in named:
            self._runner.exposure.add(name, tensor)
            yield name, tensor

    def _weights(self) -> nn.Module:
        source = self._runner.source
        return source if isinstance(source, nn.Module) else nn.Module()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Does nothing: the copy's weights never need gradients."""
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Hands out no weight."""
        self._weights().zero_grad(set_to_none)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `to`, `cuda`, `half` and the like call."""
        weights = (*self._weights().parameters(), *self._weights().buffers())
        kinds = {(t.dtype, t.device) for t in weights if not t.is_quantized}
        probes = [torch.empty(0, dtype=dtype, device=device) for dtype, device in kinds]
        if all((fn(t).dtype, fn(t).device) == (t.dtype, t.device) for t in probes):
            return self
        if not isinstance(self._runner, CaptureRunner):
            raise RuntimeError(
                "This lowered module cannot change its device or its dtype. Convert the original "
                "model, and lower it again."
            )
        old, live = self._runner, self._runner.exposure.live()
        with torch.inference_mode(False):
            # What has been handed out must remain a part of the copy.
            twin = (old.source if old.exposure else snapshot(old.source))._apply(fn)  # type: ignore[no-untyped-call]
        self._runner = CaptureRunner(twin, old.settings)
        self._runner.exposure.take_over(old.exposure, live)
        self._types = self._types and dataclasses.replace(self._types, example=None)
        if self._shortcut:
            self._shortcut.veto[id(twin)] = None
        return self

    def _get_name(self) -> str:
        return "LoweredModule"

    def extra_repr(self) -> str:
        source = self._runner.source
        return str(getattr(source, "original_name", type(source).__name__))

    def __reduce__(self) -> tuple[Any, ...]:
        hooks = {name: x for name, x in vars(self).items() if name.startswith("_forward_") and x}
        return _load, (Format(), self._runner, self._types, self._other_methods()), hooks or None

    def __prepare_scriptable__(self) -> "LoweredModule":
        if self._types is None:
            raise RuntimeError("Give this lowered module example inputs before it is scripted")
        if not torch._jit_internal.is_ignored_fn(type(self).forward):
            # TorchScript looks for an uncompiled `forward` on the class.
            forward = scriptable_forward(self._runner, self._types)
            self.__class__ = type(type(self).__name__, (type(self),), {"forward": forward})
        return self

    def save(self, f: Any, _extra_files: Any = None) -> None:
        """What TorchScript's `save` calls."""
        with replacing(f) as path:
            self._script().save(path, _extra_files=_extra_files or {})

    def save_to_buffer(self, _extra_files: Any = None) -> bytes:
        return self._script().save_to_buffer(_extra_files=_extra_files or {})  # type: ignore[no-any-return]

    def _script(self) -> Any:
        methods = {name: method._saved() for name, method in self._other_methods().items()}
        if getattr(self._runner, "name", "forward") == "forward":
            methods = {"forward": self._saved()} | methods
        return assembled(methods)

    def _other_methods(self) -> dict[str, "LoweredModule"]:
        """Those that `to_glow` has lowered."""
        return {name: x for name, x in self._modules.items() if isinstance(x, LoweredModule)}

    def _saved(self) -> Method:
        if self._forward_hooks or self._forward_pre_hooks:
            raise SaveError("it has hooks. Register them on the model before you lower it")
        example = self._types.example if self._types else None
        if example is None:
            return self._runner.saved(flat)
        # A copy has no captures before its first call, nor has a module that was just changed.
        if isinstance(self._runner, CaptureRunner) and not self._runner.drafts():
            self._compile_ahead(example, (1, 0))
        return self._runner.saved(flat).with_examples(example.structure.fill(example.tensors()))

    def _compile_ahead(self, example: Example, fillings: tuple[int, int]) -> None:
        """There are no values, and zeros are bad divisors while ones may be bad indices."""
        first, second = (example.arguments(value) for value in fillings)
        try:
            self._compile_for(*first)
        except (RuntimeError, IndexError, torch.jit.Error):
            self._compile_for(*second)


def _load(
    _format: None, runner: Runner, types: CallTypes | None, methods: dict[str, LoweredModule]
) -> LoweredModule:
    lowered = LoweredModule(runner, types)
    lowered._modules.update(methods)
    return lowered


def _class_like(model: nn.Module) -> type[LoweredModule]:
    """Hugging Face's pipelines choose by the class's name, and by the signature of `forward`."""

    def forward(self: LoweredModule, /, *args: Any, **kwargs: Any) -> Any:
        return LoweredModule.forward(self, *args, **kwargs)

    with contextlib.suppress(ValueError):
        signature = inspect.signature(model.forward)
        own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        parameters = [own, *signature.parameters.values()]
        forward.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return type(type(model).__name__, (LoweredModule,), {"forward": forward})
