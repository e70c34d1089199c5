from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from torch_glow._settings import Settings

_T = TypeVar("_T")

GUARD_FAILED: str

def get_settings() -> dict[str, Any]: ...
def set_settings(value: Settings, /) -> None: ...
def built_backends() -> list[str]: ...
def operator_names() -> list[str]: ...
def stats() -> dict[str, int]: ...
def count_fallback() -> None: ...
def observe(
    action: Callable[[], _T], /
) -> tuple[
    _T, list[tuple[str, tuple[str, ...], int, tuple[str, ...]]], list[tuple[str, str, str]]
]: ...
def fuse(graph: torch.Graph, kinds: list[str] | None, /) -> None: ...
def fused_copy(
    graph: torch.Graph, module: torch._C.ScriptModule, settings: Settings, /
) -> torch.Graph: ...
def is_node_supported(node: torch.Node) -> bool: ...
def is_tensor_constant(node: torch.Node, /) -> bool: ...

class Method:
    def __init__(
        self,
        graph: torch.Graph,
        schema: torch.FunctionSchema | None,
        module: torch._C.ScriptModule | None,
        settings: Settings | None,
    ) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

class FastCall:
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

def set_shortcut(
    target: FastCall,
    method: Method,
    examples: Sequence[torch.Tensor],
    hooks: Sequence[dict[int, Any]],
    rebuild: Callable[[Any], Any] | None,
    retry: bool,
    /,
) -> None: ...
