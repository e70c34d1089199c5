"""Training through torch.compile. Convolutional networks are in test_training_conv.py."""

import copy
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import optim
from torch.testing import assert_close

import ranks
from observing import compiled
from tools.bench import workloads
from torch_glow._explain import observe

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
glow = partial(torch.compile, backend="glow", dynamic=False)
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
STEPS = 20


def text(kind, length, is_small, **config):
    """One layer of a workload, which is also narrow for the backends that are slow on a CPU."""
    if is_small:
        config |= {"hidden_size": 24, "intermediate_size": 40, "n_inner": 40}
    model, (ids, mask) = workloads.text(
        kind, 9 if is_small else length, 2, **config | {"num_hidden_layers": 1, "vocab_size": 50}
    )
    return model, (ids % 50, mask)


class SmallDlrm(workloads.Dlrm):
    TABLES, ROWS = 4, 30


def dlrm(is_small):
    return SmallDlrm(), (torch.randn(8, 13), torch.randint(SmallDlrm.ROWS, (8, SmallDlrm.TABLES)))


NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
SGD = partial(optim.SGD, lr=0.02, momentum=0.9)
MODELS = {
    "bert_base": (partial(text, "bert", 128, **NO_DROPOUT), SGD),
    "minilm": (partial(text, "bert", 16, **workloads.MINILM), partial(optim.AdamW, lr=1e-3)),
    "distilgpt2": (partial(text, "gpt2", 64, bos_token_id=0, eos_token_id=0), SGD),
    "dlrm": (dlrm, partial(optim.Adam, lr=1e-4, foreach=True)),
    "mlp": (lambda is_small: workloads.MODELS["mlp"](), SGD),
}


def expect_one_group(action):
    with compiled():
        result, report = observe(action)
    assert len(report.groups) == 1
    assert {node.reason for node in report.leftovers} <= {"it draws random numbers"}
    return result


def train(model, inputs, target, make_optimizer, compile_function, run):
    """The first step's gradients, and every step's loss."""
    torch.manual_seed(1)
    optimizer = make_optimizer(model.parameters())
    loss_of = compile_function(lambda: F.mse_loss(model(*inputs), target))
    step = compile_function(optimizer.step)
    gradients, losses = None, []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = run(loss_of)
        run(loss.backward)
        gradients = gradients or [p.grad.clone() for p in model.parameters() if p.grad is not None]
        run(step)
        losses.append(loss.item())
    return gradients, losses


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_losses_follow_eagers(name, device, backend):
    if device == "cuda" and backend != "CUDA":
        pytest.skip("the backend does not reach the device")
    make, make_optimizer = MODELS[name]
    model, inputs = make(backend.lower() != device)
    model, inputs = model.to(device).train(), [x.to(device) for x in inputs]
    target = torch.rand_like(model(*inputs))

    # On a GPU attention stays with PyTorch's kernels, and so cuts the graphs.
    run = expect_one_group if device == "cpu" else lambda action: action()
    theirs = train(copy.deepcopy(model), inputs, target, make_optimizer, lambda f: f, lambda f: f())
    gradients, losses = train(model, inputs, target, make_optimizer, glow, run)
    largest = max(gradient.abs().max().item() for gradient in theirs[0])
    assert_close(gradients, theirs[0], atol=1e-5 * largest, rtol=1e-4, check_stride=True)
    assert_close(losses, theirs[1], atol=1e-5 * losses[0], rtol=1e-3)
    assert losses[-1] < losses[0]


def expect_eagers_gradients(function, *inputs, run=expect_one_group):
    def results_and_gradients(function, run):
        torch.manual_seed(1)
        results = run(lambda: function(*inputs))
        weights = [torch.randn_like(result) for result in results]
        return results, run(lambda: torch.autograd.grad(results, inputs, weights))

    expected = results_and_gradients(function, lambda f: f())
    tolerance = 1e-10 if inputs[0].dtype == torch.float64 else 2e-5
    actual = results_and_gradients(glow(function), run)
    assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def activations(x, w):
    plain = F.relu, F.relu6, F.gelu, F.silu, F.elu, F.mish, F.softplus, F.leaky_relu, F.hardswish
    plain += F.hardsigmoid, F.logsigmoid, torch.sigmoid, torch.tanh, F.selu, F.softshrink
    return [
        *(f(x * 3) for f in plain),
        F.gelu(x, approximate="tanh"),
        F.prelu(x, w[:6]),
        F.glu(x, 1),
    ]


def norms(x, w):
    return [
        F.layer_norm(x, [19], w, w * 2),
        F.layer_norm(x, [6, 19]),
        F.rms_norm(x, [19], w),
        F.group_norm(x, 2, w[:6], w[6:12]),
        F.normalize(x, dim=-1),
        x.softmax(1),
        x.log_softmax(-1),
    ]


