"""A capture of a Python model, as a graph to save."""

from typing import Any

import torch

from torch_glow._capture import Capture
from torch_glow._saving.methods import Draft, Variant
from torch_glow._saving.values import SaveError, stand_ins
from torch_glow._settings import Settings


def draft_of(capture: Capture, settings: Settings) -> Draft:
    if capture.example is None:
        raise SaveError("it takes a sparse or a nested tensor")
    if capture.outcome.edits_arguments:
        raise SaveError("it changes a list, a dict or an object that it is given")
    if capture.tags:
        raise SaveError("it reads an attribute of a tensor that it is given")
    graph: Any = capture.graph.copy()
    results = _take_results(graph)
    pairs = zip(results, capture.size_results, strict=True)
    tensors, values = stand_ins([_number(graph, x) if is_size else x for x, is_size in pairs])
    operands = capture.example.tensors()
    arguments = capture.example.structure.fill(operands)
    # A result may hold a container that the model was given.
    inputs = list(graph.inputs())[capture.owner is not None :]
    values.update(zip(map(id, operands), inputs, strict=False))
    conditions = {"written": tuple(capture.written), "draws": capture.draws}
    return Draft(
        Variant(graph, settings, capture.owner, capture.state, conditions),
        arguments,
        operands,
        capture.outcome.repeat(tensors, arguments),
        values,
        distinct=True,
        layouts=[[*sizes, *strides, offset] for sizes, strides, offset in capture.layout or ()],
    )


def _take_results(graph: Any) -> list[Any]:
    (result,) = graph.outputs()
    graph.eraseOutput(0)
    if not isinstance(result.type(), torch.TupleType):
        return [result]
    items = list(result.node().inputs())
    result.node().destroy()
    return items


def _number(graph: Any, size: Any) -> Any:
    return graph.insert(
        "aten::Float" if size.type().dtype().is_floating_point else "aten::Int", [size]
    )
