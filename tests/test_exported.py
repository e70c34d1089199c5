"""`lower` on a program from torch.export."""

import collections
import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close

import torch_glow
from tests.observing import compiled, counting
from tests.test_capture import Function, Stateful
from tests.test_lower import X, mlp

ROWS = ({0: Dim("rows", max=200)},)


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


FORMS = {
    "program": lambda program: program,
    "module": lambda program: program.module(),
    "loaded": reloaded,
    "decomposed": lambda program: program.run_decompositions(),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*(LeafSpec|not writable)")


@pytest.fixture(params=FORMS)
def form(request):
    return FORMS[request.param]


@pytest.fixture(autouse=True)
def no_torchscript(monkeypatch):
    monkeypatch.delattr(torch_glow._native, "Method")


def exported(function, *inputs, sizes=None):
    return export(Function(function), inputs, dynamic_shapes=sizes and (sizes,))


def test_it_is_a_compiled_snapshot_for_its_dynamic_sizes(backend, form):
    model = mlp()
    reference, program = copy.deepcopy(model), form(export(model, (X,), dynamic_shapes=ROWS))
    fast = torch_glow.lower(program, X, backend)
    for weight in program.parameters():
        assert weight.requires_grad
        weight.data.mul_(2)
    for rows in (3, 1, 133, 3):
        x = torch.randn(rows, 4)
        with compiled() as growth:
            result = fast(x)
        assert_close(result, reference(x))
        assert not result.requires_grad and growth["compiled_runs"] == 1
    assert torch_glow.explain(program, X).fused_fraction == 1


def test_dropping_it_frees_the_snapshot_and_it_keeps_no_original(backend):
    model = mlp()
    fast = torch_glow.lower(export(model, (X,)), X, backend)
    original, own = (weakref.ref(next(m.parameters()).untyped_storage()) for m in (model, fast))
    del model
    gc.collect()
    assert original() is None and own() is not None
    del fast
    gc.collect()
    assert own() is None


def picky(x, y, scale, mode):
    return (x[: x.size(0) // 2] + y.sum()) * scale if x.size(0) % 2 == 0 and mode == "on" else x


@pytest.mark.parametrize("copied", [False, True])
def test_a_call_that_the_program_does_not_cover_is_refused(form, copied):
    x, y = torch.ones(6, 4), torch.ones(5)
    sizes = {0: Dim.AUTO}, {0: Dim("length", min=3, max=9)}, None, None
    program = form(exported(picky, x, y, 2.0, "on", sizes=sizes))
    fast = torch_glow.lower(program, (x, y, 2.0, "on"), "Interpreter")
    fast = pickle.loads(pickle.dumps(fast)) if copied else fast
    for arguments, cause in [
        ((torch.ones(6, 5), y, 2.0, "on"), "equal to 4"),
        ((torch.ones(7, 4), y, 2.0, "on"), "% 2"),
        ((x, torch.ones(10), 2.0, "on"), "<= 9"),
        ((x, torch.ones(2), 2.0, "on"), ">= 3"),
        ((x[0], y, 2.0, "on"), "ndim"),
        ((x.double(), y, 2.0, "on"), "dtype"),
        ((x, 1, 2.0, "on"), "must be a tensor"),
        ((x, y, 3.0, "on"), "must be 2.0"),
        ((x, y, 2, "on"), "must be 2.0"),
        ((x, y, 2.0, "off"), "must be 'on'"),
    ]:
        with pytest.raises(RuntimeError, match=f"does not cover this call.*{cause}"):
            fast(*arguments)
    with pytest.raises(TypeError, match="another structure"):
        fast(x, y)
    x, y = torch.randn(10, 4), torch.randn(9)
    with compiled():
        assert_close(fast(x, y, 2.0, "on"), picky(x, y, 2.0, "on"))


def test_the_native_entry_checks_sizes_too():
    rows = Dim("rows")
    fast = torch_glow.lower(exported(torch.add, X, X + 1, sizes=({0: rows}, {0: rows})))
    for _ in range(2):
        assert_close(fast(X, -X), X * 0)
        for other in (X[:1], X[:, :1]):
            with pytest.raises(RuntimeError, match="does not cover"):
                fast(X, other)


Pair = collections.namedtuple("Pair", ["low", "high"])


class Structured(nn.Module):
    def forward(self, x, pair, *, shifts, count):
        y = x + shifts["a"][0] * shifts["b"] - pair.low
        return {"pair": Pair(y[:count], pair.high), "rows": x.size(0) + 1, "none": None}


def test_keywords_structures_and_dynamic_integers(backend):
    pair, shifts = Pair(X[0].clone(), X[1].clone()), {"a": [X[2].clone()], "b": torch.ones(1)}
    sizes = {"x": {0: Dim.DYNAMIC}, "pair": Pair(None, None), "count": Dim.DYNAMIC}
    sizes["shifts"] = {"a": [None], "b": None}
    program = export(Structured(), (X, pair), {"shifts": shifts, "count": 2}, dynamic_shapes=sizes)
    fast = torch_glow.lower(program, backend=backend)
    x, shifts = torch.randn(7, 4), dict(reversed(shifts.items()))
    for twin in (fast, pickle.loads(pickle.dumps(fast))):
        with compiled():
            result = twin(x, count=5, shifts=shifts, pair=pair)
        assert_close(result, Structured()(x, pair, shifts=shifts, count=5))
        assert type(result["pair"]) is Pair


def test_inputs_with_other_strides(backend, form):
    def flat(x):
        return (x + 1).contiguous().view(-1) * x.reshape(-1)

    fast = torch_glow.lower(form(exported(flat, X)), X, backend)
    for x in [X.t().contiguous().t(), X[0].expand(3, 4), X] * 2:
        with compiled():
            assert_close(fast(x), flat(x))


def test_writes_to_buffers_and_inputs_happen_once_a_call(backend, form):
    def step(self, x):
        self.total.view(1, 2).add_(1)
        x[0] += self.total[0]
        constant = torch.tensor([1.0, 2.0])
        constant += x
        return constant * self.scale

    model, x = Stateful(step), torch.zeros(2)
    model.scale = torch.tensor([1.0, -1.0])
    program = form(export(model, (x,)))
    model.total.zero_()
    fast = torch_glow.lower(program, x.zero_(), backend)
    with compiled():
        assert [fast(x).tolist() for _ in range(3)] == [[2, -2], [4, -2], [7, -2]]
    assert x.tolist() == [6, 0] and model.total.tolist() == [0, 0]
    assert copy.deepcopy(fast)(x * 0).tolist() == [5, -2] == fast(x * 0).tolist()


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.layer(x).relu(), torch.sin, (x * 2,)) + 1


def test_both_sides_of_a_cond_are_compiled(backend, form):
    model = Branching()
    fast = torch_glow.lower(form(export(model, (X,), dynamic_shapes=ROWS)), X, backend)
    for twin in (fast, pickle.loads(pickle.dumps(fast))):
        for x, expected in [(X + 1, model.layer(2 * X + 2).relu()), (X - 1, (2 * X - 2).sin())]:
            with compiled() as growth:
                assert_close(twin(x), expected + 1)
            assert growth["compiled_runs"] == 3


def test_a_size_that_depends_on_data(backend, form):
    def positive(x):
        kept = x[x > 0]
        return kept.exp().view(kept.size(0), 1) * x.argmax().item()

    fast = torch_glow.lower(form(exported(positive, X)), X, backend)
    for twin, x in [(fast, X), (fast, 1 - X), (pickle.loads(pickle.dumps(fast)), X + 1)]:
        with counting() as growth:
            assert_close(twin(x), positive(x))
        assert growth["compiled_runs"] > 1


class Regions(Branching):
    def forward(self, x):
        with torch.no_grad():
            x = x.sin()
        with torch.autocast("cpu", torch.bfloat16):
            low = self.layer(x).reshape(x.size(0), 2, 2)
            with torch.autocast("cpu", enabled=False):
                full = self.layer(x)
            return low, full, torch.einsum("ij,kj->ik", full, x)


def test_autocast_and_no_grad_regions_are_one_group(backend, form):
    program, x = form(export(Regions(), (X,), dynamic_shapes=ROWS)), torch.randn(5, 4)
    fast = torch_glow.lower(program, X, backend)
    # Decompositions change what autocast does to einsum.
    model = program if isinstance(program, nn.Module) else program.module()
    for outside in (False, True, True):
        with compiled() as growth, torch.autocast("cpu", torch.float16, outside):
            results = fast(x)
        assert_close(results, model(x))
        assert growth["compiled_runs"] == 1


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(4)])
def test_training_mode_is_refused(form, layer):
    with pytest.raises(ValueError, match="exported in training mode"):
        torch_glow.lower(form(export(layer, (X,))), X)


