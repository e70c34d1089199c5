"""The function-style switches of the original torch_glow. They read and write the settings."""

from collections.abc import Callable, Iterable

import torch

from torch_glow import _native
from torch_glow._settings import Backend, checked_operators, get_settings, update


def enableFusionPass() -> None:
    """Fuses each TorchScript graph that first runs from now on."""
    update(fusion=True)


def disableFusionPass() -> None:
    """Puts TorchScript back as it was. Groups that exist run their original nodes."""
    update(fusion=False)


def getFusionPassEnabled() -> bool:
    return get_settings().fusion


def setGlowBackend(name: str | Backend, num_devices: int | None = None) -> None:
    """Chooses the backend and, if it is given, the number of devices."""
    update(backend=name, **({} if num_devices is None else {"num_devices": num_devices}))


def getGlowBackendName() -> str:
    return get_settings().backend


def setGlowBackendNumDevices(num_devices: int | None) -> None:
    """On the CPU, each call gets one device's share of PyTorch's threads. None keeps the count."""
    if num_devices is not None:
        update(num_devices=num_devices)


def getGlowBackendNumDevices() -> int:
    return get_settings().num_devices


def setFusionBlocklist(names: Iterable[str]) -> None:
    """Keeps the operators with these qualified names, such as "aten::add", out of all groups."""
    update(blocklist=names)


def getFusionBlocklist() -> list[str]:
    return list(get_settings().blocklist)


def clearFusionBlocklist() -> None:
    update(blocklist=())


def setMinFusionGroupSize(nodes: int) -> None:
    """Leaves smaller groups to PyTorch. 0 is no limit."""
    update(min_fusion_group_size=nodes)


def setMaxFusionMergeSize(nodes: int) -> None:
    """Cuts larger groups into several. 0 is no limit."""
    update(max_fusion_merge_size=nodes)


def setFusionStartIndex(index: int) -> None:
    """Fuses no top-level node before this one."""
    update(fusion_start_index=index)


def setFusionEndIndex(index: int) -> None:
    """Fuses no top-level node from this one on."""
    update(fusion_end_index=index)


def clearFusionIndices() -> None:
    update(fusion_start_index=-1, fusion_end_index=-1)


def is_node_supported(node: torch.Node) -> bool:
    """Whether nodes like this one can be compiled. A given call may still be declined."""
    return _native.is_node_supported(node)


def glowCustomFuseDebug_(graph: torch.Graph, kinds: Iterable[str] | None = None) -> None:
    """Runs the pass on a graph in place. With `kinds`, it fuses exactly those, supported or not."""
    if not isinstance(graph, torch.Graph):
        raise TypeError(
            f"Expected a torch.Graph, such as a traced function's .graph, not {graph!r}"
        )
    _native.fuse(graph, None if kinds is None else list(checked_operators(kinds)))


def _setter(name: str, value: bool) -> Callable[[], None]:
    def switch() -> None:
        update(**{name: value})

    switch.__doc__ = f"Sets `{name}` to {value}."
    return switch


def _getter(name: str) -> Callable[[], bool]:
    def read() -> bool:
        return bool(getattr(get_settings(), name))

    read.__doc__ = f"The value of `{name}`."
    return read


enableFusionPass_DO_NOT_USE_THIS = enableFusionPass
setFusionBlacklist = setFusionBlocklist
getFusionBlacklist = getFusionBlocklist
clearFusionBlacklist = clearFusionBlocklist

enable_convert_to_fp16 = _setter("convert_to_fp16", True)
disable_convert_to_fp16 = _setter("convert_to_fp16", False)
get_convert_to_fp16 = _getter("convert_to_fp16")
enable_convert_fused_to_fp16 = _setter("convert_fused_to_fp16", True)
disable_convert_fused_to_fp16 = _setter("convert_fused_to_fp16", False)
get_convert_fused_to_fp16 = _getter("convert_fused_to_fp16")
enable_clip_fp16 = _setter("clip_fp16", True)
disable_clip_fp16 = _setter("clip_fp16", False)
get_clip_fp16 = _getter("clip_fp16")
enable_printing_jit_node_indices = _setter("print_jit_node_indices", True)
disable_printing_jit_node_indices = _setter("print_jit_node_indices", False)
enable_jit_vs_glow_compare = _setter("jit_vs_glow_compare", True)
disable_jit_vs_glow_compare = _setter("jit_vs_glow_compare", False)
enable_accept_all_layout = _setter("accept_all_layout", True)
disable_accept_all_layout = _setter("accept_all_layout", False)
enable_saturate_host = _setter("saturate_host", True)
disable_saturate_host = _setter("saturate_host", False)
enable_glow_tracing = _setter("glow_tracing", True)
disable_glow_tracing = _setter("glow_tracing", False)
enableDumpGlowDag = _setter("dump_glow_dag", True)
disableDumpGlowDag = _setter("dump_glow_dag", False)
