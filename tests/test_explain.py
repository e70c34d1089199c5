"""`explain`, as text, HTML, JSON and a picture, and `python -m torch_glow`."""

import html.parser
import io
import json
import os
import pickle
import runpy
import shutil
import sys
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import torch_glow
from tests.observing import traced

X = torch.linspace(-2, 2, 64).reshape(4, 16)

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 40), nn.Linear(40, 16)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Stack(nn.Module):
    def __init__(self, depth=6):
        super().__init__()
        self.layers = nn.Sequential(*[Layer() for _ in range(depth)])
        self.eval()

    def forward(self, x):
        return self.layers(x).cumsum(1)


def line_of(function, offset=1):
    return f"{function.__code__.co_filename}:{function.__code__.co_firstlineno + offset}"


def kernels_of(report):
    return [
        kernel for group in json.loads(report.to_json())["groups"] for kernel in group["kernels"]
    ]


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def drawn_texts(report, path):
    report.draw(path)
    texts = ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")
    return [text.text.replace("\xa0", " ").strip() for text in texts]


def test_kernels_are_named_for_the_users_operators(backend, way):
    report = torch_glow.explain(way(Stack(2), X), X)
    products = [kernel for kernel in kernels_of(report) if "matmul" in kernel["method"]]
    modules = [f"layers.{number}.{name}" for number in range(2) for name in ("up", "down")]
    assert [kernel["module"] for kernel in products] == modules
    assert {kernel["source"] for kernel in products} == {line_of(Layer.forward)}
    assert all(kernel["operators"][0] == "aten::linear" for kernel in products)
    assert any(kernel.endswith(" in layers.1.down") for kernel in report.kernels)


def test_a_folded_batch_norm_is_named_after_its_convolution(cpu_backend):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    report = torch_glow.explain(model, torch.randn(1, 8, 6, 6))
    assert any("for convolution + batch_norm + relu in 0" in name for name in report.kernels)


def test_leftovers_have_their_source_lines(backend, way):
    torch_glow.setFusionBlocklist(["aten::relu", "aten::cumsum"])
    report = torch_glow.explain(way(Stack(3), X), X)
    assert report.leftovers == (
        *[("aten::relu", "it is blocklisted", line_of(Layer.forward))] * 3,
        ("aten::cumsum", "it is blocklisted", line_of(Stack.forward)),
    )
    assert f"({line_of(Layer.forward)}) in layers.{{0-2}}" in str(report)


@pytest.mark.parametrize("form", ["scripted", "traced", "lowered"])
def test_source_lines_come_back_from_a_file(form):
    torch_glow.setFusionBlocklist(["aten::linear"])
    make = {"scripted": lambda m, _: torch_glow.jit.script(m), "traced": traced}
    model = make.get(form, torch_glow.lower)(Layer().eval(), X)
    file = io.BytesIO()
    torch_glow.jit.save(model, file)
    for each in (model, torch_glow.jit.load(io.BytesIO(file.getvalue()))):
        sources = [node.source for node in torch_glow.explain(each, X).leftovers]
        assert sources == [line_of(Layer.forward)] * 2


def test_a_backward_graphs_leftovers_name_the_forward_line(fresh_dynamo):
    def loss(x):
        return torch.linalg.cholesky(x @ x.T + torch.eye(4)).sum()

    value = torch.compile(loss, backend="glow")(X.clone().requires_grad_())
    report = torch_glow._explain.observe(value.backward)[1]
    assert report.leftovers and {node.source for node in report.leftovers} == {line_of(loss)}


def test_a_call_that_pytorch_runs_whole_is_not_called_fused():
    class Fickle(nn.Module):
        def forward(self, x):
            return x * (torch.rand(()).item() * 0)

    torch_glow.explain(Fickle(), X)
    report = torch_glow.explain(Fickle(), X)
    assert report.fused_fraction < 1 and all(node.source for node in report.leftovers)


def test_what_repeats_is_shown_once(backend):
    short, long = (torch_glow.explain(Stack(depth), X) for depth in (6, 30))
    assert len(long.kernels) > 60
    assert len(str(long).splitlines()) == len(str(short).splitlines()) < 30
    assert long.to_dot().count("\n") == short.to_dot().count("\n")
    assert any(f"layers.{{{span}}}.up" in str(long) for span in ("0-29", "0-28", "1-29", "1-28"))


def test_groups_that_are_alike_are_shown_once(backend):
    torch_glow.setFusionBlocklist(["aten::relu"])
    report = torch_glow.explain(Stack(12), X)
    assert len(report.groups) == 13
    assert "Group 2 and 10 like it" in str(report) and str(report).count("Group") == 3
    assert "12 x" in str(report).splitlines()[-1]


