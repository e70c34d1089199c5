"""Builds a user's C++ project against the package, and runs it on files that Python wrote."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import torch_glow
from tests.saved_files import write_files
from torch_glow import jit

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "cpp"
PACKAGE = Path(torch_glow.cmake_prefix_path).parents[1]


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def output_of(*command, **options):
    process = run(*command, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def cmake(source, build, *prefixes):
    launcher = ["-DCMAKE_CXX_COMPILER_LAUNCHER=ccache"] if shutil.which("ccache") else []
    path = ";".join(map(str, prefixes))
    return "cmake", "-GNinja", f"-S{source}", f"-B{build}", f"-DCMAKE_PREFIX_PATH={path}", *launcher


def fake_torch(folder, version):
    (folder / "lib").mkdir(parents=True)
    (folder / "lib/libtorch_cpu.so").touch()
    (folder / "include/torch/headeronly").mkdir(parents=True)
    parts = zip(["MAJOR", "MINOR", "PATCH"], version.split("."), strict=True)
    lines = [f"#define TORCH_VERSION_{name} {number}\n" for name, number in parts]
    (folder / "include/torch/headeronly/version.h").write_text("".join(lines))
    return folder


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("files"))


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """Built against a package in an awkward place, which is the same each time for ccache."""
    moved = ROOT / "build" / "site packagés" / "torch_glow"
    shutil.rmtree(moved.parent, ignore_errors=True)
    for part in ("include", "share"):
        shutil.copytree(PACKAGE / part, moved / part)
    (moved / "lib").symlink_to(PACKAGE / "lib")
    (moved.parent / "torch").symlink_to(Path(torch.__file__).parent)
    for libraries in Path(torch.__file__).parents[1].glob("nvidia"):
        (moved.parent / "nvidia").symlink_to(libraries)
    build = moved.parent / "project"
    output_of(*cmake(ROOT / "tests" / "package", build, moved / "share" / "cmake"))
    output_of("cmake", "--build", build, "--parallel", str(len(os.sched_getaffinity(0))))
    return build


def test_googletest(programs, files, cpu_backend):
    assert "PASSED" in output_of(programs / "package_tests", cwd=files)
    x, expected = torch.load(files / "x.pt"), torch.load(files / "expected.pt")
    torch.testing.assert_close(jit.load(files / "from_cpp.pt")(x), expected, atol=1e-2, rtol=0)


def test_a_program_that_only_loads_keeps_the_library_and_needs_no_python(programs, files):
    expected = jit.load(files / "traced.pt")(torch.ones(2, 16)).sum().item()
    printed = output_of(programs / "only_load", files / "lowered.pt", env={})
    assert float(printed) == pytest.approx(expected, rel=1e-4)
    assert not re.search(r"lib\w*python\S*\.so", output_of("ldd", programs / "only_load"))


def test_the_example(programs, files, cpu_backend):
    lines = output_of(programs / "example/classify", "training.pt", "x.pt", cwd=files).splitlines()
    assert list(map(int, lines[:-1])) == torch.load(files / "expected.pt").argmax(1).tolist()
    assert lines[-1] == "compiled runs: 1"


def test_the_manual_shows_the_example():
    manual = (ROOT / "docs" / "serving.md").read_text()
    shown = re.findall(r"```(?:cpp|cmake)\n(.*?)```", manual, re.DOTALL)
    tested = [*EXAMPLE.iterdir(), ROOT / "tests/package/package_test.cpp"]
    lines = {line.strip() for file in tested for line in file.read_text().splitlines()}
    assert shown and not {line.strip() for line in "".join(shown).splitlines()} - lines


def test_beside_find_package_torch(tmp_path):
    (tmp_path / "main.cpp").write_text("int main() {}")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.19)\nproject(p CXX)\nfind_package(Torch REQUIRED)\n"
        "find_package(torch_glow REQUIRED)\nadd_executable(p main.cpp)\n"
        "target_link_libraries(p ${TORCH_LIBRARIES} torch_glow::torch_glow)\n"
    )
    prefixes = torch_glow.cmake_prefix_path, torch.utils.cmake_prefix_path
    process = run(*cmake(tmp_path, tmp_path / "build", *prefixes), "-DTORCH_CUDA_ARCH_LIST=9.0")
    if process.returncode != 0 and "Found Torch" not in process.stdout:
        pytest.skip("find_package(Torch) fails by itself, as it does without a CUDA toolkit")
    assert process.returncode == 0, process.stderr
    output_of("cmake", "--build", tmp_path / "build")
    output_of(tmp_path / "build" / "p")
    assert "libtorch_glow.so" in output_of("ldd", tmp_path / "build" / "p")


def test_another_pytorch_is_refused_by_cmake(tmp_path):
    other = fake_torch(tmp_path / "libtorch", "2.4.1")
    process = run(*cmake(EXAMPLE, tmp_path / "build", torch_glow.cmake_prefix_path, other))
    message = " ".join(process.stderr.split())
    assert process.returncode != 0
    assert "torch_glow was built against PyTorch 2." in message and "PyTorch 2.4.1" in message


def test_another_pytorch_is_refused_when_found_later(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.19)\nproject(p NONE)\nfind_package(torch_glow REQUIRED)\n"
        f'set(TORCH_INSTALL_PREFIX "{fake_torch(tmp_path / "libtorch", "2.4.1")}")\n'
    )
    prefixes = torch_glow.cmake_prefix_path, torch.utils.cmake_prefix_path
    process = run(*cmake(tmp_path, tmp_path / "build", *prefixes))
    assert process.returncode != 0 and "PyTorch 2.4.1" in " ".join(process.stderr.split())


def test_another_pytorch_is_refused_on_loading(programs, files, tmp_path):
    source = "unsigned long aoti_torch_abi_version() { return 2ul << 56 | 4ul << 48 | 1ul << 40; }"
    output_of("cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "other.so", input=source)
    environment = {"LD_PRELOAD": str(tmp_path / "other.so")}
    process = run(programs / "only_load", files / "lowered.pt", env=environment)
    assert process.returncode == 1 and "has loaded PyTorch 2.4.1" in process.stderr
