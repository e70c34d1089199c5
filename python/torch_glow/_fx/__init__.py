"""The front end for FX graphs of ATen operators, from torch.compile and torch.export."""
