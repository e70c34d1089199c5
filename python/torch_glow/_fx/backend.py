"""The backend that `torch.compile(backend="glow")` finds through its entry point."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

from torch_glow import _native
from torch_glow._fx import nodes
from torch_glow._fx.decompose import decompositions
from torch_glow._fx.groups import Boxed
from torch_glow._fx.program import Program
from torch_glow._settings import FP16_SWITCHES, changed, get_settings

_OPTIONS = ("backend", "blocklist", "fp16", *FP16_SWITCHES, "num_devices", "strict")


def glow(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    **_inductor_arguments: Any,
) -> Callable[..., Any]:
    compiler = _Compiler(_overrides_of(options or {}))
    through_autograd = aot_autograd(
        inference_compiler=functools.partial(compiler.forward, is_inference=True),
        fw_compiler=functools.partial(compiler.forward, is_inference=False),
        bw_compiler=compiler.backward,
        partition_fn=min_cut_rematerialization_partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    return _native.watch_calls(_note_origin, lambda: through_autograd(module, example_inputs))


def _overrides_of(options: Mapping[str, Any]) -> dict[str, Any]:
    for name in options:
        if name not in _OPTIONS:
            raise ValueError(f"There is no option {name!r}. The options are {', '.join(_OPTIONS)}.")
    values = dataclasses.asdict(changed(get_settings(), **options))
    given = {name for name, value in options.items() if value is not None}
    if "fp16" in given:
        given.update(FP16_SWITCHES)
    return {name: value for name, value in values.items() if name in given}


def _note_origin(name: str) -> None:
    """Marks the nodes that an operator has just been traced into."""
    if (mode := get_proxy_mode()) is None:
        return
    for node in reversed(mode.tracer.graph.nodes):
        if nodes.ORIGIN in node.meta:
            return
        node.meta[nodes.ORIGIN] = name


class _Compiler:
    """Compiles what AOTAutograd makes of one of Dynamo's graphs."""

    def __init__(self, overrides: dict[str, Any]) -> None:
        self._overrides = overrides
        self._parameters: set[StorageWeakRef] = set()

    def forward(self, module: GraphModule, inputs: Sequence[Any], is_inference: bool) -> Boxed:
        placeholders = module.graph.find_nodes(op="placeholder")
        context = TracingContext.try_get()
        metadata = context and context.fw_metadata
        static = [placeholders[i] for i in metadata.static_input_indices] if metadata else []
        self._parameters = {
            _memory_of(node)
            for node, value in zip(placeholders, inputs, strict=True)
            if isinstance(value, nn.Parameter)
        }
        # An optimizer's graph is one for inference too, but all that it reads keeps changing.
        written = {_memory_of(node.args[0]) for node in module.graph.nodes if nodes.writes(node)}
        if is_inference and written.isdisjoint(self._parameters):
            for node in static:
                node.meta[nodes.WEIGHT] = nodes.Weight.LIVE
        return self._compile(module)

    def backward(self, module: GraphModule, inputs: Sequence[Any]) -> Boxed:
        return self._compile(module)

    def _compile(self, module: GraphModule) -> Boxed:
        for node in module.graph.find_nodes(op="placeholder"):
            if (memory := _memory_of(node)) and memory in self._parameters:
                node.meta[nodes.OWNER] = True
        for node in module.graph.find_nodes(op="get_attr"):
            if all(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users):
                node.meta[nodes.WEIGHT] = nodes.Weight.FROZEN
        program = Program(module, self._overrides)

        def run(inputs: list[Any]) -> Any:
            if torch._C._len_torch_dispatch_stack() and _is_first_call():
                return _Unwatched(program.module()).boxed_run(inputs)
            return program(inputs)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run


def _memory_of(node: Any) -> StorageWeakRef | None:
    value = nodes.value_of(node) if isinstance(node, Node) else None
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return None
    return StorageWeakRef(value.untyped_storage())


def _is_first_call() -> bool:
    """AOTAutograd checks custom operators on it, with a mode that would keep groups from running."""
    return type(_get_current_dispatch_mode()).__name__ == "_AnalyzeCustomOpInputOutputMode"


class _Unwatched(Interpreter):
    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        with _pop_mode_temporarily():
            return super().call_method(target, args, kwargs)
