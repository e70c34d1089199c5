"""The benchmark's models through torch.compile. Their training steps are in test_training*.py."""

import gc
import weakref

import pytest
import torch

import torch_glow
from observing import compiled, counting, run_python
from tools.bench.workloads import MODELS, WORKLOADS

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def distance(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def batch_like(examples, rows):
    """Other values, with `rows` times as many items."""
    return [
        torch.cat([x.roll(n + 1, -2 if x.dim() > 2 else 0) for n in range(rows)]) for x in examples
    ]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [name for name in MODELS if name != "lstm"])
@torch.no_grad()
def test_an_example_call_and_an_eval_loop(name, device, backends, fresh_dynamo, monkeypatch):
    if device.upper() not in backends:
        pytest.skip("the device's backend is not under test")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, examples = WORKLOADS[name].build()
    model, examples = model.to(device), [x.to(device) for x in examples]
    fast = torch.compile(model, backend="glow", fullgraph=True)

    with compiled():
        report = torch_glow.explain(fast, *examples)
        assert distance(fast(*examples), model(*examples)) < 1e-4
    assert len(report.groups) == 1 and report.fused_fraction == 1

    # The second size makes Dynamo trace for any size, as the last batch of a data loader does.
    for number, rows in enumerate([3, 3, 2]):
        batch = batch_like(examples, rows)
        stance = "fail_on_recompile" if number else "default"
        with compiled() as growth, torch.compiler.set_stance(stance):
            assert distance(fast(*batch), model(*batch)) < 1e-4
        assert growth["compiled_runs"] == 1

    memories = [weakref.ref(weight.untyped_storage()) for weight in model.parameters()]
    del model, fast
    gc.collect()
    assert not any(memory() for memory in memories)


@torch.no_grad()
def test_dynamo_keeps_an_lstm_to_itself_and_lower_takes_it(cpu_backend, fresh_dynamo):
    model, examples = WORKLOADS["lstm"].build()
    with counting() as growth:
        assert distance(torch.compile(model, backend="glow")(*examples), model(*examples)) < 1e-4
    assert growth["compiled_runs"] == 0
    with compiled():
        assert distance(torch_glow.lower(model, examples)(*examples), model(*examples)) < 1e-4


def test_memory_returns_when_a_model_is_dropped(cpu_backend):
    result = run_python("""
        import gc, torch, torch_glow
        from torch import nn
        from tools.bench.startup import resident_bytes

        def use(width, size):
            layers = [nn.Conv2d(width, width, 3, padding=1) for _ in range(4)]
            model = nn.Sequential(*layers, nn.BatchNorm2d(width), nn.ReLU())
            fast = torch.compile(model, backend="glow", dynamic=False)
            optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
            x = torch.randn(4, width, size, size)
            for _ in range(2):
                fast(x).mean().backward()
                torch.compile(optimizer.step, backend="glow", dynamic=False)()
            model.eval()
            with torch.no_grad():
                fast(x)
            return resident_bytes()

        use(16, 8)
        gc.collect()
        start = resident_bytes()
        peak = use(384, 40)
        gc.collect()
        assert torch_glow.stats()["compiled_runs"] >= 14
        print(peak - start, resident_bytes() - start)
    """)
    assert result.returncode == 0, result.stderr
    peak, left = map(int, result.stdout.split())
    assert peak > 100e6 and left < 8e6
