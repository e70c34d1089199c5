"""Calls a graph for inference without AOTAutograd's wrappers, where they have nothing to do.

They cost 2 us, and as much again for each result that is a view of an input.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch._aot_autograd import descriptors, runtime_wrappers
from torch._functorch._aot_autograd.schemas import OutputType, ViewAndMutationMeta
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node

from torch_glow._fx import nodes
from torch_glow._fx.program import entry_of

# A dimension that a result is marked with stays dynamic in the graph after a break.
_MARK_DYNAMIC = getattr(
    runtime_wrappers, "mark_dynamo_propagated_dynamic_indices", None
) or getattr(runtime_wrappers, "maybe_mark_dynamic_helper", None)


def is_plain(graph: Graph, metadata: ViewAndMutationMeta, input_types: list[type]) -> bool:
    """Whether it has the inputs and the results of Dynamo's graph, and makes all its writes."""
    inputs = [node.meta.get("desc") for node in graph.find_nodes(op="placeholder")]
    results = list(graph.output_node().meta.get("desc") or ())
    return (
        set(input_types) <= {Tensor, nn.Parameter, *nodes.NUMBERS}
        and inputs == [descriptors.PlainAOTInput(place) for place in range(len(input_types))]
        and results == [descriptors.PlainAOTOutput(i) for i in range(len(metadata.output_info))]
        and metadata.grad_enabled_mutation is None
        and not any(
            info.mutates_metadata or info.mutation_inductor_storage_resize
            for info in metadata.input_info
        )
    )


def return_inputs_themselves(graph: Graph, metadata: ViewAndMutationMeta) -> None:
    """A functional graph returns the new value of a written input, which takes a second copy."""
    inputs: Any = graph.find_nodes(op="placeholder")
    output = graph.output_node()
    output.args = (
        tuple(
            inputs[info.base_idx] if info.output_type is OutputType.is_input else result
            for result, info in zip(_results_of(graph), metadata.output_info, strict=True)
        ),
    )


def views_of_inputs(graph: Graph, metadata: ViewAndMutationMeta) -> list[tuple[Node, Node]]:
    """The results that are such views in eager, each with its input."""
    inputs: Any = graph.find_nodes(op="placeholder")
    return [
        (result, inputs[info.base_idx])
        for result, info in zip(_results_of(graph), metadata.output_info, strict=True)
        if info.output_type is OutputType.alias_of_input
    ]


def direct_entry(
    graph: Graph, metadata: ViewAndMutationMeta, compiled: GraphModule
) -> Callable[..., Any] | None:
    """None if the wrappers are needed. `graph` is plain, and `compiled` has its groups."""
    views = views_of_inputs(graph, metadata)
    # Eager's views are made in the caller's gradient mode, which must then stay as it is.
    if views and torch.is_grad_enabled() and any(x.requires_grad for x in metadata.input_info):
        return None
    for view, base in views:
        if nodes.value_of(base).requires_grad or nodes.memory_of(view) != nodes.memory_of(base):
            return None
    # The wrappers check on the first call that a custom operator keeps to its schema.
    operators = (node.target for node in graph.nodes if isinstance(node.target, OpOverload))
    if any(operator.namespace not in ("aten", "prims") for operator in operators):
        return None
    entry = entry_of(compiled, keeps_grad_mode=bool(views))
    axes = [(i, x.dynamic_dims) for i, x in enumerate(metadata.output_info) if x.dynamic_dims]
    if not axes:
        return entry
    if (mark := _MARK_DYNAMIC) is None:
        return None

    def marking(*inputs: Any) -> Any:
        results = entry(*inputs)
        for place, dynamic in axes:
            mark(results[place], dynamic)
        return results

    return marking


def _results_of(graph: Graph) -> Any:
    return graph.output_node().args[0]
