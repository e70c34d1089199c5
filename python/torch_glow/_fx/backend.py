"""The backend that `torch.compile(backend="glow")` finds through its entry point."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd import descriptors
from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta
from torch._functorch.partitioners import min_cut_rematerialization_partition, must_recompute
from torch._guards import TracingContext
from torch._inductor import config as inductor_config
from torch.fx import GraphModule, Interpreter, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves

from torch_glow import _native
from torch_glow._fx import direct, floats, nodes, offsets, writes
from torch_glow._fx.decompose import decompositions
from torch_glow._fx.groups import Boxed
from torch_glow._fx.program import Program, has_groups
from torch_glow._fx.saved import save_before_writes, save_channels_last
from torch_glow._settings import FP16_SWITCHES, changed, get_settings

aten = torch.ops.aten
_MERGED = (descriptors.SyntheticBaseAOTInput, descriptors.ViewBaseAOTInput)
_OPTIONS = ("backend", "blocklist", "fp16", *FP16_SWITCHES, "num_devices", "strict")


def glow(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    **_inductor_arguments: Any,
) -> Callable[..., Any]:
    compiler = _Compiler(module, example_inputs, _overrides_of(options or {}))
    general = _through_autograd(module, example_inputs, compiler)
    if compiler.keeps_writes:
        general = _through_autograd(module, example_inputs, compiler)
    if compiler.written or compiler.has_merged_inputs or compiler.fixed:
        general = _where_it_holds(general, module, example_inputs, compiler)
    if compiler.fuses_nothing:
        _LazyGraphModule.force_recompile(module)
        return _native.with_detour(module.forward, general, written=[], reports=False)
    if compiler.entry and not compiler.fixed:
        return _native.with_detour(compiler.entry, general, compiler.written, reports=True)
    return general


def _through_autograd(
    module: GraphModule, example_inputs: Sequence[Any], compiler: "_Compiler"
) -> Callable[..., Any]:
    through_autograd = aot_autograd(
        inference_compiler=functools.partial(compiler.forward, is_inference=True),
        fw_compiler=functools.partial(compiler.forward, is_inference=False),
        bw_compiler=compiler.backward,
        partition_fn=_partition,
        decompositions=decompositions() | floats.DECOMPOSITIONS,
        keep_inference_input_mutations=True,
        disable_functionalization=compiler.keeps_writes,
    )
    # Otherwise a draw that nobody reads is dropped, and all later numbers differ from eager's.
    with inductor_config.patch(fallback_random=True):
        return _native.watch_calls(_note_origin, lambda: through_autograd(module, example_inputs))


def _where_it_holds(
    compiled: Callable[..., Any],
    original: GraphModule,
    example_inputs: Sequence[Any],
    compiler: "_Compiler",
) -> Callable[..., Any]:
    """AOTAutograd's graph holds only where some inputs lie as its examples did, unchecked."""
    written, is_usable = compiler.written, not compiler.has_merged_inputs
    flatten = _flat if compiler.has_nested_inputs else tuple
    is_strict = compiler.overrides.get("strict")
    starts = [(place, flatten(example_inputs)[place].storage_offset()) for place in compiler.fixed]

    def run(*inputs: Any) -> Any:
        flat = flatten(inputs)
        if not is_usable or _native.writes_overlap(flat, written):
            reason = "a written input overlaps another"
        elif starts and any(flat[place].storage_offset() != start for place, start in starts):
            reason = "the graph was traced for another storage offset of an input"
        else:
            return compiled(*inputs)
        _native.count_fallback()
        outputs = original(*inputs)
        if is_strict or get_settings().strict:
            raise RuntimeError(f"torch_glow is in strict mode, and {reason}")
        return outputs

    return run


