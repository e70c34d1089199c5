"""Private copies of a model and its weights, which nothing else can change."""

import copy
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torch_glow import _native
from torch_glow._closures import Closures
from torch_glow._held import held_objects, held_tensors, scripted_parts
from torch_glow._reach import reachable

_Module = TypeVar("_Module", bound=nn.Module)
_HOOK_TABLES = [name for name in vars(nn.Module()) if name.startswith("_forward_")]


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
        memo |= _markers(model)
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


def _markers(model: nn.Module) -> dict[int, Any]:
    """A bare `object` is only there to be told by `is`, which its copy would fail."""
    held = (item for module in model.modules() for item in reachable(vars(module)))
    return {id(item): item for item in held if type(item) is object}


def counting_alias(tensor: Tensor) -> Tensor | None:
    """An ordinary tensor that lies where an inference tensor does, if that says all about it."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    if (
        not is_plain
        or tensor.is_quantized
        or tensor.is_nested
        or tensor.is_conj()
        or tensor.is_neg()
    ):
        return None
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.new_empty(0).set_(tensor.untyped_storage(), *place)


def make_writable(model: nn.Module) -> None:
    """A capture runs outside inference mode, and may write what a method has made in that mode."""
    for module in model.modules():
        for table in vars(module), module._buffers:
            for name, held in list(table.items()):
                if type(held) is not Tensor or not held.is_inference():
                    continue
                if (alias := counting_alias(held)) is not None:
                    table[name] = alias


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
