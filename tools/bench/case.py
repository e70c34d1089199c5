"""What an engine's process is told about a workload. Reading it does not import PyTorch."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

CACHE = Path(__file__).resolve().parents[2] / "build" / "bench"


@dataclass(frozen=True)
class Reference:
    """Eager's answer, and the operations of the direct algorithm's products."""

    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    flops: int


@dataclass(frozen=True)
class Case:
    name: str
    folder: Path
    threads: int
    mapped_weights: bool

    @property
    def onnx(self) -> Path:
        return self.folder / "model.onnx"

    @property
    def weights(self) -> Path:
        return self.folder / "weights.pt"

    @property
    def reference_file(self) -> Path:
        return self.folder / "reference.pickle"

    def reference(self) -> Reference:
        return pickle.loads(self.reference_file.read_bytes())


def as_arrays(result: Any) -> list[np.ndarray]:
    """Any engine's result: one tensor, a sequence of them, or OpenVINO's mapping."""
    if hasattr(result, "to_tuple"):
        result = result.to_tuple()
    parts = result if isinstance(result, tuple | list) else [result]
    return [np.asarray(part) for part in parts]
