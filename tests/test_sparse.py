"""Pruned layers under `lower`: where the sparse kernel runs, and that its answers are eager's."""

import math

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import torch_glow
from tests.observing import compiled, counting, traced


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def pruned(model, amount=0.9, permanent=True):
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
            prune.l1_unstructured(layer, "weight", amount)
            if permanent:
                prune.remove(layer, "weight")
    return model.eval()


def sparse_kernels(lowered, *inputs):
    kernels = torch_glow.explain(lowered, *inputs).kernels
    return sum(kernel.startswith("sparse ") for kernel in kernels)


def check(lowered, model, x, sparse):
    with compiled():
        actual = lowered(x)
    torch.testing.assert_close(actual, model(x), rtol=1e-5, atol=1e-5, equal_nan=True)
    if torch_glow.getGlowBackendName() == "CPU":
        assert sparse_kernels(lowered, x) == sparse


def lower(model, x, **options):
    return torch_glow.lower(model, (x,), backend=torch_glow.getGlowBackendName(), **options)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(197, 515), nn.Linear(515, 197)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


@pytest.mark.parametrize("permanent", [True, False])
def test_pruned_layers_are_sparse_for_any_rows_and_packed_once(permanent, backend):
    model = pruned(Block(), 0.95, permanent)
    lowered = lower(model, torch.randn(2, 16, 197))
    with counting() as growth:
        for shape in [(2, 16), (1, 8), (1, 13), (3, 7), (1, 133)]:
            check(lowered, model, torch.randn(*shape, 197), sparse=2)
    assert growth["weights_prepared"] == 0


def test_a_freshly_pruned_module_is_left_as_it_was(cpu_backend):
    with torch.enable_grad():
        model, x = pruned(Block(), permanent=False), torch.randn(32, 197)
    weight = model.up.weight
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    lowered = lower(model, x)
    assert model.up.weight is weight
    assert weight.grad_fn is not None
    assert prune.is_pruned(model)
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    check(lowered, model, x, sparse=2)


@pytest.mark.parametrize("stripped", [False, True])
def test_models_that_nncf_pruned(stripped, cpu_backend):
    import nncf

    x, mode = torch.randn(32, 197), nncf.PruneMode.UNSTRUCTURED_MAGNITUDE_LOCAL
    model = nncf.prune(Block().eval(), mode=mode, ratio=0.85, examples_inputs=x).eval()
    if stripped:
        model = nncf.strip(model, do_copy=False, strip_format=nncf.StripFormat.IN_PLACE)
    check(lower(model, x), model, x, sparse=2)


def test_a_boolean_mask_is_found(cpu_backend):
    class Masked(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight.masked_fill(~self.kept, 0), self.bias)

    model, x = Masked(256, 256), torch.randn(32, 256)
    model.register_buffer("kept", torch.rand(256, 256) < 0.1)
    check(lower(model, x), model, x, sparse=1)


@pytest.mark.parametrize(("stride", "padding"), [(1, 0), (2, 0), (1, 1)])
def test_pointwise_convolutions_with_a_batch_norm(stride, padding, backend):
    model = pruned(
        nn.Sequential(nn.Conv2d(200, 136, 1, stride, padding), nn.BatchNorm2d(136), nn.ReLU())
    )
    model[1].running_var.uniform_(0.5, 2)
    model[1].running_mean.normal_()
    x = torch.randn(2, 200, 9, 7)
    check(lower(model, x), model, x, sparse=1)


def test_whole_rows_and_columns_may_be_pruned(cpu_backend):
    model, x = nn.Linear(400, 200), torch.randn(32, 400)
    prune.ln_structured(model, "weight", 0.7, 2, dim=0)
    prune.ln_structured(model, "weight", 0.7, 2, dim=1)
    check(lower(model, x), model, x, sparse=1)
    model.weight_mask.zero_()
    check(lower(model, x), model, x, sparse=1)