def test_draws_and_batch_statistics_are_not_training(backend):
    def noisy(x):
        return F.instance_norm(x[None] + torch.rand_like(x))

    fast = torch_glow.lower(exported(noisy, X), X, backend)
    torch.manual_seed(1)
    with counting() as growth:
        result = fast(X)
    torch.manual_seed(1)
    assert_close(result, noisy(X))
    assert growth["compiled_runs"] > 0


def test_gradient_modes():
    model = mlp()
    with torch.inference_mode():
        fast = torch_glow.lower(export(model, (X,)), X.clone(), "Interpreter")
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode(), compiled():
            result = fast(X + 0)
        assert_close(result, model(X))
    with pytest.raises(RuntimeError, match="no_grad"):
        fast(X.clone().requires_grad_())


def test_settings_are_pinned_and_copies_keep_them(backend):
    model = mlp()
    fast = torch_glow.lower(export(model, (X,)), X, backend, convert_to_fp16=True)
    expected = fast(X)
    assert not torch.equal(expected, model(X))
    with torch_glow.settings(blocklist=["aten::linear"]):
        for twin in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
            with compiled():
                assert torch.equal(twin(X), expected)
    assert_close(torch_glow.lower(fast, X, backend)(X), model(X))


@pytest.mark.parametrize("name", ["aten::linear", "aten::batch_norm", "aten::_convolution"])
def test_the_blocklist_names_what_the_model_called(form, name):
    model, x = nn.Sequential(nn.Conv1d(3, 4, 1), nn.Flatten(0, 1), mlp()).eval(), X[None]
    fast = torch_glow.lower(form(export(model, (x,))), x, "Interpreter", blocklist=[name])
    left = {(node.kind, node.reason) for node in torch_glow.explain(fast, x).leftovers}
    assert left == {(name.replace("_convolution", "conv1d"), "it is blocklisted")}
    assert_close(fast(x), model(x))


def test_an_lstm_stays_whole(backend):
    model, x = nn.LSTM(4, 8, 2).eval(), torch.randn(5, 3, 4)
    fast = torch_glow.lower(export(model, (x,)), x, backend)
    report = torch_glow.explain(fast, x)
    assert report.fused_fraction == 1 and "aten::lstm" in report.groups[0].kinds
    assert_close(fast(x), model(x))


def test_a_module_that_was_edited_after_export_is_captured(monkeypatch):
    monkeypatch.undo()
    model = mlp()
    module = export(model, (X,)).module()
    module.register_forward_hook(lambda module, args, y: -y)
    assert_close(torch_glow.lower(module, X, "Interpreter")(X), -model(X))
