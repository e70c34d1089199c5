"""`lower` never bakes in what Python read while the model was traced."""

import collections
import math
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_glow
from tests.observing import compiled, counting, falling_back
from tests.ways_in import Function
from torch_glow._reads import tracing_paused


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def captures(lowered):
    return lowered._runner.captures.count


def index_then_view(x):
    rows = x.size(0)
    scale = list(range(100))[rows]
    return x.view(rows, -1) * scale


def constant_then_write(x):
    total = torch.tensor([1.0, 2.0])
    total += x.sum()
    return total


def size_changed_in_place(x):
    rows = total = x.size(0)
    total *= x.size(-1) - 3 + x.size(0) // 5
    return x * rows


READS = {
    "rank": lambda x: x + 1 if x.dim() == 2 else x - 1,
    "dtype": lambda x: x + 1 if x.dtype == torch.float32 else x - 1,
    "size": lambda x: x + 1 if x.size(0) > 2 else x - 1,
    "shape": lambda x: x + 1 if x.shape == (3, 4) else x - 1,
    "len": lambda x: x * len(x),
    "float_of_size": lambda x: x / math.sqrt(x.size(0)),
    "numel_of_shape": lambda x: x * x.shape.numel(),
    "range": lambda x: sum(x[i] for i in range(x.size(0))),
    "iteration": lambda x: sum(row * 2 for row in x),
    "piece_count": lambda x: x * len(x.split(1)),
    "squeezed_rank": lambda x: x * x.squeeze().dim(),
    "index_then_view": index_then_view,
    "size_as_float_argument": lambda x: F.layer_norm(x, x.shape[-1:], eps=x.size(0)),
    "tensor_of_sizes": lambda x: x * torch.tensor([x.size(0)]),
    "value": lambda x: x + 1 if x.sum() > 0 else x - 1,
    "item": lambda x: x * x.max().item(),
    "tolist": lambda x: x * x.flatten().tolist()[0],
    "numpy": lambda x: x + torch.from_numpy(x.numpy()),
    "data": lambda x: x.sin().data + x.data,
    "equal": lambda x: x + 1 if torch.equal(x, x.abs()) else x - 1,
    "contiguity": lambda x: x + 1 if x.is_contiguous() else x - 1,
    "strides": lambda x: x * x.stride(0),
    "constant_then_write": constant_then_write,
    "size_in_a_set": lambda x: x + 1 if x.size(0) in {2, 5} else x - 1,
    "numel_function": lambda x: x / torch.numel(x),
    "nbytes": lambda x: x * x.nbytes,
    "size_changed_in_place": size_changed_in_place,
    "sum_of_comparisons": lambda x: x * ((x.size(0) > 2) + (x.size(0) > 3)),
    "size_in_a_list_index": lambda x: x[[0, x.size(0) - 1]],
    "size_times_a_narrow_number": lambda x: x.sum().int() * x.size(0),
}


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("read", READS)
def test_what_python_reads_is_guarded(backend, read):
    function, x = READS[read], torch.rand(3, 4) + 1
    fast = torch_glow.lower(Function(function), x, backend)
    others = [-x, x[:2], x[:1], torch.rand(5, 4), x[0], x.double(), x.t().contiguous().t(), x]
    for other in others * 2:
        with counting() as growth:
            assert_close(fast(other), function(other))
        assert growth["compiled_runs"] > 0
    count = captures(fast)
    fast(x)
    assert captures(fast) == count <= len(others)


def test_fractions_of_sizes_have_pythons_precision(backend):
    def scaled(x):
        return x[: int(x.size(0) * 0.7)] * x.size(0) ** -0.5

    fast = torch_glow.lower(Function(scaled), torch.ones(3).double(), backend)
    with compiled():
        assert fast(torch.ones(90).double()).tolist() == [90**-0.5] * 62


def test_captures_share_their_packed_weights(cpu_backend):
    model = nn.Sequential(nn.Linear(64, 64), Function(READS["range"]))
    fast, x = torch_glow.lower(model, torch.rand(8, 64)), torch.rand(9, 64)
    with compiled() as growth:
        assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)
    assert (captures(fast), growth["weights_prepared"]) == (2, 0)


