"""A group in which one size keeps changing is cut, so that most of it keeps its plans."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_glow
from observing import compiled, counting, traced

WIDTH, LAYERS = 16, 12


class Layer(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale
        self.norm, self.both = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x, past):
        query, key = self.both(self.norm(x)).chunk(2, -1)
        keys = torch.cat([past, key], 1)
        x = x + (query @ keys.mT * self.scale).softmax(-1) @ keys
        return torch.tanh(x + self.mlp(x)) * 2, keys


class Decoder(nn.Module):
    def __init__(self, scale_of=lambda layer: 0.25):
        super().__init__()
        self.layers = nn.ModuleList(Layer(scale_of(i)) for i in range(LAYERS))
        self.double().eval().requires_grad_(False)

    def forward(self, x, *cache):
        grown = []
        for layer, past in zip(self.layers, cache, strict=True):
            x, keys = layer(x, past)
            grown.append(keys)
        return x, *grown


def values(batch, length):
    return torch.randn(batch, length, WIDTH, dtype=torch.float64)


def inputs(length, batch=2, tokens=1):
    cache = [values(batch, length) for _ in range(LAYERS)]
    return values(batch, tokens), *cache


def check(fast, model, *arguments):
    theirs = [x.clone() for x in arguments]
    with compiled() as growth:
        result = fast(*arguments)
    assert_close((result, arguments), (model(*theirs), theirs))
    return growth


def grow(fast, model, make_inputs=inputs):
    """What the counters gained in each call."""
    return [check(fast, model, *make_inputs(length)) for length in range(3, 10)]


def lowered(model, make_inputs=inputs):
    return torch_glow.lower(model, make_inputs(2), torch_glow.getGlowBackendName())


def test_equal_layers_share_one_new_plan(backend):
    model = Decoder()
    with torch_glow.settings(strict=True):
        calls = grow(lowered(model), model)
    assert calls[0]["compiled_runs"] == 1
    assert (calls[-1]["compiled_runs"], calls[-1]["plans_compiled"]) == (2 * LAYERS + 1, 1)


def test_no_weight_is_packed_again(cpu_backend):
    model = Decoder()
    assert not any(call["weights_prepared"] for call in grow(lowered(model), model))


def test_under_the_pass_too(backend):
    model = Decoder()
    script = traced(model, *inputs(2))
    with torch_glow.settings(fusion=True), torch.no_grad():
        assert grow(script, model)[-1]["compiled_runs"] > LAYERS
        model.layers[5].both.weight.data.mul_(2)
        check(script, model, *inputs(20))


def test_layers_with_other_numbers_share_nothing(backend):
    model = Decoder(lambda layer: 1 + layer % 3)
    assert grow(lowered(model), model)[-1]["plans_compiled"] == 3


def test_layers_with_tensors_of_their_own_share_nothing(backend):
    model = Decoder(lambda layer: torch.tensor([1.0 + layer]))
    assert grow(lowered(model), model)[-1]["plans_compiled"] == LAYERS


def test_weights_that_were_handed_out_stay_live(backend):
    model = Decoder()
    fast = lowered(model)
    weights = [each.layers[i].both.weight for each in (fast, model) for i in (3, 4)]
    assert grow(fast, model)[-1]["compiled_runs"] > LAYERS
    for weight in weights:
        weight.data.mul_(-2)
    check(fast, model, *inputs(9))


def test_other_sizes_may_change_afterwards(backend):
    model = Decoder()
    fast = lowered(model)
    grow(fast, model)
    for size in range(2, 8):
        check(fast, model, *inputs(4, batch=size + 1, tokens=size))


def test_a_model_that_changes_everywhere_stays_whole(backend):
    def longer(length):
        return inputs(4, tokens=length)

    model = Decoder()
    assert all(call["compiled_runs"] == 1 for call in grow(lowered(model, longer), model, longer))


class Counting(Decoder):
    def forward(self, steps, *rest):
        steps += 1
        x, *grown = super().forward(*rest)
        return (-x if grown[-1].size(1) > 12 else x), *grown


def test_a_guard_that_fails_in_a_late_piece_repeats_no_write(backend):
    def counted(length):
        return torch.zeros(3), *inputs(length)

    model = Counting()
    fast = lowered(model, counted)
    assert grow(fast, model, counted)[-1]["compiled_runs"] > LAYERS
    check(fast, model, *counted(20))


class Recording(Decoder):
    def forward(self, record, x, *cache):
        length = cache[0].size(1)
        record[:, :length] = cache[0]
        record[:, length : length + 1] = x.sin()
        return super().forward(x + record.mean(1, True), *cache)


def test_a_cut_whose_piece_cannot_be_compiled_is_taken_back(backend):
    def recorded(length):
        return values(2, 16), *inputs(length)

    model = Recording()
    with torch_glow.settings(strict=True):
        fast = lowered(model, recorded)
        with counting() as growth:
            for length in range(3, 10):
                ours = recorded(length)
                theirs = [x.clone() for x in ours]
                assert_close((fast(*ours), ours), (model(*theirs), theirs))
        assert growth["fallback_runs"] == 1
        assert all(call["compiled_runs"] == 1 for call in grow(fast, model, recorded))


def test_a_mistake_gets_eagers_error(backend):
    model = Decoder()
    fast = lowered(model)
    grow(fast, model)
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        fast(*inputs(11)[:-1], values(3, 11))


def test_the_pieces_go_with_the_module(cpu_backend):
    model = Decoder()
    script, weight = traced(model, *inputs(2)), weakref.ref(model.layers[0].both.weight)
    with torch_glow.settings(fusion=True), torch.no_grad():
        grow(script, model)
    del script, model
    gc.collect()
    assert weight() is None
