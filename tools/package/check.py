"""Installs the last commit in each way that a user might, and runs a model in each installation.

Each gets a new environment outside the checkout. The model runs with only that on the PATH.

  wheel         `pip wheel`, installed where there is nothing but its own requirements.
  sdist         `pip install` of the source archive.
  git           `pip install git+file://...`.
  no-isolation  `pip install --no-build-isolation .`
  no-torch      As git, where there is no PyTorch. It is downloaded twice, so this is not a default.

The others use the PyTorch of the interpreter that runs this, and must leave it in place.
"""

import argparse
import importlib.metadata
import os
import shutil
import site
import subprocess
import sys
import tarfile
import tempfile
import venv
import zipfile
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]
RELEASE = importlib.metadata.version("torch").partition("+")[0]
MOST_WHEEL_MB, MOST_IMPORT_MS = 60, 100
WHEEL_FILES = [
    "py.typed",
    "_native.pyi",
    "include/torch_glow/torch_glow.h",
    "torch_glowConfig.cmake",
    *(f"licenses/{name}/" for name in ("LLVM", "xxHash", "CLI11", "nlohmann-json", "PyTorch")),
]

MAIN_JOB = """
import sys, torch
from torch import nn
torch.set_grad_enabled(False)
model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 10)).eval()
x = torch.randn(2, 3, 16, 16)
compiled = torch.compile(model, backend="glow")
import torch_glow
assert torch_glow.__file__.startswith(sys.prefix)
lowered = torch_glow.lower(model, x, "CPU")
torch_glow.jit.save(lowered, "model.pt")
torch_glow.enableFusionPass()
for fast in compiled, lowered, torch_glow.jit.trace(model, x):
    before = torch_glow.stats()["compiled_runs"]
    torch.testing.assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)
    assert torch_glow.stats()["compiled_runs"] > before
print(torch.__version__.partition("+")[0])
"""
# Processor time, which other programs do not inflate.
IMPORT_TIME = """
import time, torch
start = time.thread_time()
import torch_glow
print(1000 * (time.thread_time() - start))
"""


def expect(condition, complaint):
    if not condition:
        sys.exit(f"FAILED: {complaint}")


def run(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, **options)
    expect(process.returncode == 0, f"{command}\n{process.stdout}{process.stderr}")
    return process.stdout


def link_or_copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)


