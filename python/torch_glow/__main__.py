"""Prints what a bug report should say about this installation."""

import argparse
import contextlib
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import torch

import torch_glow
from torch_glow import _native


def _backend(name: str) -> str:
    if name not in _native.built_backends():
        return "not built"
    try:
        _native.check_backend(name)
        state = "ready"
    except ValueError as error:
        state = str(error).removeprefix(f"The {name} backend ").removesuffix(".")
    return "; ".join(filter(None, [state, _native.backend_details(name)]))


def _cache() -> str:
    folder = os.fsdecode(_native.cache_folder())
    if not folder:
        return "none"
    sizes = []
    with contextlib.suppress(OSError):
        for entry in Path(folder).iterdir():
            # Another process may be trimming it.
            with contextlib.suppress(OSError):
                sizes.append(entry.stat().st_size)
    plural = "" if len(sizes) == 1 else "s"
    return f"{folder} ({sum(sizes) / 2**20:.1f} MiB in {len(sizes)} file{plural})"


def _rows() -> Iterator[tuple[str, str]]:
    yield "torch_glow", f"{_native.VERSION} in {Path(torch_glow.__file__).parent}"
    yield "PyTorch", f"{torch.__version__}, {torch.get_num_threads()} threads"
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    for backend in torch_glow.Backend:
        if backend != torch_glow.Backend.Auto:
            yield f"{backend} backend", _backend(backend)
    for device in torch_glow.devices():
        yield "Device", str(device)
    yield "Cache", _cache()
    for name, value in sorted(os.environ.items()):
        if name.startswith("TORCH_GLOW_") or name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"):
            yield "Environment", f"{name}={value}"


def main() -> None:
    argparse.ArgumentParser("python -m torch_glow", description=__doc__).parse_args()
    for heading, value in _rows():
        print(f"{heading:<21}{value.encode(errors='backslashreplace').decode()}")


if __name__ == "__main__":
    main()