def _partition(joint: GraphModule, *args: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
    for node in joint.graph.nodes:
        # The backward graph would keep a copy of every draw whose operands it has.
        is_forward = node.meta.get("partitioner_tag") == "is_forward"
        if is_forward and nodes.is_seeded(node) and not must_recompute(node):
            node.meta["partitioner_tag"] = "must_be_in_forward"
    forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
    save_channels_last(forward, backward, kwargs["num_fwd_outputs"])
    save_before_writes(joint, forward, backward, kwargs["num_fwd_outputs"])
    return forward, backward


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

    def __init__(
        self, original: GraphModule, example_inputs: Sequence[Any], overrides: dict[str, Any]
    ) -> None:
        self.overrides = overrides
        self._are_parameters = [isinstance(x, nn.Parameter) for x in _flat(example_inputs)]
        self.has_nested_inputs = any(isinstance(x, list | tuple | dict) for x in example_inputs)
        self.written: list[int] = []  # Places among the flat inputs of Dynamo's graph.
        self.fixed: list[int] = []  # Those of the inputs whose storage offsets must stay.
        self.has_merged_inputs = False  # A written example overlaps another.
        self.keeps_writes = False  # The first trace sets it, to ask for a second.
        self.fuses_nothing = False
        self.entry: Callable[..., Any] | None = None  # It needs none of AOTAutograd's wrappers.
        self._original, self._input_types = original, list(map(type, example_inputs))
        self._parameters: set[StorageWeakRef | None] = set()

    def forward(self, module: GraphModule, inputs: Sequence[Any], is_inference: bool) -> Boxed:
        placeholders = [
            node
            for node in module.graph.find_nodes(op="placeholder")
            if not isinstance(node.meta.get("desc"), descriptors.ForwardTokenAOTInput)
        ]
        self.has_merged_inputs = any(isinstance(_source_of(x), _MERGED) for x in placeholders)
        self._parameters = {
            nodes.memory_of(node) for node in placeholders if self._is_parameter(node)
        }
        sources = map(_source_of, offsets.inputs_at_fixed_offsets(module.graph))
        self.fixed = [x.idx for x in sources if isinstance(x, descriptors.PlainAOTInput)]
        static = []
        if metadata := getattr(TracingContext.try_get(), "fw_metadata", None):
            static = [placeholders[place] for place in metadata.static_input_indices]
            self.written = [
                source.idx
                for node, info in zip(placeholders, metadata.input_info, strict=False)
                if info.mutates_data
                and isinstance(source := _source_of(node), descriptors.PlainAOTInput)
            ]
        # An optimizer's graph is one for inference too, but all that it reads keeps changing.
        written = {
            nodes.memory_of(node.args[0]) for node in module.graph.nodes if nodes.writes(node)
        }
        if is_inference and written.isdisjoint(self._parameters):
            for node in static:
                node.meta[nodes.WEIGHT] = nodes.Weight.LIVE
        if is_inference and metadata and direct.is_plain(module.graph, metadata, self._input_types):
            return self._compile_plain(module, metadata)
        return _boxed(self._compile(module))

    def _compile_plain(self, module: GraphModule, metadata: ViewAndMutationMeta) -> Boxed:
        if (
            not self.keeps_writes
            and writes.copies_an_input(module.graph, metadata)
            and not writes.writes_with_changing_float(self._original.graph)
        ):
            self.keeps_writes = True
            return module  # It is never called.
        if self.keeps_writes:
            writes.make_views_late(module.graph)
        direct.return_inputs_themselves(module.graph, metadata)
        program = self._compile(module)
        self.fuses_nothing = not has_groups(program.module())
        self.entry = direct.direct_entry(module.graph, metadata, program.module())
        return _boxed(program)

    def backward(self, module: GraphModule, inputs: Sequence[Any]) -> Boxed:
        for node in module.graph.find_nodes(op="placeholder"):
            if not isinstance(_source_of(node), descriptors.TangentAOTInput):
                node.meta[nodes.SAVED] = True
        return _boxed(self._compile(module))

    def _is_parameter(self, placeholder: Node) -> bool:
        source = _source_of(placeholder)
        if isinstance(source, descriptors.PlainAOTInput):
            return self._are_parameters[source.idx]
        return isinstance(source, descriptors.ParamAOTInput)

    def _compile(self, module: GraphModule) -> Program:
        for node in module.graph.find_nodes(op="placeholder"):
            if (memory := nodes.memory_of(node)) and memory in self._parameters:
                node.meta[nodes.OWNER] = True
        for node in module.graph.find_nodes(op="get_attr"):
            if all(user.target is aten.lift_fresh_copy.default for user in node.users):
                node.meta[nodes.WEIGHT] = nodes.Weight.FROZEN
        return Program(module, self.overrides)


def _boxed(program: Program) -> Boxed:
    def run(inputs: list[Any]) -> Any:
        if torch._C._len_torch_dispatch_stack() and _is_first_call():
            return _Unwatched(program.module()).boxed_run(inputs)
        return program(inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _flat(inputs: Sequence[Any]) -> tuple[Any, ...]:
    """As AOTAutograd numbers them. Compiled autograd passes its tensors in one list."""
    return tuple(tree_leaves(list(inputs)))


def _source_of(placeholder: Node) -> object:
    source = placeholder.meta.get("desc")
    while isinstance(source, descriptors.SubclassGetAttrAOTInput):
        source = source.base
    return source


def _is_first_call() -> bool:
    """AOTAutograd checks custom operators on it, with a mode that keeps groups from running."""
    return type(_get_current_dispatch_mode()).__name__ == "_AnalyzeCustomOpInputOutputMode"


class _Unwatched(Interpreter):
    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        with _pop_mode_temporarily():
            return super().call_method(target, args, kwargs)
