"""Makes the graph that is compiled for a method of a ScriptModule."""

from typing import Any

import torch

from torch_glow import _native
from torch_glow._saving.values import insert


def owned_graph(graph: torch.Graph) -> torch.Graph:
    """An inlined copy that shares no tensor constant with the user."""
    graph = graph.copy()
    torch._C._jit_pass_inline(graph)
    _native.own_constants(graph, [])
    return graph


def with_hooks(forward: Any, module: Any) -> Any:
    """A ScriptModule's own hooks are no part of its `forward`."""
    before, after = module._get_forward_pre_hooks(), module._get_forward_hooks()
    if not before and not after:
        return forward
    graph: Any = torch.Graph()
    owner, *inputs = (graph.addInput().setType(value.type()) for value in forward.inputs())

    def call(hook: Any, *rest: Any) -> Any:
        kind = torch.TupleType([value.type() for value in inputs])
        given = insert(graph, "prim::TupleConstruct", inputs, kind).output()
        (answer,) = graph.insertGraph(hook.graph, [owner, given, *rest])
        return None if answer.type().kind() == "NoneType" else answer

    for hook in before:
        if (answer := call(hook)) is None:
            continue
        inputs = [answer]
        if isinstance(answer.type(), torch.TupleType):
            parts = insert(graph, "prim::TupleUnpack", inputs, *answer.type().elements())
            inputs = list(parts.outputs())
    (result,) = graph.insertGraph(forward, [owner, *inputs])
    for hook in after:
        result = call(hook, result) or result
    graph.registerOutput(result)
    return graph
