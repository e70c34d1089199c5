"""Saved modules and pickles in other processes and other versions, and files that are bad."""

import copy
import copyreg
import io
import marshal
import multiprocessing
import pickle
import pickletools
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close

import torch_glow
from tests.observing import compiled, run_python
from tests.reloading import FORMS, REFUSAL, records, reloaded, saved
from tests.test_capture import Function
from tests.test_lower import X, mlp
from torch_glow import jit, lower
from torch_glow._saving import format as pickle_format

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec")
FILES = Path(__file__).parent / "saved"


def archive_of(contents):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in contents.items():
            archive.writestr(f"model/{name}", data)
    return io.BytesIO(file.getvalue())


def edited(module, old, new):
    contents = records(saved(module))
    assert contents["data.pkl"].count(old) == 1
    return archive_of(contents | {"data.pkl": contents["data.pkl"].replace(old, new)})


class Lasting(nn.Module):
    """What tests/saved/ holds: weights, state, Python numbers, a guard and a plain argument."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(8.0).reshape(2, 4) / 3)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x, shift=0.5):
        self.calls += 1
        y = nn.functional.linear(x, self.weight) + torch.arange(2, device=x.device) * shift
        return (y.relu() if x.size(0) > 2 else -y), self.calls * 2


def write_lasting_file(path):
    """Run it once for each new format. The debug records would name this machine's paths."""
    fast = lower(Lasting(), X, convert_to_fp16=True, blocklist=["aten::relu"])
    fast(X[:1])
    contents = {k: v for k, v in records(saved(fast)).items() if not k.endswith(".debug_pkl")}
    path.write_bytes(archive_of(contents).getvalue())


def write_lasting_pickle(path):
    """A pickle names private classes of the package, which must then keep their places."""
    path.write_bytes(pickle.dumps(lower(Lasting(), X, convert_to_fp16=True), 4))


def test_a_pickle_of_format_1(cpu_backend):
    loaded = pickle.loads((FILES / "format1.pickle").read_bytes())
    with compiled():
        ours, theirs = reloaded(loaded)(X), Lasting()(X)
    assert_close(ours, theirs, atol=1e-2, rtol=0)
    assert not torch.equal(ours[0], theirs[0])


def test_a_file_of_format_1(cpu_backend):
    loaded, model = jit.load(FILES / "format1.pt"), Lasting()
    model(X)
    for x in (X, X[:2], X.repeat(2, 1)):
        ours, theirs = loaded(x), model(x)
        assert_close(ours, theirs, atol=1e-2, rtol=0)
        assert not torch.equal(ours[0], theirs[0])
    report = torch_glow.explain(loaded, X)
    assert report.groups and [node.kind for node in report.leftovers] == ["aten::relu"]
    with pytest.raises(RuntimeError, match=REFUSAL):
        loaded(X, 1.5)


def test_a_new_process_compiles_it_for_itself(backend, tmp_path):
    model = mlp()
    modules = [lower(FORMS[form](model), X, backend) for form in ("module", "scripted", "exported")]
    for number, fast in enumerate(modules):
        jit.save(fast, tmp_path / f"{number}.pt")
    torch.save((modules, X, model(X).detach()), tmp_path / "all.pt")
    run = run_python(f"""
        import os, torch
        from torch.jit._serialization import load
        os.chdir({str(tmp_path)!r})
        os.environ["TORCH_GLOW_CACHE_DIR"] = "cache"
        try:
            load("0.pt")
        except RuntimeError as error:
            print(error)
        modules, x, expected = torch.load("all.pt", weights_only=False)
        for fast in [*modules, *(load(f"{{number}}.pt") for number in range(3))]:
            torch.testing.assert_close(fast(x), expected)
        import torch_glow
        assert torch_glow.stats()["compiled_runs"] == 6, torch_glow.stats()
    """)
    assert run.returncode == 0, run.stderr
    assert "import_or_link_torch_glow" in run.stdout


def serve(modules, path, results):
    with compiled():
        results.put([fast(X).tolist() for fast in (*modules, jit.load(path))])


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
@pytest.mark.parametrize("start", ["fork", "spawn", "forkserver"])
def test_multiprocessing(cpu_backend, tmp_path, start):
    model, path, context = mlp(), tmp_path / "model.pt", multiprocessing.get_context(start)
    fast = lower(model, X)
    jit.save(fast, path)
    modules = [fast, lower(jit.script(model), X), lower(jit.load(path), X)]
    results = context.Queue()
    child = context.Process(target=serve, args=(modules, path, results))
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0
    assert_close(torch.tensor(results.get()), model(X).expand(4, 3, 4))
    assert_close(fast(X), model(X))