class Environment:
    def __init__(self, folder):
        self.folder, self.python = folder, folder / "bin" / "python"
        venv.create(folder, symlinks=True, with_pip=True)
        [self.packages] = folder.glob("lib/python*/site-packages")

    def pip(self, *arguments):
        return run(self.python, "-m", "pip", *arguments, "--no-cache-dir")

    def borrow_packages(self):
        """PyTorch keeps its path, so ccache has the build already."""
        (self.packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        return self

    def link_package(self, name, extras=()):
        """What `pip install` would download, taken from the running environment."""
        try:
            package = importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:
            return
        for file in package.files:
            source, target = Path(package.locate_file(file)), self.packages / file
            if ".." not in file.parts and source.exists() and not target.exists():
                link_or_copy(source, target)
        for need in map(Requirement, package.requires or []):
            is_needed = not need.marker or any(
                need.marker.evaluate({"extra": extra}) for extra in ("", *extras)
            )
            # A new environment may have a setuptools of its own.
            if is_needed and need.name != "setuptools":
                self.link_package(need.name, need.extras)

    def use(self, *command):
        path, cache = self.folder / "bin", self.folder / "cache"
        environment = {"PATH": str(path), "TORCH_GLOW_CACHE_DIR": str(cache)}
        return run(*command, cwd=self.folder, env=environment)

    def run_main_job(self):
        """Returns the release of PyTorch that it ran on."""
        release = self.use(self.python, "-c", MAIN_JOB).strip()
        self.use("glow-run", "model.pt", "--compare", "--strict")
        [metadata] = self.packages.glob("torch_glow-*.dist-info/METADATA")
        expect(f"Requires-Dist: torch=={release}\n" in metadata.read_text(), "any PyTorch passes")
        return release


def check_wheel(source, scratch):
    Environment(scratch / "builder").borrow_packages().pip(
        "wheel", "--no-deps", "--wheel-dir", scratch, source
    )
    [wheel] = scratch.glob("*.whl")
    megabytes = wheel.stat().st_size / 1e6
    expect(megabytes < MOST_WHEEL_MB, f"the wheel has {megabytes:.0f} MB")
    with zipfile.ZipFile(wheel) as archive:
        names = "\n".join(archive.namelist())
    for name in WHEEL_FILES:
        expect(name in names, f"the wheel lacks {name}")

    user = Environment(scratch / "wheel")
    user.link_package("torch")
    user.pip("install", wheel)
    program = user.packages / "torch_glow" / "bin" / "glow-run"
    user.use(program, "--version")
    libraries = run("ldd", program)
    expect(not any(name in libraries for name in ("LLVM", "libz3", "not found")), libraries)
    milliseconds = min(float(user.use(user.python, "-c", IMPORT_TIME)) for _ in range(3))
    expect(milliseconds < MOST_IMPORT_MS, f"the import takes {milliseconds:.0f} ms")
    print(f"wheel: {megabytes:.1f} MB, imported in {milliseconds:.0f} ms")
    return user


def check_sdist(source, scratch):
    builder = Environment(scratch / "archiver").borrow_packages()
    builder.pip("install", "scikit-build-core")
    program = f"from scikit_build_core.build import build_sdist; build_sdist({str(scratch)!r})"
    run(builder.python, "-c", program, cwd=source)
    [sdist] = scratch.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        metadata = archive.extractfile(sdist.name.replace(".tar.gz", "/PKG-INFO")).read().decode()
    expect("Requires-Dist: torch>=" in metadata, "the sdist is tied to one PyTorch")
    user = Environment(scratch / "sdist").borrow_packages()
    user.pip("install", sdist)
    return user


def check_git(source, scratch):
    user = Environment(scratch / "git").borrow_packages()
    user.pip("install", f"git+{source.as_uri()}")
    return user


def check_no_isolation(source, scratch):
    user = Environment(scratch / "no-isolation").borrow_packages()
    user.pip("install", "scikit-build-core")
    user.pip("install", "--no-build-isolation", source)
    return user


def check_no_torch(source, scratch):
    user = Environment(scratch / "no-torch")
    user.pip("install", f"git+{source.as_uri()}")
    return user


WAYS = {
    "wheel": check_wheel,
    "sdist": check_sdist,
    "git": check_git,
    "no-isolation": check_no_isolation,
    "no-torch": check_no_torch,
}


def check(ways, scratch):
    # With these, ccache sees the same compiler and relative paths as in the checkout's build.
    os.environ.update(TMPDIR=str(scratch), CCACHE_BASEDIR=str(scratch), SKBUILD_BUILD_DIR="build")
    os.environ.setdefault("CXX", "c++")
    os.environ.pop("PYTHONPATH", None)
    for way in ways:
        source = scratch / f"{way}-source"
        run("git", "clone", ROOT, source)
        user = WAYS[way](source, scratch)
        shutil.rmtree(source)
        release = user.run_main_job()
        expect(way == "no-torch" or release == RELEASE, f"PyTorch has become {release}")
        print(f"{way}: ran on PyTorch {release}", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ways", nargs="*", default=list(WAYS)[:-1], metavar="WAY")
    parser.add_argument("--keep", type=Path, help="a new folder to leave the environments in")
    arguments = parser.parse_args()
    if unknown := set(arguments.ways) - set(WAYS):
        parser.error(f"there is no way {unknown.pop()!r}")
    if arguments.keep:
        arguments.keep.mkdir(parents=True)
        return check(arguments.ways, arguments.keep.resolve())
    with tempfile.TemporaryDirectory() as scratch:
        check(arguments.ways, Path(scratch))


if __name__ == "__main__":
    main()
