"""glow-run, as a user calls it."""

import json
import os
import platform
import re
import resource
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import Tensor

import torch_glow
from tests.saved_files import write_files
from torch_glow import jit

PROGRAM = Path(torch_glow.cmake_prefix_path).parents[1] / "bin" / "glow-run"

pytestmark = pytest.mark.usefixtures("cpu_backend")


class Nested(torch.nn.Module):
    def forward(
        self, xs: list[Tensor], scale: float = 2.0, extra: dict[str, Tensor] | None = None
    ) -> tuple[dict[str, Tensor], list[Tensor], int]:
        print("called")
        total = xs[0].add_(1) * scale
        if extra is not None:
            total = total + extra["bias"]
        return {"total": total}, [x.sin() for x in xs], len(xs)

    @torch.jit.export
    def look_up(self, table: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        return table[ids], ids


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("files"))
    jit.save(jit.script(Nested()), folder / "nested.pt")
    return folder


@pytest.fixture
def run(files, monkeypatch):
    # As the launcher does, for an installation whose PyTorch is elsewhere.
    monkeypatch.setenv("LD_LIBRARY_PATH", str(Path(torch.__file__).parent / "lib"), prepend=":")

    def run(arguments, code=0, **options):
        command = [PROGRAM, *shlex.split(arguments)]
        process = subprocess.run(command, cwd=files, capture_output=True, text=True, **options)
        assert process.returncode == code, process.stdout + process.stderr
        return process

    return run


@pytest.fixture
def report(run):
    return lambda arguments, code=0: json.loads(run(f"{arguments} --json", code).stdout)


@pytest.mark.parametrize("model", ["training.pt", "traced.pt", "lowered.pt"])
def test_the_result_is_eagers(model, files, report, tmp_path):
    paths = [tmp_path / name for name in ("mön modèle.pt", "入力 1.pt", "le résultat.pt")]
    shutil.copy(files / model, paths[0])
    shutil.copy(files / "x.pt", paths[1])
    found = report("'{}' --inputs '{}' --output '{}' --compare".format(*paths))
    torch.testing.assert_close(torch.load(paths[2]), torch.load(files / "expected.pt"))
    assert found["model"] == str(paths[0]) and found["comparison"]["agrees"]
    assert found["outputs"] == [{"name": "result", "type": "float32", "shape": [8, 4]}]
    assert (found["stats"]["compiled_runs"], found["stats"]["fallback_runs"]) == (1, 0)


@pytest.mark.parametrize(
    ("saved", "args", "kwargs"),
    [
        (lambda x: [x, x + 1], lambda x: [[x, x + 1]], {}),
        (lambda x: ([x], 3), lambda x: [[x], 3.0], {}),
        (
            lambda x: {"extra": {"bias": torch.ones(3)}, "xs": (x,)},
            lambda x: [[x]],
            {"extra": {"bias": torch.ones(3)}},
        ),
    ],
    ids=["a list as one argument", "positional", "keywords"],
)
def test_nested_inputs_and_outputs(saved, args, kwargs, report, tmp_path):
    x = torch.randn(3)
    torch.save(saved(x), tmp_path / "in.pt")
    found = report(f"nested.pt -i {tmp_path}/in.pt -o {tmp_path}/out.pt -c")
    assert found["comparison"]["agrees"] and found["stats"]["compiled_runs"]
    torch.testing.assert_close(torch.load(tmp_path / "out.pt"), Nested()(*args(x), **kwargs))


def test_random_inputs_follow_names_ranges_and_the_seed(report, tmp_path):
    def ids(seed):
        shapes = "-s ids=[500]:torch.int32:3..6 -s '(7, 2):double:5..5'"
        report(f"{shapes} nested.pt --method look_up --seed {seed} -o {tmp_path}/out.pt")
        rows, ids = torch.load(tmp_path / "out.pt")
        assert rows.dtype == torch.float64 and rows.shape == (500, 2) and (rows == 5).all()
        assert ids.dtype == torch.int32 and ids.unique().tolist() == [3, 4, 5, 6]
        return ids.tolist()

    assert ids(1) == ids(1) != ids(2)


