"""Training convolutional networks: each gradient rule, then whole models."""

import copy
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_glow
from observing import compiled
from tools.opcheck.calls import Call, check
from torch_glow._explain import observe

aten = torch.ops.aten
FLOATS = (torch.float32, torch.float64, torch.bfloat16)


pytestmark = pytest.mark.usefixtures("fresh_dynamo")
glow = partial(torch.compile, backend="glow")


def expect_like_eager(op, *arguments):
    torch_glow.enableFusionPass()
    call = Call.of(op.default, arguments, {})
    outcome = check(call)
    assert outcome.verdict == "compiled", f"{call}: {outcome}"


@contextmanager
def torch_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def convolution_call(x, weight, stride=1, padding=0, dilation=1, groups=1, extra=None):
    """The arguments of `convolution_backward`. With `extra`, the convolution is transposed."""
    geometry = [
        list(value) if isinstance(value, tuple) else [value] * (x.dim() - 2)
        for value in (stride, padding, dilation, extra or 0)
    ]
    geometry.insert(3, extra is not None)
    result = aten.convolution(x, weight, None, *geometry, groups)
    return [torch.randn_like(result), x, weight, [result.size(1)], *geometry, groups, [True] * 3]


CONVOLUTIONS = {
    "1d": ((2, 5, 23), (7, 5, 4), {"stride": 3, "padding": 2, "dilation": 2}),
    "stem": ((2, 3, 21, 18), (20, 3, 7, 7), {"stride": 2, "padding": 3}),
    "patches": ((2, 3, 13, 14), (8, 3, 4, 4), {"stride": 4}),
    "strided": ((3, 17, 9, 8), (70, 17, 3, 3), {"stride": 2, "padding": 1}),
    "shortcut": ((3, 16, 7, 8), (33, 16, 1, 1), {"stride": 2}),
    "pointwise": ((3, 40, 9, 11), (24, 40, 1, 1), {}),
    "one pixel": ((5, 20, 1, 1), (3, 20, 1, 1), {}),
    "only padding": ((1, 4, 2, 3), (5, 4, 2, 2), {"padding": (4, 3), "stride": (3, 1)}),
    "dilated": (
        (2, 6, 11, 9),
        (4, 6, 3, 2),
        {"stride": (1, 2), "padding": (2, 0), "dilation": (2, 4)},
    ),
    "grouped": ((2, 12, 8, 7), (9, 4, 3, 3), {"padding": 1, "groups": 3}),
    "depthwise": ((2, 72, 9, 10), (72, 1, 5, 5), {"stride": 2, "padding": 2, "groups": 72}),
    "narrow depthwise": ((2, 3, 9, 10), (3, 1, 3, 3), {"padding": 1, "groups": 3}),
    "multiplied": ((2, 20, 6, 5), (40, 1, 3, 3), {"groups": 20}),
    "3d": ((2, 4, 5, 6, 7), (6, 2, 2, 3, 3), {"stride": (1, 2, 3), "padding": 1, "groups": 2}),
    "transposed": (
        (2, 6, 5, 4),
        (6, 5, 4, 3),
        {"stride": 2, "padding": 1, "groups": 2, "extra": (1, 0)},
    ),
    "transposed dilated": ((2, 3, 6), (3, 4, 3), {"stride": 1, "dilation": 3, "extra": 2}),
    "transposed 3d": ((1, 4, 3, 2, 3), (4, 3, 2, 2, 3), {"stride": (2, 3, 1), "extra": 0}),
    "empty batch": ((0, 3, 5, 5), (4, 3, 3, 3), {}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_gradients(name, backend):
    shape, filters, options = CONVOLUTIONS[name]
    for dtype in FLOATS:
        x, weight = torch.randn(shape, dtype=dtype), torch.randn(filters, dtype=dtype)
        expect_like_eager(aten.convolution_backward, *convolution_call(x, weight, **options))
    if len(shape) == 4 and shape[0] > 0:
        x, weight = channels_last(x.float()), channels_last(weight.float())
        expect_like_eager(aten.convolution_backward, *convolution_call(x, weight, **options))


@pytest.mark.parametrize(
    "shape", [(7, 5), (3, 19, 11), (4, 70, 5, 3), (2, 3, 4, 5, 6), (5, 24, 37, 41)]
)
def test_batch_norm_and_its_gradients(shape, backend):
    pairs = [(dtype, dtype) for dtype in FLOATS] + [(torch.bfloat16, torch.float32)]
    for (dtype, held), layout in zip(
        pairs * 2, [torch.clone] * 4 + [channels_last] * 4, strict=True
    ):
        x, gradient = (layout(torch.randn(shape).to(dtype) + 1) for _ in range(2))
        weight, bias, mean, variance = (torch.rand(shape[1]).to(held) + 0.5 for _ in range(4))
        for training, gain in ((True, weight), (True, None), (False, weight)):
            forward = (x, gain, bias, mean, variance, training, 0.3, 1e-3)
            expect_like_eager(aten._native_batch_norm_legit_functional, *forward)
            saved = aten._native_batch_norm_legit_functional(*forward)[1:3]
            wanted = [True, gain is not None, True]
            backward = (gradient, x, gain, mean, variance, *saved, training, 1e-3, wanted)
            expect_like_eager(aten.native_batch_norm_backward, *backward)


def test_batch_statistics_far_from_zero(backend):
    x = channels_last(torch.randn(8, 16, 24, 24))
    x[:, 0] += 1e6
    x[:, 1] = 3e5 + 0.1
    x[0, 2, 0, 0] = 1e8
    x[3, 3, 4, 5] = torch.nan
    torch_glow.enableFusionPass()
    with torch.no_grad():
        normalize = torch_glow.jit.trace(
            lambda x: aten.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)[1:], x
        )
        before = torch_glow.stats()["compiled_runs"]
        mean, inverse = normalize(x)
    assert torch_glow.stats()["compiled_runs"] > before
    variance, exact_mean = torch.var_mean(x.double(), (0, 2, 3), correction=0)
    exact = (variance + 1e-5).rsqrt()
    assert_close(mean, exact_mean.float(), equal_nan=True)
    assert_close(inverse, exact.float(), rtol=1e-6, atol=0, equal_nan=True)


# The shape, then the window's size, stride, padding and dilation, and whether its count rounds up.
WINDOWS = [
    ((2, 20, 11, 12), [3, 3], [2, 2], [1, 1], [1, 1], False),
    ((2, 3, 9, 7), [2, 2], [], [0, 0], [1, 1], False),
    ((3, 8, 9), [3, 2], [2, 3], [1, 0], [1, 1], True),
    ((1, 5, 12, 11), [2, 3], [4, 1], [0, 1], [3, 2], True),
    ((1, 4, 14, 15), [9, 9], [1, 1], [4, 4], [1, 1], False),
    ((2, 3, 5, 6, 7), [2, 3, 3], [1, 2, 3], [1, 1, 0], [1, 1, 1], True),
]


def pooled_inputs(shape, spatial):
    """With many ties."""
    inputs = [torch.randn(shape).mul(2).round().to(dtype) for dtype in FLOATS]
    return inputs + [channels_last(inputs[0])] * (len(shape) == spatial + 2)


@pytest.mark.parametrize("case", WINDOWS, ids=str)
def test_pool_gradients(case, backend):
    shape, size, stride, padding, dilation, ceil = case
    n = len(size)
    for x in pooled_inputs(shape, n):
        window = (size, stride, padding, dilation, ceil)
        best, indices = getattr(aten, f"max_pool{n}d_with_indices")(x, *window)
        backward = getattr(aten, f"max_pool{n}d_with_indices_backward")
        expect_like_eager(backward, torch.randn_like(best), x, *window, indices)
        if n == 3 and x.dtype == torch.bfloat16:
            continue
        for counting in ((True, None), (False, None), (False, 5)):
            window = (size, stride, padding, ceil, *counting)
            means = getattr(aten, f"avg_pool{n}d")(x, *window)
            backward = getattr(aten, f"avg_pool{n}d_backward")
            expect_like_eager(backward, torch.randn_like(means), x, *window)


@pytest.mark.parametrize("counts", [(1, 1), (7, 3), (4, 5), (10, 20), (2, 5, 4)], ids=str)
def test_adaptive_pool_gradients(counts, backend):
    n = len(counts)
    for x in pooled_inputs((2, 5, *(3, 7, 9)[-n:]), n):
        best, indices = getattr(F, f"adaptive_max_pool{n}d")(x, counts, return_indices=True)
        gradient = torch.randn_like(best)
        expect_like_eager(getattr(aten, f"adaptive_max_pool{n}d_backward"), gradient, x, indices)
        expect_like_eager(getattr(aten, f"_adaptive_avg_pool{n}d_backward"), gradient, x)


def convolve_and_back(gradient, x, weight):
    window = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)
    gradients = aten.convolution_backward(gradient, x, weight, None, *window, [True, True, False])
    return aten.convolution(x, weight, None, *window), *gradients[:2]


