"""Where the built files are. Importing this checks that they suit the PyTorch that is loaded."""

import sys
from pathlib import Path

import torch

from torch_glow._torch_version import check_torch_version

# An editable install keeps the built files in another of the package's folders.
_folders = sys.modules["torch_glow"].__path__
_built_files = Path(max(_folders, key=lambda folder: Path(folder, "lib").is_dir()))
check_torch_version(_built_files, str(torch.__version__))

cmake_prefix_path = str(_built_files / "share" / "cmake")
