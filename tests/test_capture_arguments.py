"""A capture runs on stand-ins for the arguments, which Python must not tell from the real ones."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_glow
from tests.observing import compiled, counting
from tests.test_capture import captures
from tests.ways_in import Function

MISSING = object()


class Tagged(torch.Tensor):
    pass


def check_calls(lowered, model, *calls):
    for arguments in calls:
        for _ in range(3):  # The last takes the shortcut, if there is one.
            with compiled():
                actual = lowered(*arguments)
            assert_close(actual, model(*arguments))


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x * 2 if x.is_contiguous() else x * 3,
        lambda x: x * x.stride(0),
        lambda x: x + x.storage_offset(),
    ],
)
@pytest.mark.parametrize("kind", [torch.Tensor.detach, nn.Parameter])
def test_an_inference_tensor_keeps_its_layout(backend, read, kind):
    lowered = torch_glow.lower(Function(read), torch.randn(4, 4), backend)
    with torch.inference_mode():
        check_calls(lowered, read, [kind(torch.randn(5, 8)[1:, :4])], [torch.randn(4, 4)])


def tagged(kind=torch.Tensor.detach, **attributes):
    tensor = kind(torch.randn(3))
    vars(tensor).update(attributes)
    return tensor


def scaled(x):
    return x * getattr(x, "scale", 1) + 1


@pytest.mark.parametrize(
    "kind", [torch.Tensor.detach, lambda x: nn.Parameter(x, False), lambda x: x.as_subclass(Tagged)]
)
def test_attributes_of_a_tensor_are_guarded(backend, kind):
    lowered = torch_glow.lower(Function(scaled), tagged(kind), backend)
    scales = [{}, {"scale": 2}, {"scale": 3}, {}, *({"scale": torch.randn(3)} for _ in range(2))]
    check_calls(lowered, scaled, *([tagged(kind, **each)] for each in scales))


def test_an_attribute_that_no_code_names_needs_no_capture(backend):
    lowered = torch_glow.lower(Function(scaled), tagged(), backend)
    check_calls(lowered, scaled, *([tagged(sample=(i for i in ()))] for _ in range(2)))
    assert captures(lowered) == 1


def test_a_capture_that_reads_one_is_not_saved():
    lowered = torch_glow.lower(Function(scaled), tagged(scale=2))
    with pytest.raises(RuntimeError, match="an attribute of a tensor"):
        lowered.save_to_buffer()


def test_a_marker_keeps_its_identity(backend):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.options = {"scale": MISSING}

        def forward(self, x, shift=MISSING):
            x = x * 2 if self.options["scale"] is MISSING else x * 3
            return x + 1 if shift is MISSING else x - 1

    model, x = Model(), torch.randn(3)
    lowered = torch_glow.lower(model, x, backend)
    check_calls(lowered, model, [x], [x, MISSING], [x, object()], [x, MISSING])


class Mode:
    def __init__(self, name):
        self.name = name


FAST, SLOW, EMPTY, SIZES = Mode("fast"), Mode("slow"), torch.empty(0), [1, 2]
MODES, FACTORS = (FAST, SLOW), {FAST: 2}


class Choosing(nn.Module):
    DEFAULT = FAST

    def __init__(self, test, mode):
        super().__init__()
        self.test, self.mode = test, mode

    def forward(self, x, mode=None):
        return x + int(self.test(self, self.mode if mode is None else mode))


BY_IDENTITY = {
    "is": (lambda self, mode: mode is FAST, FAST),
    "reversed": (lambda self, mode: self.DEFAULT is not mode, FAST),
    "equal": (lambda self, mode: mode == FAST, FAST),
    "in": (lambda self, mode: mode in (SLOW, FAST), FAST),
    "in_global": (lambda self, mode: mode in MODES, SLOW),
    "key": (lambda self, mode: FACTORS.get(mode, 0), FAST),
    "list": (lambda self, mode: mode is SIZES, SIZES),
    "tensor": (lambda self, mode: mode is EMPTY, EMPTY),
}


@pytest.mark.parametrize("name", BY_IDENTITY)
@pytest.mark.parametrize("is_argument", [False, True])
def test_a_test_that_a_copy_would_fail_is_refused(name, is_argument):
    test, mode = BY_IDENTITY[name]
    model = Choosing(test, None if is_argument else mode)
    with pytest.raises(RuntimeError, match="by its identity"):
        torch_glow.lower(model, (torch.ones(3), mode if is_argument else None), "Interpreter")


BY_VALUE = {
    "other": (lambda self, mode: mode is FAST, SLOW),
    "attribute": (lambda self, mode: mode.name == FAST.name, FAST),
    "list": (lambda self, mode: mode == SIZES, SIZES),
    "none": (lambda self, mode: FAST is not None, FAST),
}


@pytest.mark.parametrize("name", BY_VALUE)
def test_a_global_that_the_model_holds_too_may_be_compared_by_value(backend, name):
    model, x = Choosing(*BY_VALUE[name]), torch.ones(3)
    check_calls(torch_glow.lower(model, x, backend), model, [x])


def write_the_operand(x):
    before = x.contiguous()
    x += 1
    return before * 2


def write_the_result(x):
    x.to(memory_format=torch.contiguous_format)[0].add_(1)
    return x * 2


def write_through_an_older_view(x):
    row = x[0]
    before = x.contiguous()
    torch.add(row, 1, out=row)
    return x * 2 + before


def use_what_was_summed(x):
    return x.sum_to_size(1, 4) + x


@pytest.mark.parametrize(
    "function",
    [write_the_operand, write_the_result, write_through_an_older_view, use_what_was_summed],
)
def test_an_operand_that_was_its_own_result_is_not_taken_for_its_copy(backend, function):
    lowered = torch_glow.lower(Function(function), torch.randn(1, 4), backend)
    for view in (lambda x: x[:1], lambda x: x.t(), lambda x: x):
        ours = torch.randn(4, 4)
        theirs = ours.clone()
        with counting() as growth:
            assert_close([lowered(view(ours)), ours], [function(view(theirs)), theirs])
        assert growth["compiled_runs"] > 0


def test_the_guard_for_that_splits_no_group_and_holds_for_all_sizes(backend):
    lowered = torch_glow.lower(Function(write_the_operand), torch.randn(2, 4), backend)
    with compiled() as growth:
        assert_close(lowered(torch.zeros(3, 5)), torch.full((3, 5), 2.0))
    assert (growth["compiled_runs"], captures(lowered)) == (1, 1)
