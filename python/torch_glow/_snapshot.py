"""Private copies of a model and its weights, which nothing else can change."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from torch_glow import _native
from torch_glow._closures import Closures

_Module = TypeVar("_Module", bound=nn.Module)
_BUILT_IN = set(vars(nn.Module()))
_HOOK_TABLES = [name for name in _BUILT_IN if name.startswith("_forward_")]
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


def snapshot(model: _Module) -> _Module:
    """A deep copy whose weights need no gradients."""
    with torch.inference_mode(False), torch.no_grad():
        # Pruning and weight_norm leave computed weights behind, which deepcopy refuses.
        held = {id(tensor): tensor for _, tensor in held_tensors(model)}
        memo: dict[int, Any] = {
            key: tensor.clone() for key, tensor in held.items() if not tensor.is_leaf
        }
        memo |= _bulk_copies(model, held.values())
        memo |= {id(item): item for item in held_objects(model) if _native.is_packed(item)}
        closures = Closures(model, held.keys())
        memo |= closures.twins
        shared: dict[int, Any] = {}
        try:
            twin = copy.deepcopy(model, copies := dict(memo))
        except (TypeError, RuntimeError):
            shared = _uncopyable_attributes(model, memo)
            twin = copy.deepcopy(model, copies := memo | shared)
        _copy_graph_hooks(model, copies)
        _copy_packed(twin)
        closures.fill(copies)
        # A ScriptModule copies its weights without telling the memo.
        for tensor in [*copies.values(), *(tensor for _, tensor in held_tensors(twin))]:
            if isinstance(tensor, Tensor) and tensor.requires_grad and id(tensor) not in shared:
                tensor.detach_()
    return twin


def make_writable(model: nn.Module) -> None:
    """A capture runs outside inference mode, and may write what a method has made in that mode."""
    for module in model.modules():
        for table in vars(module), module._buffers:
            for name, held in list(table.items()):
                if type(held) is not Tensor or not held.is_inference():
                    continue
                if held.layout == torch.strided and not (held.is_quantized or held.is_nested):
                    place = held.storage_offset(), held.shape, held.stride()
                    table[name] = held.new_empty(0).set_(held.untyped_storage(), *place)


def is_users_hook(hook: object) -> bool:
    return not getattr(hook, "__module__", "").startswith("torch.export")


def _copy_graph_hooks(model: nn.Module, copies: dict[int, Any]) -> None:
    """The deep copy of a GraphModule has none."""
    for module in model.modules():
        if isinstance(module, torch.fx.GraphModule) and id(module) in copies:
            for name in _HOOK_TABLES:
                own = {key: x for key, x in getattr(module, name).items() if is_users_hook(x)}
                getattr(copies[id(module)], name).update(copy.deepcopy(own, copies))


def _copy_packed(twin: nn.Module) -> None:
    """PyTorch's copy of a packed object would share its bias with the original."""
    packed = {id(item): item for item in held_objects(twin) if _native.is_packed(item)}
    copies = {key: _native.clone_packed(item) for key, item in packed.items()}
    for table in map(vars, twin.modules()):
        table.update({name: copies[id(item)] for name, item in table.items() if id(item) in copies})


def _bulk_copies(model: nn.Module, held: Iterable[Tensor]) -> dict[int, Any]:
    """A memo for deepcopy with the large weights, which are cloned much faster together."""
    scripts = {id(part._c): _native.clone_script(part._c) for part in scripted_parts(model)}
    if isinstance(model, torch.jit.ScriptModule):
        return scripts
    # Unlike other tensors, parameters never share their copies' storage.
    weights = [tensor for tensor in held if type(tensor) is nn.Parameter]
    pairs = zip(weights, _native.clone_bulk(weights), strict=True)
    return scripts | {id(old): nn.Parameter(new, False) for old, new in pairs if new is not None}


def _uncopyable_attributes(model: nn.Module, memo: dict[int, Any]) -> dict[int, Any]:
    """Such as locks and open files, which the copy shares."""
    known = memo | {id(item): item for item in (*model.modules(), *model.parameters())}
    shared = {}
    for module in model.modules():
        for value in vars(module).values():
            try:
                copy.deepcopy(value, dict(known))
            except (TypeError, RuntimeError):
                shared[id(value)] = value
    return shared


def storages_of(tensors: Iterable[Tensor]) -> set[StorageWeakRef]:
    dense = (tensor for tensor in tensors if tensor.layout == torch.strided)
    return {StorageWeakRef(t.untyped_storage()) for t in dense}  # type: ignore[no-untyped-call]
