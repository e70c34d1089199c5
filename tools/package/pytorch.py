"""Decides which PyTorch a build uses, and makes its wheel require that release.

It is the one that is already installed, if there is one, even when pip isolates the build.
Otherwise `pip install` would build against the newest, and then replace the user's with that.

scikit-build-core calls `Dependencies`. CMake runs this file, which prints PyTorch's folder.
"""

import importlib.util
import re
import runpy
import subprocess
import sys
from pathlib import Path

OLDEST = "2.11"
ANY_TORCH = f"torch>={OLDEST}"


def release(folder: Path) -> str:
    return runpy.run_path(str(folder / "version.py"))["__version__"].partition("+")[0]


def numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def visible_torch() -> str:
    spec = importlib.util.find_spec("torch")
    return str(Path(spec.origin).parent) if spec and spec.origin else ""


def find_torch() -> Path | None:
    found = visible_torch()
    if not found:
        # pip hides the environment's packages through variables, which -E ignores.
        command = [sys.executable, "-E", __file__, "--visible"]
        found = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return Path(found.rstrip("\n")) if found.strip() else None


def usable_torch() -> Path:
    folder = find_torch()
    if folder and numbers(release(folder)) >= numbers(OLDEST):
        return folder
    problem = f"PyTorch {release(folder)} is installed" if folder else "none is installed"
    raise SystemExit(
        f"torch_glow needs PyTorch {OLDEST} or newer, and {problem}. "
        f"Run: {sys.executable} -m pip install '{ANY_TORCH}'"
    )


class Dependencies:
    def build_state(self, state: str) -> None:
        self.is_sdist = state == "sdist"

    def get_requires_for_dynamic_metadata(self, settings: dict) -> list[str]:
        return [] if find_torch() else [ANY_TORCH]

    def dynamic_metadata(self, settings: dict, project: dict) -> dict[str, list[str]]:
        torch = ANY_TORCH if self.is_sdist else f"torch=={release(usable_torch())}"
        return {"dependencies": [torch, *settings["others"]]}

    def dynamic_wheel(self, settings: dict) -> dict[str, bool]:
        return {"dependencies": True}


if __name__ == "__main__":
    print(visible_torch() if "--visible" in sys.argv else usable_torch())