def test_a_lowered_model_knows_its_shapes_and_keeps_the_settings_not_given(files, report):
    x = torch.load(files / "x.pt")
    lowered = torch_glow.lower(
        jit.load(files / "traced.pt"), x, "Interpreter", True, blocklist=["aten::relu"]
    )
    jit.save(lowered, files / "pinned.pt")
    found = report("pinned.pt --backend cpu --compare --explain")
    assert found["inputs"][0]["shape"] == [8, 16] and found["stats"]["compiled_runs"] == 2
    assert found["stats"]["kernels_compiled"] and found["settings"]["convert_to_fp16"]
    assert found["comparison"]["values"][0]["largest_error"] > 1e-5
    assert "aten::relu" in json.dumps(found["explanation"])
    found = report("pinned.pt --no-fp16 --blocklist '' --compare")
    assert found["settings"]["backend"] == "Interpreter" and found["stats"]["compiled_runs"] == 1
    assert found["comparison"]["values"][0]["largest_error"] < 1e-5


@pytest.mark.parametrize(
    ("options", "name", "is_rounded"),
    [("", "Interpreter", True), ("-b CPU", "CPU", True), ("--no-fp16", "Interpreter", False)],
)
def test_so_does_a_lowered_submodule(options, name, is_rounded, report):
    found = report(f"around.pt --inputs x.pt --compare --rtol 0.02 --atol 0.02 --explain {options}")
    assert [group["backend"] for group in found["explanation"]["groups"]] == [name]
    assert (found["comparison"]["values"][0]["largest_error"] > 1e-5) == is_rounded


def test_an_output_takes_the_old_files_place_only_when_it_is_whole(files, run, tmp_path):
    folder = tmp_path / "results"
    folder.mkdir()
    path, link = folder / "y.pt", folder / "latest.pt"
    path.write_text("old")
    path.chmod(0o660)
    link.symlink_to(path.name)

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    for action in (f"--output {link}", f"--dot {link}", f"--output {folder}/new.pt"):
        process = run(f"lowered.pt {action}", 3, preexec_fn=limit_files, restore_signals=False)
        assert "File too large" in process.stderr
    assert path.read_text() == "old" and set(folder.iterdir()) == {path, link}
    run(f"lowered.pt --inputs x.pt --output {link}")
    torch.testing.assert_close(torch.load(path), torch.load(files / "expected.pt"))
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o660


def test_an_output_may_be_a_pipe(run):
    ours, theirs = os.pipe()
    with open(ours, "rb") as pipe:
        run(f"lowered.pt --output /dev/fd/{theirs}", pass_fds=[theirs])
        os.close(theirs)
        assert pipe.read().startswith(b"PK")


def test_a_difference_has_its_exit_code(run):
    assert "DIFFER" in run("traced.pt -i x.pt --fp16 --compare --rtol 0 --atol 1e-7", 1).stdout


def test_time_profile_and_picture(report, tmp_path):
    found = report(f"traced.pt -s 64x16 -n 2 -j 2 -d all -t -p --seconds 0 --dot {tmp_path}/g.dot")
    assert found["threads"] == found["timing"]["clients"] == 2
    for engine in ("glow", "torchscript"):
        assert found["timing"][engine]["calls"] == 2 and found["timing"][engine]["min_ms"] > 0
    assert found["profile"] and (tmp_path / "g.dot").read_text().startswith("digraph")


def test_the_manuals_commands(files, run):
    manual = (Path(__file__).parents[1] / "docs" / "serving.md").read_text()
    commands = re.findall(r"^glow-run (.*?)(?: +#.*)?$", manual, re.MULTILINE)
    shutil.copy(files / "traced.pt", files / "model.pt")
    shutil.copy(files / "x.pt", files / "batch.pt")
    printed = "".join(run(f"{command} --seconds 0").stdout for command in commands)
    for words in ("result: float32[8,4]", "agree with PyTorch's", "calls/s", "GFLOP/s"):
        assert words in printed