def test_weights_in_a_closure(backend):
    layer, x = nn.Linear(4, 4), torch.rand(3, 4)
    fast = torch_glow.lower(Function(lambda x: layer(layer(x))), x, backend)
    with compiled():
        assert_close(fast(x), layer(layer(x)))


def test_a_module_that_is_an_argument_is_live(backend):
    layer, x = nn.Linear(4, 4), torch.rand(3, 4)
    fast = torch_glow.lower(Function(lambda x, head: head(x)), (x, layer), backend)
    for change in (lambda: layer.weight.data.mul_(2), lambda: setattr(layer, "bias", None)):
        change()
        with compiled():
            assert_close(fast(x, layer), layer(x))


def test_a_sparse_argument_does_not_take_a_dense_ones_capture():
    model = Function(lambda x: x * 2 if x.is_sparse else x * 3)
    fast = torch_glow.lower(model, torch.ones(2), "Interpreter")
    assert fast(torch.ones(2).to_sparse()).to_dense().tolist() == [2, 2]
    assert fast(torch.ones(2)).tolist() == [3, 3]


def test_sizes_that_only_reach_operators_need_no_new_capture(backend):
    def sized(x):
        rows, columns = x.shape
        y = x.view(rows * 2, columns // 2)[:rows, 1 : columns - 1].sum() * torch.arange(rows)
        return y.expand(columns, -1) / rows + x.new_zeros(rows).narrow(0, 0, rows)

    fast = torch_glow.lower(Function(sized), torch.rand(3, 4), backend)
    for x in (torch.rand(5, 8), torch.rand(1, 6)):
        with compiled():
            assert_close(fast(x), sized(x))
    assert captures(fast) == 1


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(2, 3, 3), (1, 2, 5, 5)),
        (nn.Conv1d(2, 3, 3, padding="same"), (1, 2, 5)),
        (nn.ConvTranspose2d(2, 3, 3), (1, 2, 5, 5)),
        (nn.LSTMCell(2, 3), (1, 2)),
        (nn.GRUCell(2, 3), (1, 2)),
    ],
)
def test_operators_of_which_the_tracer_records_only_the_parts(backend, layer, shape):
    fast, x = torch_glow.lower(layer, torch.randn(shape), backend), torch.randn(2, *shape[1:])
    with compiled():
        assert_close(fast(x), layer(x))
    assert captures(fast) == 1


def test_a_tensor_that_the_tracer_missed_is_refused():
    def hidden(x):
        with tracing_paused():
            y = x + 1
        return x * y

    with pytest.raises(RuntimeError, match="tracer cannot follow"):
        torch_glow.lower(Function(hidden), torch.ones(2), "Interpreter")


def test_a_branch_on_a_value_stays_one_group(backend):
    fast = torch_glow.lower(Function(READS["value"]), torch.ones(3), backend)
    with compiled() as growth:
        assert fast(torch.ones(3) * 2).tolist() == [3, 3, 3]
    assert growth["compiled_runs"] == 1


def test_plain_arguments_and_identity_are_guarded(backend):
    def pick(x, y, mode="add", factor=1):
        return x * 3 if x is y else (x + y if mode == "add" else x - y) * factor

    x, y = torch.arange(3), torch.arange(3) * 5
    fast = torch_glow.lower(Function(pick), (x, y), backend)
    for arguments in [(x, x), (x, y), (x, y, "sub"), (x, y, "add", 2), (x, y, "add", 2.0)]:
        with compiled():
            assert_close(fast(*arguments), pick(*arguments))


def test_a_write_happens_once_whichever_branch_follows(backend):
    def bump(x):
        x.add_(1)
        return x * 2 if x.nonzero().sum() > 0 else x * 3

    x = torch.tensor([0.0, 0.0])
    fast = torch_glow.lower(Function(bump), x, backend)
    assert x.tolist() == [0, 0]
    y = torch.tensor([0.0, -1.0])
    with compiled():
        assert (fast(y).tolist(), y.tolist()) == ([3, 0], [1, 0])


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))
        self.calls, self.step = 0, step

    def forward(self, x):
        return self.step(self, x)


