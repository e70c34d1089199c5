"""Ways for tests to see what ran."""

import contextlib
import os
import subprocess
import sys
import textwrap

import torch

import torch_glow
from torch_glow.testing import fusion_groups


@contextlib.contextmanager
def counting():
    """Yields a dict that holds, after the block, how much each counter grew."""
    before, growth = torch_glow.stats(), {}
    yield growth
    growth.update({name: count - before[name] for name, count in torch_glow.stats().items()})


@contextlib.contextmanager
def compiled():
    """Asserts that a backend runs in the block, and that PyTorch runs no group."""
    with counting() as growth:
        yield growth
    assert growth["compiled_runs"] > 0
    assert growth["fallback_runs"] == 0


@contextlib.contextmanager
def falling_back():
    with counting() as growth:
        yield growth
    assert growth["fallback_runs"] > 0


def traced(function, *inputs):
    return torch_glow.jit.trace(function, inputs, check_trace=False)


def scripted(function):
    """Scripting one function twice gives one executor, whose plans a test must not inherit."""
    graph = torch_glow.jit.script(function).graph.copy()
    return torch._C._create_function_from_graph(function.__name__, graph)


def executed_graph(script, *inputs):
    script(*inputs)
    return torch.jit.last_executed_optimized_graph()


def kinds(block):
    return [node.kind() for node in block.nodes() if node.kind() != "prim::Constant"]


def group_kinds(graph):
    return [kinds(group.g("Subgraph")) for group in fusion_groups(graph)]


def run_python(program):
    """Runs a program in a new process that imports this same torch_glow."""
    paths = os.pathsep.join(path for path in sys.path if path)
    return subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(program)],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