def expect_direct_sums(function, *operands):
    """Zeros, infinities and NaNs are where float64 has them, and the rest is near its answer."""
    with compiled():
        results = function(*operands)
    for result, exact in zip(
        results, convolve_and_back(*(x.double() for x in operands)), strict=True
    ):
        # An element's error goes with the others of its image, or of its filter.
        sizes = exact.abs().where(exact.isfinite() & (exact != 0), torch.nan)
        typical = sizes.flatten(1).nanmedian(1).values.nan_to_num(1).view(-1, 1, 1, 1)
        assert_close(result / typical, exact / typical, rtol=1e-4, atol=1e-4, equal_nan=True)
        assert not result[exact == 0].any()


def winograd_layer(batch, inputs, outputs, *image):
    operands = [
        torch.randn(batch, outputs, *image),
        torch.randn(batch, inputs, *image),
        torch.randn(outputs, inputs, 3, 3),
    ]
    function = glow(convolve_and_back)
    [group] = observe(lambda: function(*operands))[1].groups
    assert sum("winograd" in kernel for kernel in group.kernels) == 3
    return function, operands


@pytest.mark.parametrize(
    "layer", [(5, 64, 48, 18, 21), (12, 176, 144, 7, 7), (3, 48, 80, 61, 3)], ids=str
)
def test_winograd_with_changing_weights(layer, cpu_backend):
    function, operands = winograd_layer(*layer)
    for threads in (1, 5):
        with torch_threads(threads):
            expect_direct_sums(function, *operands)
        operands[2].mul_(-1.5)


