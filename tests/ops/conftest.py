import pytest
import torch

import torch_glow
from tools.opcheck.compare import copy_tensors, expect_same_effects


@pytest.fixture(autouse=True)
def fusion(fresh_state):
    torch_glow.enableFusionPass()
    with torch.no_grad():
        yield


@pytest.fixture
def like_eager(backend):
    """Traces a function and calls it four times. A backend has to run it all, as eager would."""

    def run(function, *inputs, scripted=False):
        if scripted:
            fused = torch_glow.jit.script(function)
        else:
            fused = torch_glow.jit.trace(function, copy_tensors(inputs), check_trace=False)
        theirs = copy_tensors(inputs)
        expected = function(*theirs)
        kinds = {node.kind() for node in fused.graph_for(*copy_tensors(inputs)).nodes()}
        assert kinds - {"prim::Constant", "prim::TupleConstruct"} == {"glow::FusionGroup"}
        for _ in range(4):
            ours, before = copy_tensors(inputs), torch_glow.stats()
            actual = fused(*ours)
            after = torch_glow.stats()
            assert after["compiled_runs"] > before["compiled_runs"]
            assert after["fallback_runs"] == before["fallback_runs"]
            expect_same_effects(actual, ours, expected, theirs, function, inputs)
        return actual

    return run
