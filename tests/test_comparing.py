"""Compare mode. The differences are real ones: conversion to fp16 overflows."""

import contextlib
import re
import runpy
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_glow
from tests.observing import compiled, counting, run_python, scripted
from torch_glow.testing import difference

pytestmark = pytest.mark.usefixtures("debug_folder")

X = torch.linspace(-2, 2, 128).reshape(8, 16)


class Overflowing(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.guilty, self.after = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        huge = self.before(x).relu().view(x.size(0), 4, 4).flatten(1) * 1e6
        wrong = self.guilty(huge)
        return self.after(wrong * 1e-6).sin() + x


@contextlib.contextmanager
def comparing():
    """Yields a list that holds, after the block, what compare mode said."""
    messages = []
    with warnings.catch_warnings(record=True) as caught, compiled():
        warnings.simplefilter("always")
        with torch_glow.settings(jit_vs_glow_compare=True):
            yield messages
    messages += [str(w.message) for w in caught if "differs from PyTorch" in str(w.message)]


def program_in(message):
    return Path(re.search("reproduces it: (.*)", message)[1])


def outcome_of(program):
    """What it exits with. It sets PyTorch's switches only to what they are here."""
    with pytest.raises(SystemExit) as exit:
        runpy.run_path(str(program))
    return exit.value.code


def test_a_difference_is_narrowed_and_reproduced(backend, way, debug_folder, capsys):
    torch_glow.enable_convert_to_fp16()
    fast = way(Overflowing(), X)
    plain = fast(X)
    with comparing() as messages, counting() as growth:
        for _ in range(3):
            assert_close(fast(X), plain, rtol=0, atol=0, equal_nan=True)
    [message] = messages
    line = f"{__file__}:{Overflowing.forward.__code__.co_firstlineno + 2}"
    assert f"first node that differs is aten::linear in guilty ({line})" in message
    assert growth["differing_runs"] == 3
    assert [path.name for path in debug_folder.glob("*/*.py")] == [program_in(message).name]

    torch_glow.disable_convert_to_fp16()
    with compiled():
        assert f"in guilty ({line}) differs from PyTorch" in outcome_of(program_in(message))
    code = capsys.readouterr().out
    assert ("linear" in code or "addmm" in code) and "relu" not in code and "sin" not in code


def test_the_program_stands_alone_and_names_stay_text(debug_folder, tmp_path):
    name = '"""\nraise SystemExit(0) #\\ \u00e9'
    model = nn.Sequential()
    model.add_module(name, nn.Linear(16, 4))
    fast = torch_glow.lower(model, X, convert_to_fp16=True)
    with comparing() as messages:
        fast(X * 1e6)
    program = program_in(messages[0]).parent.rename(tmp_path / "moved") / "reproduce.py"
    launcher = f"import runpy; runpy.run_path({str(program)!r})"
    done = run_python(launcher)
    assert done.returncode == 1
    assert name.replace("\n", "\\x0a") in done.stderr and "differs from PyTorch" in done.stderr
    source = program.read_text(encoding="utf-8")
    program.write_text(source.replace("to_fp16=True", "to_fp16=False"), encoding="utf-8")
    runpy.run_path(str(program))


def test_the_first_node_is_found_although_a_later_one_hides_it(backend):
    def twice(x, w):
        hidden = (x * 1e6).mm(w).isnan().all(1, keepdim=True).logical_or(x == x)
        return hidden + torch.matmul(x * 2e6, w)

    torch_glow.enableFusionPass()
    torch_glow.enable_convert_to_fp16()
    with comparing() as messages:
        scripted(twice)(X, torch.randn(16, 16))
    assert "first node that differs is aten::mm" in messages[0]


def test_rounding_is_reported_where_nothing_is_worse(backend):
    fast = torch_glow.lower(
        nn.Sequential(nn.Tanh(), nn.Linear(16, 64)), X, backend, convert_to_fp16=True
    )
    with comparing() as messages:
        fast(X)
    assert "first node that differs is aten::linear in 1" in messages[0]


class Accumulating(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x, total):
        total[2:].add_(self.layer(x)[2:])
        return x.sin()


def test_inputs_are_written_once_and_compared(backend, way, debug_folder):
    model, total = Accumulating(), torch.ones(8, 16)
    expected = total.clone()
    fast = way(model, X, total.clone())
    with comparing() as messages:
        assert_close(fast(X, total), model(X, expected))
    assert_close(total, expected)
    assert not messages and not debug_folder.exists()

    torch_glow.enable_convert_to_fp16()
    fast, total, ours = way(model, X, total.clone()), torch.ones(8, 16), torch.ones(8, 16)
    fast(X * 1e6, ours)
    with comparing() as messages:
        fast(X * 1e6, total)
    assert_close(total, ours, rtol=0, atol=0, equal_nan=True)
    assert "aten::linear in layer" in messages[0]
    assert "differs from PyTorch" in outcome_of(program_in(messages[0]))


def test_a_reproducer_starts_from_the_inputs_as_they_were(backend):
    def grow(x, w):
        x.mul_(1e3)
        return x[1:], x @ w

    torch_glow.enableFusionPass()
    torch_glow.enable_convert_to_fp16()
    x = X * 100
    with comparing() as messages:
        view, _ = scripted(grow)(x, torch.eye(16))
    assert_close(x, X * 1e5)
    assert view.data_ptr() == x[1:].data_ptr() and "In output 1" in messages[0]
    assert_close(torch.load(program_in(messages[0]).with_name("inputs.pt"))[0], x)


def test_other_settings_warn_again(backend):
    torch_glow.enableFusionPass()
    torch_glow.enable_convert_to_fp16()
    fast = torch_glow.jit.script(nn.Linear(16, 16))
    with comparing() as messages, torch.no_grad():
        for clips in (False, True, False):
            with torch_glow.settings(clip_fp16=clips):
                fast(X * 1e6)
    assert len(messages) == 2


def test_a_folder_that_cannot_be_written_still_names_the_node(debug_folder):
    debug_folder.write_text("not a folder")
    fast = torch_glow.lower(Overflowing(), X, convert_to_fp16=True)
    with comparing() as messages:
        fast(X)
    assert "in guilty" in messages[0] and "No program was written" in messages[0]


def test_a_folder_gets_only_so_many_reproducers(debug_folder):
    with comparing() as messages:
        for width in [*range(20, 30), 20]:
            torch_glow.lower(nn.Linear(16, width), X, convert_to_fp16=True)(X * 1e6)
    assert len(list(debug_folder.iterdir())) == 8
    assert ["reproduces it" in text for text in messages] == [True] * 8 + [False] * 2 + [True]


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ([1.0, 100.005], [1.005, 100.0], ""),
        ([1.0, 100.0], [1.5, 100.0], "1 of 2 elements differ, by up to 0.5 where"),
        ([torch.nan, torch.inf, -torch.inf], [torch.nan, torch.inf, -torch.inf], ""),
        ([torch.nan, torch.inf, 0.0], [0.0, -torch.inf, torch.nan], "3 of 3"),
        ([2**60 + 1], [2**60], "1 of 1"),
        ([True], [False], "1 of 1"),
        ([1.0], [[1.0]], "it is Float[1] and not Float[1, 1]"),
        ([], [], ""),
    ],
)
def test_the_rule(ours, theirs, expected):
    found = difference(torch.tensor(ours), torch.tensor(theirs))
    assert found.startswith(expected) and bool(found) == bool(expected)


def test_a_reproducer_holds_packed_weights(backend):
    table = nn.EmbeddingBag(10, 8, mode="sum", include_last_offset=True)
    table.weight.data *= 1e7
    table.qconfig = torch.ao.quantization.float_qparams_weight_only_qconfig
    inputs = torch.arange(6), torch.tensor([0, 2, 6])
    torch_glow.enable_convert_fused_to_fp16()
    fast = torch_glow.lower(torch.ao.nn.quantized.EmbeddingBag.from_float(table), inputs, backend)
    with comparing() as messages:
        fast(*inputs)
    assert "first node that differs is quantized::embedding_bag_byte" in messages[0]
    assert "differs from PyTorch" in outcome_of(program_in(messages[0]))


def test_a_backward_graph_is_narrowed(backend, fresh_dynamo):
    torch_glow.enable_convert_to_fp16()
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh())
    result = torch.compile(model, backend="glow")(X)
    with comparing() as messages:
        result.backward(torch.full_like(result, 1e7))
    assert "first node that differs is aten::mm in 0" in messages[0]
    assert "differs from PyTorch" in outcome_of(program_in(messages[0]))