@pytest.mark.parametrize(
    "write",
    [
        lambda x, made: torch._foreach_add_([x[1], made], 1.0),
        lambda x, made: torch._foreach_mul_([made], x.size(0)),
        lambda x, made: torch._foreach_addcmul_([made], [x], [x], x[0, :1]),
        lambda x, made: torch.unbind_copy(x[:2], out=[made[1], made[0]]),
    ],
)
def test_an_operator_without_results_still_writes(backend, write):
    def function(x):
        made = x * 2
        write(x, made)
        return made + x

    lowered = torch_glow.lower(Function(function), torch.randn(3, 4), backend)
    for rows in (3, 3, 5):
        theirs = torch.randn(rows, 4)
        ours = theirs.clone()
        with counting() as growth:
            assert_close((lowered(ours), ours), (function(theirs), theirs))
        assert growth["compiled_runs"] > 0


def test_a_write_that_the_tracer_cannot_see_is_refused():
    def function(x):
        torch._amp_foreach_non_finite_check_and_unscale_([x], torch.zeros(1), torch.full((1,), 2.0))

    x = torch.ones(2)
    with pytest.raises(RuntimeError, match="does not see what aten::_amp_foreach"):
        torch_glow.lower(Function(function), x)
    assert x.tolist() == [1, 1]


def test_a_buffer_that_is_written_keeps_its_state(backend):
    def step(self, x):
        result = x + self.total
        self.total += 1
        return result

    model, x = Stateful(step), torch.zeros(2)
    fast = torch_glow.lower(model, x, backend)
    with compiled():
        assert [fast(x)[0].item() for _ in range(3)] == [0, 1, 2]
    assert model.total.tolist() == [0, 0]


def test_one_capture_sees_what_another_writes(backend):
    def step(self, x):
        if x.dim() == 2:
            self.total += 1
        return x + self.total

    x = torch.zeros(2)
    fast = torch_glow.lower(Stateful(step), x, backend)
    with compiled():
        assert [fast(y).max().item() for y in (x, x[None], x, x[None], x)] == [0, 1, 1, 2, 2]


def test_what_one_capture_reads_another_may_not_assign():
    def step(self, x):
        if x.dim() == 2:
            self.total = x[0] + 1
        return x + self.total

    fast = torch_glow.lower(Stateful(step), torch.zeros(2), "Interpreter")
    with pytest.raises(RuntimeError, match="assigning to `total`"):
        fast(torch.zeros(1, 2))


def test_a_tensor_in_a_list_keeps_its_state(backend):
    model, x = Stateful(lambda self, x: x + (self.counts[0].add_(1) > 3)), torch.zeros(2)
    model.counts = [torch.zeros(2)]
    fast = torch_glow.lower(model, x, backend)
    with compiled():
        assert [fast(x)[0].item() for _ in range(5)] == [0, 0, 0, 1, 1]


def count(self, x):
    self.calls += 1
    return x * self.calls


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (count, "keeps state in Python"),
        (
            lambda self, x: (self.total + x, setattr(self, "total", x * 0))[0],
            "assigning to `total`",
        ),
    ],
)
def test_what_no_graph_can_stand_for_is_refused(step, cause):
    with pytest.raises(RuntimeError, match=cause):
        torch_glow.lower(Stateful(step), torch.ones(2), "Interpreter")


class Memory:
    def __init__(self):
        self.rows, self.steps, self.unused = [torch.ones(1, 2)], 0, None


def remember(x, memory, alias, notes):
    memory.rows[0] = torch.cat([alias[0], x * memory.steps])
    memory.steps += 1
    vars(memory).pop("unused", None)
    notes["sum"] = alias[0].sum()
    notes.pop("old")
    return memory


