"""Every workload by name, and what is kept on disk for each between runs."""

import contextlib
import hashlib
import io
import pickle
import shutil
import tempfile
from fnmatch import fnmatch
from importlib import metadata
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tools.bench import odd, operators, pretrained, variants, workloads
from tools.bench.case import CACHE, Case, Reference, as_arrays

MODULES = (workloads, odd, operators, pretrained, variants)
ALL = {name: workload for module in MODULES for name, workload in module.WORKLOADS.items()}


def select(
    names: list[str], among: dict[str, workloads.Workload] = ALL
) -> list[workloads.Workload]:
    """The workloads that belong to one of the named suites, or whose name matches a pattern."""
    chosen = {}
    for name in names:
        found = [w for w in among.values() if name == w.suite or fnmatch(w.name, name)]
        if not found:
            known = ", ".join(among)
            raise ValueError(f"no workload or suite is named {name!r}; there are {known}")
        chosen |= {workload.name: workload for workload in found}
    return list(chosen.values())


def folder_of(workload: workloads.Workload) -> Path:
    """A folder that is emptied when the workloads' source or a library that builds them changes."""
    key = hashlib.sha256()
    for module in MODULES:
        if module is workloads or workload.name in module.WORKLOADS:
            key.update(Path(module.__file__).read_bytes())
    for package in ("torch", "torchvision", "transformers"):
        key.update(metadata.version(package).encode())
    folder = CACHE / workload.name / key.hexdigest()[:16]
    if not folder.exists():
        shutil.rmtree(folder.parent, ignore_errors=True)
        folder.mkdir(parents=True)
    return folder


@torch.no_grad()
def reference(workload: workloads.Workload) -> Reference:
    module, inputs = workload.build()
    # The counter sees only plain products, not those inside fused attention and recurrence.
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        module(*inputs)
    return Reference(as_arrays(inputs), as_arrays(module(*inputs)), counter.get_total_flops())


def export_onnx(case: Case) -> None:
    module, inputs = ALL[case.name].build()
    with tempfile.TemporaryDirectory(dir=case.folder) as scratch, torch.no_grad():
        partial = Path(scratch, case.onnx.name)
        with contextlib.redirect_stderr(io.StringIO()):
            torch.onnx.export(module, inputs, partial, external_data=False, verbose=False)
        partial.rename(case.onnx)


def prepare(workload: workloads.Workload, threads: int, onnx: bool, mapped: bool) -> Case:
    case = Case(workload.name, folder_of(workload), threads, mapped)
    if not case.reference_file.exists():
        case.reference_file.write_bytes(pickle.dumps(reference(workload)))
    if onnx and not case.onnx.exists():
        export_onnx(case)
    if mapped and not case.weights.exists():
        torch.save(workload.build()[0].state_dict(), case.weights)
    return case
