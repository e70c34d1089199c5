"""Traces a Python model for one kind of call, with guards that tell when the trace holds."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit._trace import TracerWarning
from torch.nn.parameter import is_lazy

from torch_glow import _native
from torch_glow._example import Example
from torch_glow._outcome import Arguments, Trial
from torch_glow._reads import Reads, tracing_paused
from torch_glow._settings import Settings
from torch_glow._sizes import are_sizes, departs_from_python
from torch_glow._snapshot import (
    held_objects,
    held_tensors,
    own_constants,
    storages_of,
    tensor_constants,
)
from torch_glow._structure import Counters, Structure

_C: Any = torch._C
_DISAGREEMENT = (
    "two runs on the same input disagree, so it keeps state in Python or behaves differently while "
    "it is traced"
)


class CaptureError(RuntimeError):
    """No graph can stand for the model, so `lower` refuses it."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"torch_glow.lower cannot capture this model: {cause}")


def _differs(tensor: Tensor, earlier: Tensor | None) -> bool:
    if earlier is None or not _is_dense(tensor) or tensor.is_meta or torch.equal(tensor, earlier):
        return False
    return tensor.is_quantized or not torch.allclose(tensor, earlier, 0, 0, equal_nan=True)


@contextlib.contextmanager
def _watching(tensors: Sequence[Tensor]) -> Iterator[list[tuple[Tensor, Tensor | None]]]:
    """Afterwards, lists those that were written, with their earlier elements if these are known."""
    versions = [tensor._version for tensor in tensors]
    backup = _native.Backup(tensors)
    written: list[tuple[Tensor, Tensor | None]] = []
    try:
        yield written
    finally:
        for tensor, version, earlier in zip(tensors, versions, backup.finish(), strict=True):
            # A write through `.data` leaves the version as it was.
            if tensor._version != version or _differs(tensor, earlier):
                written.append((tensor, earlier))