def test_a_truncated_file_or_another_kind(tmp_path):
    data, path = saved(lower(mlp(), X, "Interpreter")), tmp_path / "model.pt"
    for length in (0, 3, 100, len(data) // 2, len(data) - 30, len(data) - 1):
        path.write_bytes(data[:length])
        with path.open("rb") as file:
            for place in (path, file, io.BytesIO(data[:length])):
                with pytest.raises(RuntimeError, match="is truncated or damaged"):
                    jit.load(place)
    torch.save(mlp().state_dict(), path)
    with pytest.raises(RuntimeError, match=r"model\.pt' .* not written by jit\.save"):
        jit.load(path)


def test_a_newer_format_is_named_before_its_contents_are_read():
    contents = records(saved(lower(mlp(), X, "Interpreter")))
    data = bytearray(contents["data.pkl"])
    start = data.index(b"Format\n")
    place = next(at for op, _, at in pickletools.genops(data) if at > start and "INT" in op.name)
    data[place + 1] = 99
    contents["data.pkl"] = data.replace(b"SourceGraphs", b"FutureGraphs")
    with pytest.raises(RuntimeError, match=r"format 99, .* up to 1\. Upgrade torch_glow"):
        jit.load(archive_of(contents))


def test_a_newer_pickle(monkeypatch):
    for value in (lower(mlp(), X, "Interpreter"), torch_glow.get_settings()):
        with monkeypatch.context() as patch:
            patch.setattr(pickle_format, "_FORMAT", 99)
            data = pickle.dumps(value)
        with pytest.raises(pickle.UnpicklingError, match=r"format 99, .* Upgrade torch_glow"):
            pickle.loads(data)


def test_a_missing_backend():
    fast = lower(mlp(), X, "Interpreter")
    message = "cannot be used here. There is no backend 'Accelerator'"
    with pytest.raises(RuntimeError, match=message):
        jit.load(edited(fast, b"Interpreter", b"Accelerator"))
    with pytest.raises(RuntimeError, match=message):
        pickle.loads(pickle.dumps(fast).replace(b"Interpreter", b"Accelerator"))


def test_settings_go_by_name():
    model = mlp()
    fast = lower(model, X, "Interpreter", convert_to_fp16=True, blocklist=["aten::relu"])
    renamed = b"convert_to_fp16", b"convert_to_fp99"
    for twin in (
        jit.load(edited(fast, *renamed)),
        pickle.loads(pickle.dumps(fast).replace(*renamed)),
    ):
        assert_close(twin(X), model(X))
    lacking = jit.load(edited(fast, b"aten::relu", b"mine::relu"))
    assert torch_glow.explain(lacking, X).fused_fraction == 1


def test_debugging_switches_and_devices_stay_behind():
    with torch_glow.settings(jit_vs_glow_compare=True, available_devices=["cpu:0"]):
        fast = lower(mlp(), X, "Interpreter")
        for data in (records(saved(fast))["data.pkl"], pickle.dumps(fast)):
            assert b"num_devices" in data
            assert b"jit_vs_glow_compare" not in data and b"available_devices" not in data
        loaded = reloaded(fast)
    kept = torch_glow._native.settings_of(loaded._c, "forward")
    assert (kept["backend"], kept["jit_vs_glow_compare"]) == ("Interpreter", False)


def halved(x):
    return x[: x.size(0) // 2] * 2 if x.size(0) % 2 == 0 else x


def test_a_pickled_program_holds_no_bytecode(monkeypatch):
    program = export(Function(halved), (torch.ones(6),), dynamic_shapes=(({0: Dim.AUTO},),))
    data = pickle.dumps(lower(program, backend="Interpreter"))
    monkeypatch.setattr(sys.implementation, "cache_tag", "cpython-399")
    twin = pickle.loads(data)
    assert twin(torch.ones(4)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="% 2"):
        twin(torch.ones(5))


class Unversioned(pickle.Pickler):
    """Writes what torch_glow wrote before its pickles had a format."""

    def reducer_override(self, value):
        kind = type(value).__name__
        if isinstance(value, torch_glow.LoweredModule):
            return torch_glow.LoweredModule, (value._runner, value._types)
        if kind == "ScriptRunner":
            return torch_glow._runners._load_script, (
                saved(value.source),
                value._settings,
                "forward",
            )
        if kind == "Conditions":
            return type(value), (marshal.dumps(value.check.__code__), sys.implementation.cache_tag)
        if kind == "Pinned":
            return copy.copy, (value._settings,)
        if kind in ("Settings", "Promise", "CallTypes"):
            fields = {name: item for name, item in vars(value).items() if name != "example"}
            return copyreg.__newobj__, (type(value),), fields
        return NotImplemented


@pytest.mark.parametrize("form", ["module", "scripted", "exported"])
def test_pickles_without_a_format(form):
    fast = lower(FORMS[form](mlp()), X, "Interpreter", convert_to_fp16=True)
    file = io.BytesIO()
    Unversioned(file).dump((fast, torch_glow.get_settings()))
    assert b"check_format" not in file.getvalue()
    twin, settings = pickle.loads(file.getvalue())
    assert settings == torch_glow.get_settings()
    with compiled():
        assert torch.equal(twin(X), fast(X))
