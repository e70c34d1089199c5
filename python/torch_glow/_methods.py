"""Lets a model's other methods, such as `generate`, reach its compiled code.

Such a method runs in Python on the private copy, and its calls of the model are diverted.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

Diversion = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]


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
