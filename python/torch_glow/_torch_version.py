"""Refuses a PyTorch other than the one that the native module was built against."""

from pathlib import Path

import torch


def check_torch_version(stamp: Path, found: str) -> None:
    """Builds of one release differ only in their devices, and have the same C++ interface."""
    if not stamp.exists():
        raise ImportError(
            "torch_glow's native module is not built. In the source tree, run: "
            "pip install --no-build-isolation ."
        )
    built = stamp.read_text().strip()
    if built.partition("+")[0] != found.partition("+")[0]:
        raise ImportError(
            f"torch_glow was built against PyTorch {built}, but PyTorch {found} is installed. "
            "Rebuild it in its source tree with `pip install --no-build-isolation "
            "--force-reinstall --no-deps .`, or go back with "
            f"`pip install torch=={built.partition('+')[0]}`."
        )


def _stamp() -> Path:
    # An editable install keeps the built files in another of the package's folders.
    from torch_glow import __path__ as folders

    stamps = [Path(folder, "_native.torch-version") for folder in folders]
    return next((stamp for stamp in stamps if stamp.exists()), stamps[0])


check_torch_version(_stamp(), str(torch.__version__))
