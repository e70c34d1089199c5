"""TorchScript's entry points under one spelling.

PyTorch 2.16 no longer exports them from `torch.jit`, though they are all still there.
"""

from torch.jit._freeze import freeze, optimize_for_inference
from torch.jit._script import script
from torch.jit._trace import trace, trace_module

from torch_glow._saving.files import load, save

__all__ = ["freeze", "load", "optimize_for_inference", "save", "script", "trace", "trace_module"]