def losses(x, w):
    classes, rows = torch.tensor([18, 0, 3, -100, 3, 7]), x[0]
    return [
        F.cross_entropy(rows, classes),
        F.cross_entropy(rows, classes, w.detach().abs(), reduction="none", label_smoothing=0.1),
        F.cross_entropy(x, torch.arange(38).view(2, 19) % 6, ignore_index=2, reduction="sum"),
        F.binary_cross_entropy_with_logits(rows + w, x[1].sigmoid()),
        F.smooth_l1_loss(rows, x[1]),
        F.kl_div(rows.log_softmax(1), x[1].softmax(1), reduction="batchmean"),
    ]


def movements(x, w):
    index = torch.tensor([[5, 0], [0, 2]])
    written = x * 1
    written[:, 1, 2::3] = w[:6]
    return [
        written,
        x[1, 2:, ::2] * 2,
        x.diagonal(1, 1, 2) * 2,
        x[:, index],
        x.index_select(2, index[1]),
        x[0].gather(1, index),
        F.embedding(index, x[0], padding_idx=2),
        torch.cat(x.chunk(3, 1)[:2], 2),
        x.max(1).values,
        x.diff(),
    ]


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(f, torch.float32) for f in (activations, norms, losses, movements)]
    + [(norms, torch.float64)],
)
def test_gradients(function, dtype, backend):
    expect_eagers_gradients(function, *leaves((2, 6, 19), 19, dtype=dtype))


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_attention_gradients(dropout, backend):
    mask = torch.rand(2, 1, 5, 7) < 0.7
    mask[0, 0, 1] = False
    attend = partial(F.scaled_dot_product_attention, dropout_p=dropout)

    def forms(query, key, value):
        return [
            attend(query, key, value, mask),
            attend(query, key, value, is_causal=True, scale=0.3),
            attend(query, key[:, :2], value[:, :2], enable_gqa=True),
        ]

    expect_eagers_gradients(forms, *leaves((2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8)))


def test_a_norm_saves_its_statistics_from_one_kernel(cpu_backend):
    x, w = leaves((3, 20, 70), 70)
    with compiled():
        report = observe(lambda: glow(F.layer_norm)(x, [70], w, w))[1]
    assert len(report.kernels) == 1


@pytest.mark.parametrize("axis", [0, 1])
def test_a_statistic_whose_sum_an_earlier_kernel_needs(axis, backend):
    def scale_and_centre(x):
        total = x.sum(axis, keepdim=True)
        scaled, centre = x * total, total / 7
        return scaled, centre, x - centre

    x = torch.randn(37, 70)
    assert_close(
        expect_one_group(lambda: glow(scale_and_centre)(x)),
        scale_and_centre(x),
        atol=1e-4,
        rtol=1e-5,
    )


def test_long_attention_keeps_pytorchs_kernels(backend):
    def attend(x):
        return [F.scaled_dot_product_attention(x * 2, x, x, is_causal=True) + 1]

    def run(action):
        result, report = observe(action)
        assert report.groups
        assert len(report.leftovers) == 1
        assert "attention" in report.leftovers[0].kind
        return result

    expect_eagers_gradients(attend, *leaves((1, 1, 4100, 2)), run=run)


def test_assertions_are_checked_on_every_call(backend):
    @glow
    def checked_root(x):
        torch.ops.aten._assert_tensor_metadata(x, dtype=torch.float32)
        torch._assert_async((x >= 0).all(), "negative")
        return x.sqrt()

    assert_close(expect_one_group(lambda: checked_root(torch.ones(5))), torch.ones(5))
    with pytest.raises(RuntimeError, match="negative"):
        checked_root(-torch.ones(5))


def test_two_ranks_follow_one_eager_process(cpu_backend, tmp_path):
    cache = tmp_path / "cache"
    variables = {
        "PYTHONPATH": os.pathsep.join(path for path in sys.path if path),
        "TORCH_GLOW_CACHE_DIR": str(cache),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*torchrun, ranks.__file__, tmp_path],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert result.returncode == 0, result.stderr

    model = ranks.Model()
    expected = ranks.train(model, lambda function: function, slice(None))
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_close((first["losses"] + second["losses"]) / 2, expected, atol=1e-5, rtol=1e-4)
    assert_close(first["weights"], second["weights"], atol=0, rtol=0)
    assert_close(first["weights"], model.state_dict(), atol=1e-5, rtol=1e-4)
    for counters in first["counters"], second["counters"]:
        # A forward and a backward group for each of at least two buckets, and the optimizer's.
        assert counters["compiled_runs"] >= 5 * ranks.STEPS
        assert counters["fallback_runs"] == 0
    assert any(path.is_file() for path in cache.rglob("*"))
