"""The time, GFLOP/s and GB/s of each kernel."""

import json
from typing import NamedTuple, Self

from torch_glow import _native
from torch_glow._explain import kernel_name
from torch_glow._html import tables_as_html


class KernelTime(NamedTuple):
    """A kernel of one plan. `operations` and `bytes` are those of one call, `seconds` of all."""

    name: str
    operators: tuple[str, ...]
    module: str
    source: str
    calls: int
    seconds: float
    operations: int
    bytes: int

    @property
    def gflops(self) -> float:
        return self._rate(self.operations)

    @property
    def gigabytes_per_second(self) -> float:
        return self._rate(self.bytes)

    def _rate(self, count: int) -> float:
        return count * self.calls / self.seconds / 1e9 if self.seconds else 0.0


class Profile:
    """Times the kernels that all threads run inside a `with` block. Print it afterwards."""

    def __init__(self) -> None:
        self._profiler: _native.Profiler | None = None

    def __enter__(self) -> Self:
        if self._profiler is not None:
            raise RuntimeError("A profile is entered once. Call torch_glow.profile() for another.")
        self._profiler = _native.Profiler()
        return self

    def __exit__(self, *exception: object) -> None:
        self._started().stop()

    def _started(self) -> _native.Profiler:
        if self._profiler is None:
            raise RuntimeError("Make the calls inside `with torch_glow.profile() as profile:`")
        return self._profiler

    @property
    def kernels(self) -> tuple[KernelTime, ...]:
        """In the order in which they first ran."""
        return tuple(
            KernelTime(
                kernel_name(kernel := entry["kernel"]),
                tuple(kernel["operators"]),
                kernel["module"],
                kernel["source"],
                entry["calls"],
                entry["seconds"],
                kernel["operations"],
                kernel["bytes"],
            )
            for entry in json.loads(self.to_json())["kernels"]
        )

    def to_json(self) -> str:
        return self._started().json()

    def __repr__(self) -> str:
        return _native.profile_text(self.to_json()) if self._profiler else "<Profile, not entered>"

    def _repr_html_(self) -> str | None:
        return tables_as_html(_native.profile_tables(self.to_json())) if self._profiler else None


def profile() -> Profile:
    """For `with torch_glow.profile() as profile:`."""
    return Profile()
