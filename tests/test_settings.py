import dataclasses
import pickle

import pytest
import torch

import torch_glow
from tests.observing import compiled, counting, traced
from torch_glow import _native


def executor_state():
    state = torch._C._jit_set_profiling_executor(True), torch._C._jit_set_profiling_mode(True)
    torch._C._jit_set_profiling_executor(state[0])
    torch._C._jit_set_profiling_mode(state[1])
    return state


def test_python_and_the_native_module_have_the_same_settings():
    assert list(_native.get_settings()) == [f.name for f in dataclasses.fields(torch_glow.Settings)]


def test_defaults():
    assert not torch_glow.getFusionPassEnabled()
    assert torch_glow.getGlowBackendName() == "Auto"
    assert torch_glow.getGlowBackendNumDevices() == 1
    assert torch_glow.getFusionBlocklist() == []
    assert not torch_glow.get_convert_to_fp16()


def test_backend_and_device_count_are_set_and_put_back(backends):
    name, count = torch_glow.getGlowBackendName(), torch_glow.getGlowBackendNumDevices()
    x = torch.randn(100_003)
    torch_glow.enableFusionPass()
    fused = traced(lambda x: x * x + 1, x)
    for backend in backends:
        torch_glow.setGlowBackend(backend, 4)
        torch_glow.setGlowBackend(backend)
        assert torch_glow.getGlowBackendName() == backend
        assert torch_glow.getGlowBackendNumDevices() == 4
        with compiled() as growth:
            torch.testing.assert_close(fused(x), x * x + 1)
        assert growth["plans_compiled"] == 1
    torch_glow.setGlowBackend(name)
    torch_glow.setGlowBackendNumDevices(count)
    assert (torch_glow.getGlowBackendName(), torch_glow.getGlowBackendNumDevices()) == (name, count)


def test_blocks_nest_and_restore_everything_after_an_exception():
    saved, executor = torch_glow.get_settings(), executor_state()
    with pytest.raises(KeyError), torch_glow.settings(fusion=True, fp16=True):
        with torch_glow.settings(backend=torch_glow.Backend.Interpreter, clip_fp16=False) as inner:
            assert inner.fusion and inner.convert_to_fp16 and not inner.fp16
            assert torch_glow.getGlowBackendName() == "Interpreter"
        assert torch_glow.get_settings().fp16
        torch_glow.setFusionBlacklist(["aten::add"])
        raise KeyError
    assert (torch_glow.get_settings(), executor_state()) == (saved, executor)


def test_enabling_twice_equals_once():
    executor = executor_state()
    torch_glow.enableFusionPass()
    torch_glow.enableFusionPass_DO_NOT_USE_THIS()
    torch_glow.disableFusionPass()
    assert executor_state() == executor
    with counting() as growth:
        traced(torch.sin, torch.ones(2))(torch.ones(2))
    assert not any(growth.values())


def test_the_value_is_immutable_comparable_and_picklable():
    torch_glow.setFusionBlocklist(name for name in ["aten::add", "aten::mul", "aten::add"])
    value = torch_glow.get_settings()
    with pytest.raises(dataclasses.FrozenInstanceError):
        value.fusion = True
    torch_glow.clearFusionBlocklist()
    assert torch_glow.get_settings() != value
    torch_glow.set_settings(pickle.loads(pickle.dumps(value)))
    assert torch_glow.getFusionBlacklist() == ["aten::add", "aten::mul"]
    assert hash(torch_glow.get_settings()) == hash(value)


@pytest.mark.parametrize("name", ["convert_to_fp16", "convert_fused_to_fp16", "clip_fp16"])
def test_fp16_switches(name):
    getattr(torch_glow, f"enable_{name}")()
    assert getattr(torch_glow, f"get_{name}")() and getattr(torch_glow.get_settings(), name)
    getattr(torch_glow, f"disable_{name}")()
    assert not getattr(torch_glow, f"get_{name}")()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"backend": "TPU"}, ValueError, "Auto, Interpreter"),
        ({"backend": 3}, TypeError, "Interpreter"),
        ({"num_devices": 0}, ValueError, "at least 1"),
        ({"num_devices": 1.5}, TypeError, "integer"),
        ({"blocklist": ["aten::reluu"]}, ValueError, "'aten::relu'"),
        ({"blocklist": ["add"]}, ValueError, "'aten::add'"),
        ({"blocklist": ["ReLU"]}, ValueError, "'aten::relu'"),
        ({"blocklist": ["aten::add", "aten::sigmiod"]}, ValueError, "'aten::sigmoid'"),
        ({"blocklist": ["a\0" * 10**6]}, ValueError, "Did you mean"),
        ({"fusion_end_index": -2}, ValueError, "fusion_end_index must be at least -1"),
        ({"num_devices": 2**31}, ValueError, r"below 2\*\*31"),
        ({"num_devices": 2**70}, ValueError, "out of range"),
        ({"blocklist": "aten::add"}, TypeError, "list"),
        ({"fp16": "yes"}, TypeError, "True or False"),
        ({"fused": True}, TypeError, "fusion, backend"),
    ],
)
def test_a_bad_value_is_explained_and_changes_nothing(change, error, message):
    saved = torch_glow.get_settings()
    with pytest.raises(error, match=message):
        torch_glow.settings(strict=True, **change)
    assert torch_glow.get_settings() == saved


@pytest.mark.skipif("CPU" in torch_glow._native.built_backends(), reason="it is built")
def test_without_llvm_the_cpu_backend_says_that_it_is_not_built():
    with pytest.raises(ValueError, match="CPU backend is not built"):
        torch_glow.setGlowBackend("CPU")


def test_a_bad_count_leaves_the_backend():
    with pytest.raises(ValueError, match="num_devices"):
        torch_glow.setGlowBackend("Interpreter", -1)
    assert torch_glow.getGlowBackendName() == "Auto"