def test_winograd_keeps_zeros_outliers_and_whole_numbers_in_their_places(cpu_backend):
    function, (gradient, x, weight) = winograd_layer(4, 64, 64, 22, 19)
    plans = torch_glow.stats()["kernels_compiled"]
    corner = torch.zeros(22, 19)
    corner[0, 0] = 1
    expect_direct_sums(function, gradient * corner, x, weight)
    expect_direct_sums(function, gradient, x * (torch.arange(19) > 9), weight)
    for wild in (torch.nan, torch.inf, -1e9):
        spiked = gradient.clone()
        spiked[1, 5, 7, 17] = wild
        expect_direct_sums(function, spiked, x, weight)
    counts = function(gradient.sign(), x.sign(), weight.sign())[:2]
    assert all(torch.equal(count, count.round()) for count in counts)
    assert torch_glow.stats()["kernels_compiled"] == plans, "a call started again"


class Small(nn.Module):
    def __init__(self, tracks=True):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        self.middle = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.up, self.norm = (
            nn.ConvTranspose2d(8, 6, 2, 2),
            nn.InstanceNorm2d(6, 1e-5, 0.1, True, tracks),
        )
        self.head = nn.Linear(6 * 9, 10)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x), 3, 2, 1)
        x = F.avg_pool2d(x + self.middle(x).sigmoid(), 2, ceil_mode=True)
        x = F.adaptive_avg_pool2d(self.norm(self.up(x)).tanh(), 3)
        return self.head(x.view(x.size(0), -1))


