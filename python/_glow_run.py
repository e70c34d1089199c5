"""What pip puts on the PATH as `glow-run`. It becomes the native program of that name.

It lies outside the package, whose import would cost the seconds of importing PyTorch.
"""

import importlib.util
import os
import runpy
import sys
from pathlib import Path


def _find(package: str, file: str) -> Path:
    spec = importlib.util.find_spec(package)
    # An editable install has several folders.
    for folder in (spec and spec.submodule_search_locations) or []:
        if Path(folder, file).exists():
            return Path(folder, file)
    raise ImportError(f"{package}/{file} is not installed.")


def main() -> None:
    try:
        program = _find("torch_glow", "bin/glow-run")
        version = _find("torch", "version.py")
        check = runpy.run_path(str(_find("torch_glow", "_torch_version.py")))["check_torch_version"]
        check(program.parents[1], runpy.run_path(str(version))["__version__"])
    except ImportError as error:
        print(f"glow-run: {error}", file=sys.stderr)
        sys.exit(127)
    # PyTorch need not lie beside the package, where the program would find it by itself.
    folders = [str(version.parent / "lib"), os.environ.get("LD_LIBRARY_PATH")]
    environment = {**os.environ, "LD_LIBRARY_PATH": ":".join(filter(None, folders))}
    os.execve(program, ["glow-run", *sys.argv[1:]], environment)
