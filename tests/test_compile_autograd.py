"""torch.compile(backend="glow") beside autograd's other features."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from observing import compiled
from torch_glow._explain import observe

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def glow(function, **arguments):
    return torch.compile(function, backend="glow", **arguments)


def check(scenario):
    """`scenario` is given what compiles a function. It must leave eager's stream of numbers too."""

    def outcome(compile_function):
        torch.manual_seed(0)
        return scenario(compile_function), torch.rand(2)

    with compiled():
        actual = outcome(glow)
    assert_close(actual, outcome(lambda function: function), atol=1e-5, rtol=1e-5)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def block(rate=0.0):
    return nn.Sequential(nn.Linear(4, 6), nn.Dropout(rate), nn.Tanh(), nn.Linear(6, 4))


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


NO_VIEWS = {
    "a batched product": lambda x, w: x @ w,
    "a reshape that copies": lambda x, w: (x * w[0]).transpose(0, 1).reshape(-1, 4),
    "a detached value": lambda x, w: (x * w[0]).detach(),
}


@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize("name", NO_VIEWS)
def test_an_output_that_is_no_view_in_eager_can_be_written(backend, name, with_gradients):
    def scenario(compile_function):
        w = leaf(4, 4)
        with torch.set_grad_enabled(with_gradients):
            y = compile_function(NO_VIEWS[name])(torch.randn(2, 3, 4), w)
        y.add_(w[1]).square().sum().backward()
        return w.grad

    check(scenario)


@pytest.mark.parametrize("written", ["buffer", "weight", "activation"])
def test_gradients_use_an_input_as_it_was_before_the_forward_pass_wrote_it(backend, written):
    def function(w, x):
        y = (w * 2 * (x.t() + 1)).sin()
        with torch.set_grad_enabled(written == "activation"):
            (w if written == "weight" else x).add_(1)
        return y

    def scenario(compile_function):
        w = leaf(8, 8)
        x = w * 3 if written == "activation" else torch.randn(8, 8)
        (compile_function(function)(w, x) + x).sum().backward()
        return w.grad, w, x

    check(scenario)


@pytest.mark.parametrize("is_inside", [False, True])
def test_checkpoints_with_dropout(backend, is_inside):
    def scenario(compile_function):
        model, x = block(0.5), leaf(5, 4)
        region = model if is_inside else compile_function(model)

        def whole(x):
            return F.dropout(checkpoint(region, F.dropout(x, 0.2), use_reentrant=False), 0.3)

        y = (compile_function(whole) if is_inside else whole)(x)
        between = torch.rand(1)
        y.square().sum().backward()
        return y, between, x.grad, gradients(model)

    check(scenario)


def test_a_checkpoint_is_recomputed_only_when_its_gradient_is_due(backend):
    def function(x):
        for region in (torch.exp, torch.tanh, torch.sigmoid):
            x = checkpoint(lambda x: region(x).cumsum(0), x, use_reentrant=False)  # noqa: B023
        return x

    y = glow(function, options={"blocklist": ["aten::flip"]})(leaf(5))
    with compiled():
        report = observe(lambda: y.sum().backward())[1]
    regions = {"aten::exp", "aten::tanh", "aten::sigmoid"}
    recomputed = [regions.intersection(group.kinds) for group in report.groups]
    assert list(filter(None, recomputed)) == [{"aten::sigmoid"}, {"aten::tanh"}, {"aten::exp"}]


def test_compiled_autograd(backend):
    def scenario(compile_function):
        model = block()
        fast = compile_function(model)
        for _ in range(2):
            loss = fast(torch.randn(3, 4)).square().sum()
            with torch._dynamo.compiled_autograd._enable(compile_function):
                loss.backward()
        return gradients(model)

    check(scenario)


def test_a_custom_function_that_draws_in_its_backward_pass(backend):
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.round()

        @staticmethod
        def backward(context, gradient):
            return gradient * context.saved_tensors[0] + torch.rand_like(gradient)

    def scenario(compile_function):
        x = leaf(5)
        y, between = compile_function(lambda x: Noisy.apply(x * 2).sin())(x), torch.rand(1)
        y.sum().backward()
        return y, between, x.grad

    check(scenario)


def test_hooks_and_frozen_weights_while_gradients_accumulate(backend):
    def scenario(compile_function):
        model = block()
        model[0].register_forward_hook(lambda module, inputs, output: output * 2)
        model[0].weight.register_hook(lambda gradient: gradient * 3)
        model[3].bias.requires_grad_(False)
        fast = compile_function(model)
        loss = fast(torch.randn(3, 4)).square().sum()
        loss.backward(retain_graph=True)
        (loss + fast(torch.randn(3, 4)).sum()).backward()
        return gradients(model)

    check(scenario)
