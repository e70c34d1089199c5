"""Lets a model's other methods, such as `generate`, reach its compiled code.

Such a method runs in Python on the private copy, and its calls of the model are diverted.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from torch_glow._outcome import can_change

Diversion = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_UNREAD = set(vars(nn.Module())) - {"_parameters", "_buffers", "_modules", *_HOOKS}
_MAX_NESTING = 3  # Reaches a configuration's own tables, but not all that a tokenizer holds.


class _Current(threading.local):
    diversion: tuple[nn.Module, Diversion] | None = None


_current = _Current()


@contextmanager
def _diverting(diversion: tuple[nn.Module, Diversion] | None) -> Iterator[None]:
    outer, _current.diversion = _current.diversion, diversion
    try:
        yield
    finally:
        _current.diversion = outer


def _call(model: nn.Module, part: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    diversion = _current.diversion
    if diversion is None or diversion[0] is not model:
        return part._call_impl(*args, **kwargs)  # type: ignore[no-untyped-call]
    with _diverting(None):
        return diversion[1](part, args, kwargs)


def diverted(model: nn.Module, method: Callable[..., Any], target: Diversion) -> Callable[..., Any]:
    """The method, with its calls of the model and of its encoder going to `target`."""

    @functools.wraps(method)
    def diverted_method(*args: Any, **kwargs: Any) -> Any:
        # Hugging Face's `generate` calls an encoder by itself.
        get_encoder = getattr(model, "get_encoder", lambda: model)
        for part in model, get_encoder():
            # This is where `Module.compile` puts its code, and copies leave it out.
            if isinstance(part, nn.Module) and part._compiled_call_impl is None:
                part._compiled_call_impl = functools.partial(_call, model, part)
        with _diverting((model, target)):
            return method(*args, **kwargs)

    return diverted_method


class Attributes:
    """What a model's Python code could read at one time. A method may change it before a call."""

    def __init__(self, model: nn.Module) -> None:
        found: dict[int, Any] = {}
        for module in model.modules():
            found[id(module)] = vars(module)
            for name, value in vars(module).items():
                if name not in _UNREAD:
                    _find_tables(value, found, _MAX_NESTING)
        self._tables = list(found.values())
        self._copies = [dict(t) if isinstance(t, dict) else t.copy() for t in self._tables]

    def are_unchanged(self) -> bool:
        try:
            return self._tables == self._copies
        except (RuntimeError, ValueError):
            # Two tensors or arrays were compared, so one has been replaced.
            return False


def _find_tables(value: object, found: dict[int, Any], depth: int) -> None:
    if depth == 0 or id(value) in found or callable(value) or isinstance(value, Tensor):
        return
    if not isinstance(value, tuple):
        if not can_change(value):
            return
        value = found[id(value)] = value if isinstance(value, list | set | dict) else vars(value)
    for item in value.values() if isinstance(value, dict) else value:
        _find_tables(item, found, depth - 1)
