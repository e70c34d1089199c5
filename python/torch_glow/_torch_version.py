"""Refuses a PyTorch other than the one that the native code was built against.

The launcher of `glow-run` runs this file too, so it imports neither PyTorch nor the package.
"""

from pathlib import Path


def check_torch_version(built_files: Path, found: str) -> None:
    """Builds of one release differ only in their devices, and have the same C++ interface."""
    stamp = built_files / "_native.torch-version"
    if not stamp.exists():
        raise ImportError(
            "torch_glow's native module is not built. In the source tree, run: pip install ."
        )
    built = stamp.read_text().strip()
    if built.partition("+")[0] != found.partition("+")[0]:
        raise ImportError(
            f"torch_glow was built against PyTorch {built}, but PyTorch {found} is installed. "
            "Rebuild it in its source tree with `pip install --force-reinstall --no-deps "
            f"--no-cache-dir .`, or go back with `pip install torch=={built.partition('+')[0]}`."
        )