def test_arrows_follow_the_data(backend):
    def diamond(x, w):
        top = x @ w
        return top.relu() @ w + top.cumsum(1) @ w.T

    kernels = kernels_of(torch_glow.explain(diamond, X, torch.randn(16, 16)))
    behind = []
    for kernel in kernels:
        behind.append({i for p in kernel["producers"] for i in (p, *behind[p])})
    assert kernels[0]["reads_input"] and kernels[-1]["writes_output"]
    assert behind[-1] == set(range(len(kernels) - 1))


def test_a_report_can_be_pickled_and_compared():
    report = torch_glow.explain(Stack(), X)
    twin = pickle.loads(pickle.dumps(report))
    assert twin == report == torch_glow.explain(Stack(), X) and str(twin) == str(report)


NAMES = {
    "<script>alert(1)</script>&amp;": None,
    '"]; x -> y [label="\\N\\': None,
    "''' %s {0} $x$ ]]>": None,
    "\u5c42 \u00e9\U0001f600": None,
    "a\nb\x1b[2J": "a\\x0ab\\x1b[2J",
}


def model_named(name):
    model = nn.Sequential()
    model.add_module(name, nn.Sequential(nn.Linear(16, 8), nn.Tanh()))
    return model


@needs_graphviz
@pytest.mark.parametrize("name", NAMES)
def test_module_names_stay_text(name, tmp_path):
    torch_glow.setFusionBlocklist(["aten::tanh"])
    report = torch_glow.explain(model_named(name), X)
    shown = NAMES[name] or name
    assert json.loads(report.to_json())["leftovers"][0]["module"] == f"{name}.1"
    assert f"{shown}.0" in str(report) and f"{shown}.1" in str(report)
    page = Page(report._repr_html_())
    assert f"{shown}.0" in page.texts
    assert page.tags == {"p", "b", "table", "tr", "th", "td", "details", "summary", "img"}
    assert {f"{shown}.0", f"{shown}.1"} <= set(drawn_texts(report, tmp_path / "picture.svg"))


@needs_graphviz
@pytest.mark.parametrize("name", ['<i>"a" \\G (1): \u00e9.py', "torch/model.py"])
def test_file_names_stay_text(name, way, tmp_path):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        "import torch\nclass Model(torch.nn.Module):\n"
        "    def forward(self, x):\n        return x.sin().tanh()\n"
    )
    torch_glow.setFusionBlocklist(["aten::tanh"])
    report = torch_glow.explain(way(runpy.run_path(str(path))["Model"](), X), X)
    assert [node.source for node in report.leftovers] == [f"{path}:4"]
    assert "i" not in Page(report._repr_html_()).tags
    assert drawn_texts(report, tmp_path / "picture.svg").count(f"{path.name}:4") == 2


def test_pictures_of_each_kind(tmp_path, monkeypatch):
    report = torch_glow.explain(Stack(), X)
    if shutil.which("dot"):
        report.draw(tmp_path / "picture.png")
        assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match=r"\.dot, \.svg"):
        report.draw(tmp_path / "picture.doc")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="needs Graphviz"):
        report.draw(tmp_path / "picture.svg")
    report.draw(tmp_path / "picture.dot")
    assert (tmp_path / "picture.dot").read_text(encoding="utf-8") == report.to_dot()
    assert "img" not in Page(report._repr_html_()).tags


def test_each_group_is_drawn_once_when_asked(backend, way, debug_folder):
    torch_glow.setFusionBlocklist(["aten::relu"])
    fast = way(Stack(1), X)
    fast(X)
    assert not debug_folder.exists()
    torch_glow.enableDumpGlowDag()
    fast(X)
    first, second = sorted(debug_folder.glob("group-*.dot"))
    pictures = first.read_text(encoding="utf-8") + second.read_text(encoding="utf-8")
    assert pictures.count("digraph") == 2 and "layers.0.up" in pictures and "cumsum" in pictures
    first.unlink()
    fast(X)
    torch_glow.disableDumpGlowDag()
    fast(X.repeat(2, 1) if isinstance(fast, torch.jit.ScriptModule) else X)
    assert list(debug_folder.iterdir()) == [second]


def test_the_facts_for_a_bug_report(tmp_path, monkeypatch, capsys):
    folder = tmp_path / f"user-{os.geteuid()}"
    folder.mkdir()
    (folder / "entry").write_bytes(bytes(3 << 20))
    monkeypatch.setenv("TORCH_GLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["torch_glow"])
    runpy.run_module("torch_glow", run_name="__main__")
    rows = {line[:21].strip(): line[21:] for line in capsys.readouterr().out.splitlines()}
    assert rows["torch_glow"][0].isdigit() and rows["PyTorch"].startswith(torch.__version__)
    assert rows["Interpreter backend"] == "ready"
    assert rows["CPU backend"] == "not built" or "; LLVM " in rows["CPU backend"]
    assert "NVRTC" in rows["CUDA backend"]
    assert rows["Device"].startswith(torch_glow.devices()[-1].name)
    assert rows["Cache"] == f"{folder} (3.0 MiB in 1 file)"
