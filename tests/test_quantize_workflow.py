"""What is done with a quantized model, and the models that other tools make in the same form."""

import copy
import io
import pickle
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx

import torch_glow
from tests.int8_models import Residual, distance, integer_products, mlp
from tests.observing import compiled, run_python

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*reduce_range")


def images(count=16):
    return torch.randn(count, 3, 12, 12)


def quantized(model, *batches, **options):
    return torch_glow.quantize(model, batches, progress=False, **options)


def encoder():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    with torch.no_grad():
        layer.norm1.weight[3] = 30
    return layer.eval()


MODELS = {"residual": (Residual, images), "encoder": (encoder, lambda: torch.randn(16, 9, 32))}
each_model = pytest.mark.parametrize(("make", "data"), MODELS.values(), ids=MODELS)


@each_model
def test_every_backend_agrees_with_pytorch(backend, make, data):
    x = data()
    q = quantized(make(), x)
    with compiled():
        assert distance(torch_glow.lower(q, x, backend)(x), q(x)) < 3e-3


@each_model
def test_scripting_and_the_pass(cpu_backend, make, data):
    x = data()
    q = quantized(make(), x)
    torch_glow.enableFusionPass()
    with torch.no_grad():
        for graph in (torch_glow.jit.trace(q, x, check_trace=False), torch_glow.jit.script(q)):
            with compiled():
                assert distance(graph(x), q(x)) < 3e-3


def train(model, optimizer, x, labels, steps):
    model.train()
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()
    return F.cross_entropy(model.eval()(x), labels).item()


def test_fine_tuning_resumes_from_a_checkpoint(cpu_backend):
    model, x = Residual(), images(32) + torch.randn(32, 3, 1, 1)
    labels = x.mean((2, 3)).argmax(1)
    q = quantized(model, x)
    optimizer = torch.optim.Adam(q.parameters(), 2e-3)
    first_loss = train(q, optimizer, x, labels, 0)
    assert train(q, optimizer, x, labels, 15) < first_loss / 2
    assert all(weight.grad.any() for weight in q.parameters())
    torch.save({"model": q.state_dict(), "optimizer": optimizer.state_dict()}, file := io.BytesIO())

    checkpoint = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed = quantized(Residual(), images(1))
    resumed.load_state_dict(checkpoint["model"])
    second = torch.optim.Adam(resumed.parameters())
    second.load_state_dict(checkpoint["optimizer"])
    assert torch.equal(resumed(x), q(x))
    assert train(resumed, second, x, labels, 3) == train(q, optimizer, x, labels, 3)
    fast = torch_glow.lower(resumed, x)
    assert distance(fast(x), q(x)) < 3e-3 and integer_products(fast, x) == 6


def test_a_checkpoint_holds_which_layers_are_smoothed_or_in_float():
    model, x = mlp(), torch.randn(99, 16) * torch.logspace(0, 3, 16)
    q = quantized(
        model, x, metric=lambda q: float(torch.equal(q[2].weight, model[2].weight)), max_drop=0
    )
    assert q[0].input_quantizer.smooths and not q[2].weight_quantizer.rounds
    resumed = quantized(model, torch.rand(99, 16))
    assert not resumed[0].input_quantizer.smooths and resumed[2].weight_quantizer.rounds
    resumed.load_state_dict(q.state_dict())
    assert torch.equal(resumed(x), q(x))


@each_model
def test_copies(make, data):
    x = data()
    q = quantized(make(), x)
    for twin in (copy.deepcopy(q), pickle.loads(pickle.dumps(q))):
        assert torch.equal(twin(x), q(x)) and twin.quantization_report == q.quantization_report


def test_it_runs_where_torch_glow_is_not_installed(tmp_path):
    x = images()
    q = quantized(Residual(), x)
    torch.export.save(torch.export.export(q, (x,)), tmp_path / "q.pt2")
    torch.save((x, q(x), q.state_dict()), tmp_path / "data.pt")
    done = run_python(f"""
        import sys, torch
        sys.modules["torch_glow"] = None
        x, expected, state = torch.load({str(tmp_path / "data.pt")!r})
        assert not any(tensor.is_quantized for tensor in state.values())
        assert torch.equal(torch.export.load({str(tmp_path / "q.pt2")!r}).module()(x), expected)
    """)
    assert done.returncode == 0, done.stderr


@each_model
def test_onnx_runtime_gives_the_same_answers(tmp_path, monkeypatch, make, data):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    import onnx
    import onnxruntime

    model, x, file = make(), data(), tmp_path / "q.onnx"
    q = quantized(model, data())
    torch.onnx.export(q, (x,), file, input_names=["x"], verbose=False)
    assert sum(node.op_type == "QuantizeLinear" for node in onnx.load(file).graph.node) >= 4
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    theirs = torch.tensor(session.run(None, {"x": x.numpy()})[0])
    # A value that lies between two codes may go either way.
    assert distance(theirs, q(x)) < distance(model(x), q(x)) / 4


def trained_with_observers(version):
    """Version 0 has a module that branches in Python, and version 1 the fused operator."""
    mapping = quantization.get_default_qat_qconfig_mapping("x86", version)
    model = quantize_fx.prepare_qat_fx(Residual().train(), mapping, (images(),))
    train(model, torch.optim.SGD(model.parameters(), 0.01), images(), torch.arange(16) % 10, 3)
    return model


@pytest.mark.parametrize("version", [0, 1])
def test_quantization_aware_training(cpu_backend, version):
    model, x = trained_with_observers(version).apply(quantization.disable_observer), images()
    fast = torch_glow.lower(model, x)
    with compiled():
        assert distance(fast(x), model(x)) < 0.01
    assert integer_products(fast, x) == 6


@pytest.mark.parametrize("version", [0, 1])
def test_an_observer_that_is_still_on_goes_on_observing(cpu_backend, version):
    mapping = quantization.get_default_qat_qconfig_mapping("x86", version)
    model, x = quantize_fx.prepare_qat_fx(mlp().train(), mapping, ()).eval(), torch.randn(50, 16)
    model(x)
    fast = torch_glow.lower(model, x)
    for gain in (30, 30, 1):
        assert distance(fast(x * gain), model(x * gain)) < 0.01


def test_nncf_after_strip(cpu_backend, monkeypatch):
    monkeypatch.setenv("NNCF_CI", "1")  # It then sends no telemetry.
    # Without its C++ kernels, which take a minute to build, it uses PyTorch's operators.
    monkeypatch.setattr("torch.utils.cpp_extension.load", Mock(side_effect=OSError))
    import nncf

    x = images()
    model = nncf.strip(
        nncf.quantize(Residual(), nncf.Dataset([x]), subset_size=1),
        strip_format=nncf.StripFormat.NATIVE,
        example_input=x,
    ).eval()
    fast = torch_glow.lower(model, x)
    with compiled():
        assert distance(fast(x), model(x)) < 0.01
    assert integer_products(fast, x) == 6
