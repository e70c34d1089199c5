"""Runs a model's other methods, such as `generate`, on its private copy.

What they do to the copy is followed, and their calls of a Python model go to its compiled code.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn

from torch_glow._exposure import Exposure, Interlude

Target = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]


class _Diversion(NamedTuple):
    model: nn.Module
    target: Target
    interlude: Interlude


class _Current(threading.local):
    diversion: _Diversion | None = None


_current = _Current()


@contextmanager
def _diverting(diversion: _Diversion | None) -> Iterator[None]:
    outer, _current.diversion = _current.diversion, diversion
    try:
        yield
    finally:
        _current.diversion = outer


def _call(model: nn.Module, part: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    diversion = _current.diversion
    if diversion is None or diversion.model is not model:
        return part._call_impl(*args, **kwargs)  # type: ignore[no-untyped-call]
    with diversion.interlude(), _diverting(None):
        return diversion.target(part, args, kwargs)


def _prepare(model: nn.Module) -> None:
    # Hugging Face's `generate` calls an encoder by itself.
    get_encoder = getattr(model, "get_encoder", lambda: model)
    for part in model, get_encoder():
        # This is where `Module.compile` puts its code, and copies leave it out.
        if isinstance(part, nn.Module) and part._compiled_call_impl is None:
            part._compiled_call_impl = functools.partial(_call, model, part)


def forwarded(
    model: nn.Module, method: Callable[..., Any], exposure: Exposure, target: Target | None
) -> Callable[..., Any]:
    """The method, with its calls of the model and of its encoder going to `target`, if any."""

    @functools.wraps(method)
    def forwarded_method(*args: Any, **kwargs: Any) -> Any:
        if target:
            _prepare(model)
        with (
            exposure.lent() as interlude,
            _diverting(_Diversion(model, target, interlude) if target else None),
        ):
            result = method(*args, **kwargs)
        exposure.add_result(result)
        return result

    return forwarded_method
