"""TorchScript's `save` and `load`, for models with lowered parts and for files that are damaged."""

import os
import warnings
from typing import Any

import torch
from torch.jit import _serialization
from torch.jit._recursive import wrap_cpp_module

from torch_glow._saving.embedded import assembled, has_sites, without_callbacks
from torch_glow._saving.methods import Variant, script_method
from torch_glow._saving.replacing import replacing

# In PyTorch's messages for a bad archive, a short file, a seek to before a buffer's start, and a
# field of the wrong type.
_READ_ERRORS = (
    "PytorchStreamReader",
    "istream reader failed",
    "Invalid argument",
    "INTERNAL ASSERT",
)


def save(m: Any, f: Any, _extra_files: dict[str, Any] | None = None) -> None:
    """Writes a lowered module, a ScriptModule or a ScriptFunction to a path or a binary file."""
    # `to_glow_selective` in place leaves a lowered module's call there.
    lowered = getattr(getattr(m, "__dict__", {}).get("forward"), "__self__", None)
    if isinstance(m, torch.jit.ScriptModule):
        m = lowered if hasattr(lowered, "save_to_buffer") else without_callbacks(m)
    elif isinstance(m, torch.jit.ScriptFunction) and has_sites(m.inlined_graph):
        forward = script_method(m.schema, Variant(m.inlined_graph, settings=None))
        m = wrap_cpp_module(assembled({"forward": forward}))  # type: ignore[no-untyped-call]
    elif not hasattr(type(m), "save_to_buffer"):
        raise TypeError(f"Lower, trace or script this {type(m).__name__} before you save it")
    if isinstance(f, str | os.PathLike):
        with replacing(f) as path:
            m.save(path, _extra_files=_extra_files or {})
    else:
        f.write(m.save_to_buffer(_extra_files=_extra_files or {}))


def load(
    f: Any,
    map_location: Any = None,
    _extra_files: dict[str, Any] | None = None,
    _restore_shapes: bool = False,
) -> Any:
    """Reads a ScriptModule from a path or a binary file. One that was saved lowered still is."""
    try:
        # State that was made in inference mode could not be written outside it.
        with torch.inference_mode(False), warnings.catch_warnings():
            # Its advice, torch.export, cannot keep a module lowered.
            warnings.filterwarnings("ignore", "`torch.jit.load` is deprecated")
            return _serialization.load(f, map_location, _extra_files, _restore_shapes)  # type: ignore[no-untyped-call]
    except (RuntimeError, OSError) as error:
        if not any(sign in str(error) for sign in _READ_ERRORS):
            raise
        name = repr(os.fspath(f)) if isinstance(f, str | os.PathLike) else "The file"
        if "failed locating file" in str(error):
            raise RuntimeError(f"{name} is an archive, but was not written by jit.save") from error
        raise RuntimeError(f"{name} is truncated or damaged, or is no saved module") from error