@pytest.mark.parametrize("embedded", [False, True])
def test_changes_to_arguments_are_repeated(backend, embedded):
    x, ours, theirs = torch.rand(1, 2), Memory(), Memory()
    example = x, ours, ours.rows, {"old": 1}
    fast = torch_glow.lower(Function(remember), example, backend)
    if embedded:
        fast = torch_glow.lower(Function(fast), example, backend)
    for _ in range(6):
        notes, expected = {"old": 1}, {"old": 1}
        with counting() as growth:
            assert fast(x, ours, ours.rows, notes) is ours
        assert growth["compiled_runs"] > 0
        remember(x, theirs, theirs.rows, expected)
        assert_close((vars(ours), notes), (vars(theirs), expected))
        assert type(ours.steps) is int
    assert embedded or captures(fast) == 3


def test_a_change_that_cannot_be_repeated_is_refused():
    model = Function(lambda xs: xs.append(xs[0] + 1) or xs[1])
    with pytest.raises(RuntimeError, match="changes an argument"):
        torch_glow.lower(model, (collections.deque([torch.ones(2)]),), "Interpreter")


class Predictor(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.options = nn.Linear(2, 2), types.SimpleNamespace(shift=0)

    def forward(self, x):
        return self.layer(x) + self.options.shift

    def predict(self, x, prepare=lambda model: None):
        prepare(self)
        return self(x)


PREPARATIONS = {
    "nothing": lambda model: None,
    "option": lambda model: setattr(model.options, "shift", 5),
    "weight": lambda model: model.layer.weight.mul_(2),
    "layer": lambda model: setattr(model, "layer", nn.Tanh()),
    "hook": lambda model: model.layer.register_forward_hook(lambda layer, args, y: -y),
}


@pytest.mark.parametrize("name", PREPARATIONS)
def test_other_methods_reach_compiled_code(backend, name):
    model, x = Predictor(), torch.rand(3, 2)
    fast = torch_glow.lower(model, x, backend)
    for prepare in (PREPARATIONS["nothing"], PREPARATIONS[name], PREPARATIONS[name]):
        with compiled():
            assert_close(fast.predict(x, prepare), model.predict(x, prepare))


def test_a_method_that_needs_gradients_gets_them():
    model, x = Predictor(), torch.rand(2, requires_grad=True)
    fast = torch_glow.lower(model, x, "Interpreter")
    with torch.enable_grad():
        with falling_back():
            fast.predict(x).sum().backward()
        with torch_glow.settings(strict=True), pytest.raises(RuntimeError, match="strict"):
            fast.predict(x)
    assert_close(x.grad, model.layer.weight.sum(0))


def test_a_branch_on_a_random_number_follows_eagers_draws():
    def flip(x):
        return x * torch.rand(()).item()

    fast = torch_glow.lower(Function(flip), torch.ones(2), "Interpreter")
    for seed in range(3):
        torch.manual_seed(seed)
        result = fast(torch.ones(2))
        torch.manual_seed(seed)
        assert_close(result, flip(torch.ones(2)))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_transformer_encoder_padded_on_the_other_side(backend):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 16)
    right = torch.tensor([[0, 0, 0, 1, 1], [0, 0, 0, 0, 1]]).bool()
    fast = torch_glow.lower(model, {"src": x, "src_key_padding_mask": right}, backend)
    for mask in (right.flip(1), right, right.flip(0)):
        expected = model(x, src_key_padding_mask=mask)
        assert_close(fast(src=x, src_key_padding_mask=mask), expected, atol=1e-4, rtol=1e-4)


def test_swin_at_another_resolution(cpu_backend):
    swin = pytest.importorskip("torchvision.models.swin_transformer")
    model = swin.SwinTransformer([4, 4], 8, [2, 2], [2, 2], [4, 4], num_classes=5).eval()
    fast = torch_glow.lower(model, torch.randn(1, 3, 32, 32))
    for size in (32, 72, 16):
        x = torch.randn(2, 3, size, size)
        with compiled():
            assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)


def text_model(kind, **sizes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, **sizes)
    return transformers.AutoModel.from_config(config).eval()


def tokens(batch, length, padding):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[:, length - padding :] = 0
    return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask}