@pytest.mark.parametrize(
    "options", [{}, {"dynamic": True}, {"options": {"blocklist": ["aten::sigmoid"]}}], ids=str
)
@pytest.mark.parametrize("training", [True, False])
def test_gradients_and_running_statistics_of_a_small_network(options, training, backend):
    theirs = Small(tracks="options" not in options).train(training)
    ours = copy.deepcopy(theirs)
    function = glow(ours, **options)
    for batch in (3, 4 if "dynamic" in options else 3):
        x = torch.randn(batch, 3, 13, 14, requires_grad=True)
        expected = torch.autograd.grad(theirs(x).square().sum(), [x, *theirs.parameters()])
        with compiled():
            loss = function(x).square().sum()
        with compiled():
            actual = torch.autograd.grad(loss, [x, *ours.parameters()])
        assert_close(actual, expected, rtol=1e-4, atol=1e-5, check_stride=True)
        assert_close(ours.state_dict(), theirs.state_dict())


def test_saved_images_have_their_channels_last_and_may_come_back_otherwise(cpu_backend):
    model, x, saved = Small(), torch.randn(3, 3, 13, 14), []
    expected = torch.autograd.grad(model(x).square().sum(), model.stem.parameters())

    def pack(tensor):
        saved.append(tensor)
        return tensor.detach().contiguous()

    with compiled(), torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        scores = glow(model)(x)
    images = [tensor for tensor in saved if tensor.shape[:2] == (3, 8)]
    assert images
    assert all(image.stride(1) == 1 for image in images)
    actual = torch.autograd.grad(scores.square().sum(), model.stem.parameters())
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def losses_of(model, batches, rate, run=lambda action: action()):
    """`run` is handed each forward pass and each backward pass."""
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9, fused=True)
    losses = []
    for images, labels in batches:
        optimizer.zero_grad()
        losses.append(F.cross_entropy(run(partial(model, images)), labels))
        run(losses[-1].backward)
        optimizer.step()
    return torch.stack(losses).detach().double()


def as_one_group(action):
    with compiled() as growth:
        result = action()
    assert growth["compiled_runs"] == 1
    return result


# Low enough that rounding errors do not take over, given each new model's gradients.
LEARNING_RATES = {
    "resnet18": 1e-5,
    "resnet50": 3e-8,
    "mobilenet_v2": 1e-6,
    "efficientnet_b0": 1e-5,
    "convnext_tiny": 1e-5,
}


@pytest.mark.parametrize("name", LEARNING_RATES)
def test_losses_follow_eager_for_twenty_steps(name, cpu_backend):
    model = pytest.importorskip("torchvision").models.get_model(name, num_classes=10)
    images, labels = torch.randn(4, 3, 48, 48), torch.randint(10, (4,))

    def train(model, images, **options):
        return losses_of(model, [(images, labels)] * 20, LEARNING_RATES[name], **options)

    ours = train(glow(copy.deepcopy(model)), images, run=as_one_group)
    expected, allowed = train(copy.deepcopy(model), images), torch.tensor(2e-5)
    if ((ours - expected).abs() > allowed).any():
        # Once a rounding error has flipped a ReLU, any two runs drift apart. The measure is then
        # how far eager gets from float64, by itself or when its images are as far off as one
        # operator's result may be.
        shaken = train(copy.deepcopy(model), images * (1 + 1e-5 * torch.randn_like(images)))
        theirs = torch.stack([expected, shaken])
        with torch_threads(1):  # In float64, eager starts its threads for each group of channels.
            expected = train(model.double(), images.double())
        allowed = allowed + 4 * (theirs - expected).abs().amax(0).cummax(0).values
    assert ((ours - expected).abs() <= allowed).all(), (ours - expected, allowed)
    assert expected[0] - expected[-1] > 3 * allowed.max(), "it would pass without learning"
