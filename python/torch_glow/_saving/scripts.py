"""Pickles the ScriptModule or the ScriptFunction that was lowered, as a TorchScript file."""

import io
from dataclasses import dataclass
from typing import Any

import torch
from torch.jit._recursive import wrap_cpp_module

from torch_glow import _native
from torch_glow._saving import files
from torch_glow._saving.embedded import methods_in

# A trace holds Python's numbers as tensors. In a file these would forget what they stand for, and
# `integers * 0.5` would come back as float64.
_NUMBER = "glow::python_number"


@dataclass(frozen=True)
class ScriptPickle:
    """Is unpickled as a copy of the source."""

    source: Any

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        files.save(_with_marked_numbers(self.source), file)
        return load_script, (file.getvalue(),)


def load_script(saved: bytes) -> Any:
    module = files.load(io.BytesIO(saved))
    for _, graph in methods_in(module):
        for node in graph.findAllNodes(_NUMBER):
            with graph.insert_point_guard(node):
                _replace(node, _native.insert_python_number(graph, node.input().toIValue()))
    return module


def _with_marked_numbers(source: Any) -> Any:
    if isinstance(source, torch.jit.ScriptFunction):
        function: Any = source
        if not _numbers_in(graph := function.inlined_graph):
            return source
        _mark_numbers(graph)
        return torch._C._create_function_from_graph(function.name, graph)
    if not any(_numbers_in(graph) for _, graph in methods_in(source)):
        return source
    twin = wrap_cpp_module(_native.clone_types(source._c))  # type: ignore[no-untyped-call]
    for _, graph in methods_in(twin):
        _mark_numbers(graph)
    return twin


def _numbers_in(graph: Any) -> list[Any]:
    constants = graph.findAllNodes("prim::Constant")
    tensors = [node for node in constants if node.output().type().kind() == "TensorType"]
    return [n for n in tensors if n.hasAttribute("value") and not _native.is_tensor_constant(n)]


def _mark_numbers(graph: Any) -> None:
    for node in _numbers_in(graph):
        with graph.insert_point_guard(node):
            _replace(node, graph.insert(_NUMBER, [graph.insertConstant(node.output().toIValue())]))


def _replace(node: Any, value: Any) -> None:
    node.output().replaceAllUsesWith(value)
    node.destroy()