def test_bert_at_a_new_length_is_not_captured_again(backend):
    model = text_model(
        "bert", hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32
    )
    fast = torch_glow.lower(model, tokens(1, 8, 0), backend)
    for inputs in (tokens(1, 13, 0), tokens(3, 5, 2)):
        with compiled() as growth:
            result = fast(**inputs)
        expected = model(**inputs)
        assert type(result) is type(expected) and growth["compiled_runs"] == 1
        assert_close(result.to_tuple(), expected.to_tuple(), atol=1e-4, rtol=1e-4)
    assert captures(fast) == 1 and fast.config.hidden_size == 16


def test_gpt2_returns_its_cache(backend):
    model = text_model("gpt2", n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    fast, inputs = torch_glow.lower(model, tokens(1, 8, 0), backend), tokens(2, 5, 1)
    with compiled():
        result = fast(**inputs)
    expected = model(**inputs)
    assert_close(result.last_hidden_state, expected.last_hidden_state, atol=1e-4, rtol=1e-4)
    assert type(result.past_key_values) is type(expected.past_key_values)
    assert result.past_key_values.get_seq_length() == 5


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize(
    "double",
    [lambda t: t.mul_(2), lambda t: t[:1].add_(t[:1]), lambda t: torch.mul(t, 2, out=t)],
    ids=["whole", "view", "out"],
)
def test_a_parameter_that_forward_writes_is_written_once_per_call(backend, size, double):
    class Doubling(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.ones(size), requires_grad=False)

        def forward(self, x):
            return x * double(self.scale)

    fast = torch_glow.lower(Doubling(), torch.ones(size), backend=backend)
    with counting() as growth:
        assert [fast(torch.ones(size))[0].item() for _ in range(3)] == [2, 4, 8]
    assert growth["compiled_runs"] >= 3


def test_a_long_chain_of_scalars_is_captured(backend):
    class Total(torch.nn.Module):
        def forward(self, x):
            return sum(x[i] for i in range(1200))

    fast = torch_glow.lower(Total(), torch.zeros(1200), backend=backend)
    with compiled():
        assert fast(torch.ones(1200)).item() == 1200


def halve_and_count(tensor):
    tensor.data = tensor.data * 0.5
    tensor.add_(1)


def count_and_halve(tensor):
    tensor.add_(1)
    tensor.data = tensor.data * 0.5


REBINDINGS = {
    "then_written": halve_and_count,
    "written_first": count_and_halve,
    "same_values": lambda tensor: setattr(tensor, "data", tensor.data.clone()),
    "set_": lambda tensor: tensor.set_(tensor * 2),
}


class Rebinding(nn.Module):
    def __init__(self, size, change):
        super().__init__()
        self.change = change
        self.state = nn.Buffer(torch.ones(size, size))

    def forward(self, x):
        self.change(self.state)
        return x + self.state


@pytest.mark.parametrize("size", [16, 256])
@pytest.mark.parametrize("step", [1, 2**-14])
def test_a_write_through_data_happens_once_a_call(size, step):
    model, x = Rebinding(size, lambda state: state.data.add_(step)), torch.zeros(size, size)
    fast = torch_glow.lower(model, x)
    assert model.state.eq(1).all()
    # The third call is captured again.
    for calls, shaped in enumerate([x, x, x[None], x], 1):
        assert fast(shaped).eq(1 + calls * step).all()


@pytest.mark.parametrize("size", [16, 256])
@pytest.mark.parametrize("name", REBINDINGS)
def test_a_tensor_that_is_given_other_memory_is_refused(name, size):
    change = REBINDINGS[name]
    model, x = Rebinding(size, change), torch.ones(size, size)
    addresses = model.state.data_ptr(), x.data_ptr()
    with pytest.raises(RuntimeError, match="gives `state` other memory"):
        torch_glow.lower(model, x)
    with pytest.raises(RuntimeError, match="gives `state` other memory"):
        torch_glow.lower(Function(lambda x, lent: lent(x)), (x, model))
    with pytest.raises(RuntimeError, match="gives an input other memory"):
        torch_glow.lower(Function(lambda x: (change(x), x + 1)[1]), x)
    assert (model.state.data_ptr(), x.data_ptr()) == addresses
    assert model.state.eq(1).all() and x.eq(1).all()
