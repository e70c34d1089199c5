"""Lists the tensors, packed weights and scripts that a module holds."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from torch_glow import _native

_BUILT_IN = set(vars(nn.Module()))
_MAX_NESTING = 4  # Containers may hold themselves.


def held_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, buffers and the tensors in plain attributes, with their paths."""
    for path, module in model.named_modules():
        plain = {name: value for name, value in vars(module).items() if name not in _BUILT_IN}
        for table in (module._parameters, module._buffers, plain, _script_attributes(module)):
            for name, value in table.items():
                yield from _tensors_in(value, f"{path}.{name}".lstrip("."), _MAX_NESTING)


def _script_attributes(module: nn.Module) -> dict[str, Any]:
    """A ScriptModule's plain attributes, which Python's `vars` does not show."""
    if not isinstance(module, torch.jit._script.RecursiveScriptModule):
        return {}
    listed = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]  # type: ignore[attr-defined]
    known = {*module._parameters.keys(), *module._buffers.keys()}
    return {name: value for name, value in listed if name not in known}


def tensors_in(value: object) -> Iterator[Tensor]:
    """Those of a module or a container."""
    if isinstance(value, nn.Module):
        return (tensor for _, tensor in held_tensors(value))
    return (tensor for _, tensor in _tensors_in(value, "", _MAX_NESTING))


def held_objects(model: nn.Module) -> Iterator[torch.ScriptObject]:
    """Such as the packed weights of quantized layers. A ScriptModule's are not among them."""
    for module in model.modules():
        yield from (item for item in vars(module).values() if type(item) is torch.ScriptObject)


def packed_biases(model: nn.Module) -> Iterator[Tensor]:
    """Quantized layers keep them with their packed weights, and their `bias()` gives no copy."""
    for module in model.modules():
        for item in (vars(module) | _script_attributes(module)).values():
            is_packed = type(item) is torch.ScriptObject and _native.is_packed(item)
            if is_packed and hasattr(item, "bias") and isinstance(bias := item.bias(), Tensor):
                yield bias


def scripted_parts(module: nn.Module) -> list[torch.jit.ScriptModule]:
    if isinstance(module, torch.jit.ScriptModule):
        return [module]
    return [part for child in module.children() for part in scripted_parts(child)]


def _tensors_in(value: object, path: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif depth > 0 and isinstance(value, list | tuple | dict):
        # A key may be a traced size, which must not be read.
        for number, item in enumerate(value.values() if isinstance(value, dict) else value):
            if isinstance(item, Tensor | list | tuple | dict):
                yield from _tensors_in(item, f"{path}[{number}]", depth - 1)


def storages_of(tensors: Iterable[Tensor]) -> set[StorageWeakRef]:
    dense = (tensor for tensor in tensors if tensor.layout == torch.strided)
    return {StorageWeakRef(t.untyped_storage()) for t in dense}  # type: ignore[no-untyped-call]