def test_help_and_version_through_the_launcher(run):
    assert "Exit codes" in run("--help").stdout
    command = [sys.executable, "-c", "from _glow_run import main; main()", "--version"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert torch.__version__.partition("+")[0] in printed and "Interpreter" in printed


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("", 2, "MODEL is required"),
        ("traced.pt", 2, "The method is forward(Tensor input)"),
        ("traced.pt -s 8x16 -s 8x16", 2, "too many inputs"),
        ("traced.pt -s x=8x16", 2, "No parameter is named 'x'"),
        ("traced.pt -s 8x-1", 2, "'-1' is not a size"),
        ("traced.pt -s 1,000x16", 2, "two kinds of separator"),
        ("traced.pt -s 8x16:float33", 2, "no dtype 'float33'"),
        ("traced.pt -s 8x16:uint8:0..300", 2, "Cannot make a random uint8"),
        ("traced.pt -s 4294967296x4294967296", 2, "too many elements"),
        ("traced.pt -i state.pt", 2, "No parameter is named '0.weight'"),
        ("nested.pt -s 3", 2, "The input for xs is of type Tensor"),
        ("nested.pt --method run", 2, "look_up"),
        ("lowered.pt -b TPU", 2, "The backends built are"),
        ("lowered.pt --blocklist aten::add,reul", 2, "Did you mean 'aten::relu'"),
        ("lowered.pt -n 0", 2, "at least 1"),
        ("lowered.pt -b CPU -n 2 -d 0,2", 2, "Device '2'"),
        ("lowered.pt -j 010", 2, "not a number"),
        ("lowered.pt -o ./lowered.pt", 2, "would be overwritten"),
        ("lowered.pt -o y --dot y", 2, "name one file"),
        ("missing.pt", 3, "No such file"),
        (".", 3, "a directory"),
        ("empty.pt", 3, "empty"),
        ("text.pt", 3, "not a PyTorch archive"),
        ("other.zip", 3, "not an archive that PyTorch reads"),
        ("pickled.pt", 3, "a Python pickle"),
        ("old.pt", 3, "old non-zip format"),
        ("state.pt", 3, "state dict"),
        ("truncated.pt", 3, "truncated"),
        ("traced.pt -i traced.pt", 3, "it is a model"),
        ("traced.pt -i protocol.pt", 3, "pickle_protocol=2"),
        ("traced.pt -i short_data.pt", 3, "Cannot load 'short_data.pt'"),
        ("traced.pt -i short_pickle.pt", 3, "cut short"),
        ("lowered.pt -o /dev/full", 3, "No space left"),
        ("lowered.pt -o missing/y.pt", 3, "No such file"),
        ("lowered.pt -o .", 3, "Is a directory"),
        ("traced.pt -s 8x15", 4, "mat1 and mat2 shapes cannot be multiplied"),
        ("nested.pt --method look_up -s 2:cfloat -s 3:long --strict", 4, "strict mode"),
    ],
)
def test_errors(arguments, code, words, run):
    process = run(f"{arguments} --json", code)
    assert words in process.stderr
    assert words in json.loads(process.stdout)["error"].splitlines()[0]


def test_an_exported_program_is_named(files, run):
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)), files / "relu.pt2")
    assert "torch.export" in run("relu.pt2", 3).stderr


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates older x86 processors")
@pytest.mark.parametrize("processor", ["Nehalem", "Haswell"])
def test_a_saved_model_runs_on_another_processor(processor, files, report, tmp_path):
    """They have neither AVX-512 nor, the first, AVX. The cache holds this processor's code."""
    report("lowered.pt --inputs x.pt")
    arguments = ["lowered.pt", "--inputs", "x.pt", "--output", tmp_path / "y.pt", "--json"]
    command = ["qemu-x86_64", "-cpu", processor, PROGRAM, *arguments]
    stats = json.loads(subprocess.check_output(command, cwd=files))["stats"]
    assert stats["kernels_compiled"] > 0 and stats["compiled_runs"] > 0 == stats["fallback_runs"]
    torch.testing.assert_close(torch.load(tmp_path / "y.pt"), torch.load(files / "expected.pt"))