@contextlib.contextmanager
def rehearsal(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Undoes what the block does to these tensors and to the random generator."""
    gpus = sorted({tensor.get_device() for tensor in tensors if tensor.is_cuda})
    written: list[tuple[Tensor, Tensor | None]] = []
    try:
        with torch.random.fork_rng(devices=gpus), _watching(tensors) as written:
            yield
    finally:
        for tensor, earlier in written:
            if earlier is not None:
                tensor.copy_(earlier)
    if any(earlier is None for _, earlier in written):
        raise CaptureError("it writes to a tensor from another thread, or by no operator")


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or is_lazy(tensor))


def _memory(tensor: Tensor, with_layout: bool) -> object:
    return storages_of([tensor]), tensor.dtype, with_layout and _layout([tensor])


@contextlib.contextmanager
def _refusing_rebinding(named: Iterable[tuple[str, Tensor]], with_layout: bool) -> Iterator[None]:
    """The tracer cannot follow a tensor to other memory. One that was moved is put back."""
    before = [(name, tensor, tensor.data) for name, tensor in named if _is_dense(tensor)]
    moved = []
    try:
        yield
    finally:
        for name, tensor, data in before:
            if _memory(tensor, with_layout) != _memory(data, with_layout):
                tensor.data = data
                moved.append(name)
    if moved:
        raise CaptureError(
            f"it gives {moved[0]} other memory or another shape, as assigning to `.data` does. "
            "Write to it in place instead, for example with `copy_`"
        )


def lent_tensors(structure: Structure) -> list[Tensor]:
    """The weights of modules that are passed as arguments. They are the caller's, and so live."""
    return [tensor for module in structure.modules() for _, tensor in held_tensors(module)]


def _layout(tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return [(t.shape, t.stride(), t.storage_offset()) for t in tensors]


def _agree(ours: Tensor, eager: Tensor) -> bool:
    if ours.is_nested or ours.layout != torch.strided or ours.is_meta:
        return ours.dtype == eager.dtype
    if (ours.shape, ours.dtype) != (eager.shape, eager.dtype):
        return False
    if eager.is_quantized:
        return _agree(ours.dequantize(), eager.dequantize())
    if not eager.is_floating_point() or eager.numel() == 0:
        return torch.allclose(ours, eager, equal_nan=True)
    tolerance = max(1e-3, 8 * torch.finfo(eager.dtype).eps)
    scale = eager.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(ours, eager, tolerance, tolerance * scale, equal_nan=True)


def _require_agreement(ours: list[Tensor], eager: list[Tensor]) -> None:
    if len(ours) != len(eager) or not all(map(_agree, ours, eager)):
        raise CaptureError(_DISAGREEMENT)


def _scripted_parts(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, torch.jit.ScriptModule):
        return [module]
    return [part for child in module.children() for part in _scripted_parts(child)]


def _script_owner(model: nn.Module) -> Any:
    """The tracer knows ScriptModules and objects only as parts of the module that it traces."""
    parts, objects = _scripted_parts(model), list(held_objects(model))
    if not parts and not objects:
        return None
    holder = nn.Module()
    for number, part in enumerate(parts):
        holder.add_module(f"part{number}", part)
    for number, item in enumerate(objects):
        setattr(holder, f"object{number}", item)
    return torch.jit._recursive.create_script_module(holder, lambda _: [], share_types=False)._c  # type: ignore[no-untyped-call]


@dataclass
class History:
    """What a model's captures did with its tensors. One call may change what another reads."""

    written: dict[int, Tensor] = field(default_factory=dict)  # In place, by id.
    assigned: set[str] = field(default_factory=set)  # By path, as are the next.
    read: set[str] = field(default_factory=set)
    counters: Counters = frozenset()  # In their arguments.


class Capture:
    """Holds for calls with the example's structure, dtypes and ranks, while its guards pass."""

    def __init__(
        self,
        model: nn.Module,
        part: nn.Module,
        structure: Structure,
        tensors: Sequence[Tensor],
        settings: Settings,
        history: History,
    ) -> None:
        """`part` is what is called: the model, or one of its submodules."""
        self._part, self._history = part, history
        self.owner = owner = _script_owner(model)
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
            tracing_paused(),
        ):
            inputs = [t.clone() if t.is_inference() else t.detach() for t in tensors]
            self.graph = self._graph_of(model, structure, inputs, owner)
            own_constants(self.graph, model)
            self.example = Example.of(structure, inputs)
        self.layout = _layout(tensors) if self._reads_layout else None
        self.method = _native.Method(self.graph, None, owner, settings)

    def __call__(self, tensors: Sequence[Tensor], arguments: Arguments) -> Any:
        """Raises if a guard fails, and has then changed nothing."""
        if self.layout is not None and self.layout != _layout(tensors):
            raise RuntimeError("the model reads strides that differ from the traced ones")
        operands = [*tensors, *self.state]
        saved = [(operands[i], operands[i].clone()) for i in self.written]
        generator = torch.get_rng_state() if self.draws else None
        try:
            results = self.method(*operands)
        except Exception:
            if generator is not None:
                torch.set_rng_state(generator)
            with torch.no_grad():
                for tensor, elements in saved:
                    tensor.copy_(elements)
            raise
        return self.rebuild(results, arguments) if self.rebuild else results

    @property
    def is_direct(self) -> bool:
        """Whether calling `method` and then `rebuild` is all there is to do."""
        return self.layout is None and not (self.state or self.written or self.draws)

    def _graph_of(
        self, model: nn.Module, structure: Structure, inputs: list[Tensor], owner: Any
    ) -> torch.Graph:
        """A trace for all sizes if one can be trusted, and otherwise an exact one."""
        held = [*(t for _, t in held_tensors(model)), *lent_tensors(structure)]
        mutable = inputs + held
        with rehearsal(mutable):
            expected = self._run_eagerly(model, structure, inputs)
        # The model has just run, so an exception is the tracer's doing.
        with rehearsal(mutable), contextlib.suppress(Exception):
            return self._trace(model, structure, inputs, expected, owner, exact=False)
        with rehearsal(mutable):
            _require_agreement(
                self._run_eagerly(model, structure, inputs).tensors, expected.tensors
            )
        with rehearsal(mutable):
            return self._trace(model, structure, inputs, expected, owner, exact=True)

    def _run_eagerly(self, model: nn.Module, structure: Structure, inputs: list[Tensor]) -> Trial:
        """Raises the user's own errors, finds what the model writes, and returns its results."""
        inputs = [t.detach() for t in inputs]
        lent = {id(t): t for t in lent_tensors(structure)}
        held = list(({id(t): t for _, t in held_tensors(model)} | lent).values())
        generator = torch.get_rng_state()
        named = [(f"`{p}`", t) for m in (model, *structure.modules()) for p, t in held_tensors(m)]
        with (
            _watching([*inputs, *held]) as writes,
            _refusing_rebinding(named, with_layout=True),
            _refusing_rebinding((("an input", t) for t in inputs), with_layout=False),
        ):
            trial = Trial(self._part, structure, inputs)
        self.draws = not torch.equal(generator, torch.get_rng_state())
        if not trial.can_be_repeated():
            raise CaptureError(
                "it changes an argument in something other than a list, a set, a dict or an "
                "ordinary attribute"
            )
        self._history.counters |= trial.counters
        # Written buffers become inputs, because the tracer drops a write to a constant.
        written, changed = self._history.written, {id(t) for t, _ in writes}
        written.update({id(t): t for t in held if id(t) in changed})
        self.state = [t for t in held if id(t) in written or id(t) in lent]
        self.written = [i for i, t in enumerate((*inputs, *self.state)) if id(t) in changed]
        trial.tensors = [result.clone() for result in trial.tensors]
        return trial

    def _trace(
        self,
        model: nn.Module,
        structure: Structure,
        inputs: list[Tensor],
        expected: Trial,
        owner: Any,
        exact: bool,
    ) -> torch.Graph:
        computed = storages_of(inputs)

        def flat_forward(*tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
            reads = Reads(model, exact)
            trial = reads.watch(lambda: Trial(self._part, structure, tensors))
            if not exact and (reads.missed_size or departs_from_python(reads.graph)):
                raise CaptureError("it uses a size in a way that the tracer cannot follow")
            self._reads_layout = reads.saw_layout
            computed.update(reads.computed)
            return self._flatten_output(trial, expected)

        before = dict(held_tensors(model))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", TracerWarning)
            # Unlike torch.jit.trace, this registers no function that would outlive the capture.
            graph: torch.Graph = _C._create_graph_by_tracing(
                flat_forward, [*inputs, *self.state], lambda _: "", True, False, owner, []
            )[0]
        constants = [tensor for _, tensor in tensor_constants(graph)]
        if storages_of(constants) & computed:
            raise CaptureError("it computes a tensor in a way that the tracer cannot follow")
        self._refuse_assigned_state(before, dict(held_tensors(model)), set(map(id, constants)))
        return graph

    def _refuse_assigned_state(
        self, before: dict[str, Tensor], after: dict[str, Tensor], constants: set[int]
    ) -> None:
        history = self._history
        read = history.read | {path for path, t in before.items() if id(t) in constants}
        assigned = history.assigned | {p for p, t in before.items() if after.get(p) is not t}
        if read & assigned:
            path = min(read & assigned)
            raise CaptureError(f"it keeps state between calls by assigning to `{path}`")
        history.read, history.assigned = read, assigned

    def _flatten_output(self, trial: Trial, expected: Trial) -> Tensor | tuple[Tensor, ...]:
        output, outcome, tensors = trial.result, trial.outcome, trial.tensors
        sizes = are_sizes(tensors)
        self.outcome, self.size_results = outcome, sizes
        proper = [tensor for tensor, is_size in zip(tensors, sizes, strict=True) if not is_size]
        with tracing_paused():
            _require_agreement(proper, expected.tensors)
            if not trial.counts_like(expected):
                raise CaptureError(_DISAGREEMENT)

        def rebuild(results: tuple[Tensor, ...], arguments: Arguments | None = None) -> Any:
            pairs = zip(results, sizes, strict=True)
            return outcome.repeat([r.item() if size else r for r, size in pairs], arguments)

        is_flat = type(output) is tuple and list(map(id, output)) == list(map(id, tensors))
        is_plain = is_flat or isinstance(output, Tensor)
        as_is = is_plain and not any(sizes) and not outcome.edits_arguments
        self.rebuild = None if as_is else rebuild
        return output if as_is and isinstance(output, Tensor) else tuple(tensors)
