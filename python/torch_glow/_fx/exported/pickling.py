"""Pickles a graph with its example values, which a GraphModule's own pickle leaves out."""

import io
from typing import Any, cast

import torch
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule
from torch.fx._graph_pickler import GraphPickler, Options
from torch.fx.experimental.symbolic_shapes import ShapeEnv


class _Pickler(GraphPickler):
    def reducer_override(self, value: object) -> Any:
        # The base class refuses these, of which only the kind matters to a Program.
        if isinstance(value, torch.SymBool | torch.SymFloat):
            return float, ()
        return super().reducer_override(value)


def dump_graph(code: GraphModule) -> bytes:
    file = io.BytesIO()
    _Pickler(file, Options(ops_filter=None)).dump(code)
    return file.getvalue()


def load_graph(pickled: bytes) -> GraphModule:
    return cast(GraphModule, GraphPickler.loads(pickled, FakeTensorMode(shape_env=ShapeEnv())))
