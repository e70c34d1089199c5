"""Large graphs. `make stress-scale` also measures how their cost grows."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_glow
from tests.observing import compiled, counting
from tools.stress.child import in_child
from tools.stress.graphs import GRAPHS
from tools.stress.scale import cost
from tools.stress.ways import WAYS
from torch_glow import _native


def lower_on_a_small_stack(name):
    torch.set_num_threads(1)
    threading.stack_size(128 << 10)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(torch.no_grad()(cost), "lower", name, 1000).result()


@pytest.mark.parametrize("name", GRAPHS)
def test_a_thousand_nodes_on_a_small_stack(cpu_backend, name):
    in_child(lower_on_a_small_stack, name)


@torch.no_grad()
def assert_groups(way, name, nodes, groups):
    model, inputs = GRAPHS[name](nodes)
    fast = WAYS[way](model, inputs)
    with compiled() as growth:
        torch.testing.assert_close(fast(*inputs), model(*inputs))
    assert growth["compiled_runs"] == groups


@pytest.mark.parametrize("way", ["pass", "lower"])
def test_a_group_has_at_most_ten_thousand_nodes(way):
    assert_groups(way, "in_place", 10_002, 2)


def test_so_has_a_group_of_torch_compile(fresh_dynamo, monkeypatch):
    monkeypatch.setattr(_native, "MOST_GROUP_NODES", 10)
    assert_groups("compile", "chain", 24, 3)


def test_all_is_compiled_between_any_number_of_declined_nodes(backend):
    model, inputs = GRAPHS["declined"](4 * 200)
    report = torch_glow.explain(torch_glow.lower(model, inputs, backend=backend), *inputs)
    assert {leftover.kind for leftover in report.leftovers} == {"aten::index"}
    with counting() as growth:
        torch_glow.lower(model, inputs, backend=backend)
    assert growth["plans_compiled"] <= 2 * 200
