"""The names that reports give to the parts of a user's model."""

from types import FrameType

from torch import nn

from torch_glow import _native

_MODULE_CALL = nn.Module._call_impl.__code__


def as_text(name: str) -> str:
    """A file's name may hold lone surrogates, which the native module cannot take."""
    return name.encode(errors="backslashreplace").decode()


def report_whole_call(module: nn.Module, reason: str) -> None:
    """Tells `explain` that PyTorch runs all of this module's `forward`."""
    code = getattr(module.forward, "__code__", None)
    source = f"{code.co_filename}:{code.co_firstlineno}" if code else ""
    kind = f"{type(module).__name__}.forward"
    _native.FxLeftovers([(as_text(kind), as_text(reason), as_text(source), "")]).report()


class ModuleMarker:
    """Makes each traced node remember its module. It is given the events of `sys.setprofile`."""

    def __init__(self, model: nn.Module) -> None:
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._stack = [""]

    def on_event(self, frame: FrameType, event: str) -> None:
        if frame.f_code is not _MODULE_CALL or event not in ("call", "return"):
            return
        if event == "call":
            self._stack.append(self._paths.get(id(frame.f_locals["self"]), self._stack[-1]))
        else:
            self._stack.pop()
        _native.trace_as_module(as_text(self._stack[-1]))