@pytest.mark.parametrize("rows", [7, 45])
def test_infinity_or_nan_times_a_pruned_weight_is_nan(rows, backend):
    model, x = pruned(nn.Linear(515, 130), 0.95), torch.randn(rows, 515)
    model.weight[:40, 3] = model.weight[20:60, 4] = model.weight[30:70, 514] = 1
    model.weight[129, 100] = math.inf
    x[0, 3] = x[1, 3] = x[1, 4] = x[2, 3] = x[-1, 514] = math.inf
    x[2, 514], x[3, 200], x[4] = -math.inf, math.nan, math.inf
    expected = model(x)
    assert expected[1].isinf().any()
    assert expected[1].isnan().any()
    check(lower(model, x), model, x, sparse=1)


def test_a_call_that_starts_again_without_winograd_keeps_the_sparse_weights(cpu_backend):
    model = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), pruned(nn.Conv2d(64, 256, 1)))
    x = torch.randn(1, 64, 28, 28)
    lowered = lower(model, x)
    lowered(x)
    x[0, 0, 5, 5] = math.inf
    with counting() as growth:
        check(lowered, model, x, sparse=1)
    assert growth["weights_prepared"] == 1  # The 3x3 layer's direct form.


def test_int8_weights_may_be_sparse_too(cpu_backend):
    model = torch_glow.quantize(pruned(nn.Linear(515, 130)), weights_only=True, progress=False)
    x = torch.randn(32, 515)
    check(lower(model, x), model, x, sparse=1)


def test_bfloat16_weights_may_be_sparse_too(cpu_backend):
    model = pruned(nn.Linear(514, 130), 0.95).bfloat16()
    x = torch.randn(32, 514).bfloat16()
    lowered = lower(model, x)
    torch.testing.assert_close(lowered(x), model(x), atol=1e-2, rtol=1e-2)
    assert sparse_kernels(lowered, x) == 1


def test_fp16_conversion_rounds_sparse_products_too(cpu_backend):
    model, x = pruned(nn.Linear(515, 130)), torch.randn(32, 515)
    lowered = lower(model, x, convert_to_fp16=True)
    model.weight.copy_(model.weight.half())
    torch.testing.assert_close(lowered(x), model(x.half().float()))
    assert sparse_kernels(lowered, x) == 1


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(256, 256), (32, 256)),
        (lambda: pruned(nn.Linear(256, 256), 0.3), (32, 256)),
        (lambda: pruned(nn.Linear(256, 256), 0.7), (1, 256)),
        (lambda: pruned(nn.Linear(8, 256)), (32, 8)),
        (lambda: pruned(nn.Linear(256, 256)).double(), (32, 256)),
        (lambda: pruned(nn.Conv2d(64, 64, 3, 2)), (1, 64, 9, 9)),
        (lambda: pruned(nn.Conv2d(256, 256, 1, groups=2)), (1, 256, 8, 8)),
    ],
    ids=["dense", "lightly pruned", "one row", "shallow", "float64", "3x3", "groups"],
)
def test_what_would_not_gain_stays_dense(make, shape, cpu_backend):
    model = make()
    x = torch.randn(shape, dtype=model.weight.dtype)
    check(lower(model, x), model, x, sparse=0)


def test_zeros_that_do_not_reach_the_product_leave_it_dense(cpu_backend):
    class Adapted(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight + self.change)

    model, x = Adapted(256, 256), torch.randn(32, 256)
    model.register_buffer("change", torch.zeros(256, 256))
    check(lower(model, x), model, x, sparse=0)


def test_live_weights_may_grow_back(cpu_backend):
    model, x = pruned(nn.Linear(256, 256)), torch.randn(600, 256)
    with torch_glow.settings(fusion=True), compiled():
        fused = traced(model, x)
        fused(x)
        model.weight.data.normal_(0, 0.05)
        torch.testing.assert_close(fused(x), model(x))
