"""Traces a Python model for one kind of call, with guards that tell when the trace holds."""

import collections
import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit._trace import TracerWarning

from torch_glow import _native
from torch_glow._errors import CaptureError, naming_what_is_untraceable
from torch_glow._example import Example
from torch_glow._held import held_objects, held_tensors, scripted_parts, storages_of, tensors_in
from torch_glow._memory import Ledger, constant_nodes
from torch_glow._outcome import Arguments, Trial
from torch_glow._reads import Reads, tracing_paused
from torch_glow._rehearsal import Draws, detached, layout_of, refusing_rebinding, rehearsal
from torch_glow._settings import Settings
from torch_glow._sizes import are_sizes, departs_from_python
from torch_glow._snapshot import make_writable
from torch_glow._structure import Counters, Structure, dispatches_in_python, is_subclass
from torch_glow._tags import Tags
from torch_glow._templates import template_of
from torch_glow._variables import Variables, integers_of, refusing_tests_of
from torch_glow._watch import Assigned

_C: Any = torch._C
_DISAGREEMENT = (
    "two runs on the same input disagree, so it keeps state in Python or behaves differently while "
    "it is traced"
)


def lent_tensors(structure: Structure) -> list[Tensor]:
    """The weights of modules that are passed as arguments. They are the caller's, and so live."""
    return [tensor for module in structure.modules() for _, tensor in held_tensors(module)]


def _reachable(model: nn.Module, structure: Structure) -> list[Tensor]:
    """The model's tensors and the lent ones, each once."""
    tensors = (*(tensor for _, tensor in held_tensors(model)), *lent_tensors(structure))
    return list({id(tensor): tensor for tensor in tensors}.values())


def _subclass_of(result: Tensor) -> type[Tensor] | None:
    """A graph gives a plain tensor for one whose class only overrides functions."""
    if not is_subclass(result) or dispatches_in_python(result):
        return None
    if vars(result):
        raise CaptureError(f"it returns a {type(result).__name__} that has attributes")
    return type(result)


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


def _script_owner(model: nn.Module) -> Any:
    """The tracer knows ScriptModules and objects only as parts of the module that it traces."""
    parts, objects = scripted_parts(model), list(held_objects(model))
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

    def forget(self, model: nn.Module, kept: list["Capture"]) -> None:
        """The model has been changed, as by pruning, and only these captures are left."""
        self.read = set()
        self.assigned -= {path for path, _ in model.named_parameters(remove_duplicate=False)}
        held = {*map(id, tensors_in(model)), *(id(t) for each in kept for t in each.state)}
        self.written = {key: tensor for key, tensor in self.written.items() if key in held}

    def assigned_in(self, model: nn.Module) -> Assigned:
        modules, names = dict(model.named_modules()), collections.defaultdict(set)
        for owner, _, name in (path.rpartition(".") for path in self.assigned):
            names[id(modules.get(owner))].add(name)
        return names


class Capture:
    """Holds for calls with the example's structure, dtypes and ranks, while its guards pass."""

    def __init__(
        self,
        model: nn.Module,
        part: nn.Module,
        structure: Structure,
        tensors: Sequence[Tensor],
        history: History,
    ) -> None:
        """`part` is what is called: the model, or one of its submodules."""
        self._part, self._history = part, history
        self.owner = _script_owner(model)
        self.written: list[int] = []  # Places among the call's tensors and the state.
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
            tracing_paused(),
        ):
            make_writable(model)
            inputs = list(map(detached, tensors))
            self._capture_graph(model, structure, inputs)
            self.example = Example.of(structure, inputs)
        self.layout = layout_of(tensors) if self._reads_layout else None

    def compile(self, settings: Settings, live: list[Tensor]) -> None:
        """It comes before any call, and again when more of the model's tensors are `live`."""
        self.method = _native.Method(
            self.graph, None, self.owner, settings, self._outside + live, self.written
        )

    def __call__(self, tensors: Sequence[Tensor], arguments: Arguments) -> Any:
        """Raises if a guard fails, and has then changed nothing."""
        results = self.run([*tensors, *self.state])
        if self.rebuild is None:
            return results
        needs_arguments = self.outcome.needs_arguments
        return self.rebuild(results, arguments) if needs_arguments else self.rebuild(results)

    def run(self, operands: Sequence[Tensor]) -> Any:
        """The method's results for a call's tensors and the state. It raises as a call does."""
        if self.layout is not None and self.layout != layout_of(operands[: len(self.layout)]):
            raise RuntimeError("the model reads strides that differ from the traced ones")
        if not self.tags.hold_for(operands):
            raise RuntimeError("the model reads attributes that differ from the traced ones")
        draws = Draws(self._generators) if self._generators else None
        try:
            return self.method(*operands)
        except Exception:
            if draws is not None:
                draws.undo()
            raise

    @property
    def draws(self) -> bool:
        return bool(self._generators)

    @property
    def is_direct(self) -> bool:
        """Whether `run` does no more than to call `method`."""
        return self.layout is None and not self.draws

    def _capture_graph(self, model: nn.Module, structure: Structure, inputs: list[Tensor]) -> None:
        variables = Variables(model)
        with variables.recording():
            expected = self._run_eagerly(model, structure, inputs)
        self.watch, integers = variables.watch, integers_of(model)
        for item in (*structure.owners(), *structure.classes()):
            variables.add(item)
        variables.check_identities(structure.fill(inputs))
        self.graph, ledger = self._best_trace(model, structure, inputs, expected, variables.tensors)
        roots = _native.write_roots(self.graph)
        if self._note_written_constants(model, roots):
            return self._capture_graph(model, structure, inputs)
        self.tags = Tags(inputs, variables.names)
        self._outside = ledger.settle_constants(self.graph, list(tensors_in(model)))
        used = storages_of(self._outside)
        self.watch.add_tensors(
            self._outside + [t for t in variables.tensors if storages_of([t]) & used]
        )
        # What a second run changes again is the model's own state, and no guard.
        changed = [*variables.drop_changed(), *integers.drop_changed()]
        if counters := [slot for slot in changed if type(slot.get()) is int]:
            with refusing_tests_of(counters):
                self._run_eagerly(model, structure, inputs)
        operands = list(self.graph.inputs())[self.owner is not None :]
        self.written = [i for i, x in enumerate(operands) if i in self.written or x in roots]
        return None

    def _note_written_constants(self, model: nn.Module, roots: list[torch.Value]) -> bool:
        """Whether the graph has any of the model's, which only other shapes write."""
        nodes = (root.node() for root in roots if root.node().kind() == "prim::Constant")
        constants = {id(node.t("value")) for node in filter(_native.is_tensor_constant, nodes)}
        held, written = tensors_in(model) if constants else (), self._history.written
        new = {id(t): t for t in held if id(t) in constants and id(t) not in written}
        written.update(new)
        return bool(new)

    def _best_trace(
        self,
        model: nn.Module,
        structure: Structure,
        inputs: list[Tensor],
        expected: Trial,
        outside: list[Tensor],
    ) -> tuple[torch.Graph, Ledger]:
        """A trace for all sizes if one can be trusted, and otherwise an exact one."""
        mutable = inputs + _reachable(model, structure)
        # The model has just run, so an exception is the tracer's doing.
        with rehearsal(mutable), contextlib.suppress(Exception):
            return self._trace(model, structure, inputs, expected, outside, exact=False)
        _require_agreement(self._run_eagerly(model, structure, inputs).tensors, expected.tensors)
        with rehearsal(mutable):
            return self._trace(model, structure, inputs, expected, outside, exact=True)

    def _run_eagerly(self, model: nn.Module, structure: Structure, inputs: list[Tensor]) -> Trial:
        """Raises the user's own errors, finds what the model writes, and returns its results."""
        held, own = _reachable(model, structure), list(map(detached, inputs))
        named = [(f"`{p}`", t) for m in (model, *structure.modules()) for p, t in held_tensors(m)]
        with rehearsal(inputs + held) as changed:
            draws = Draws()
            with (
                refusing_rebinding(named, with_layout=True),
                refusing_rebinding((("an input", t) for t in own), with_layout=False),
            ):
                trial = Trial(self._part, structure, own)
            self._generators = draws.used()
            if not trial.can_be_repeated():
                raise CaptureError(
                    "it changes an argument in something other than a list, a set, a dict or an "
                    "ordinary attribute"
                )
            trial.tensors = [result.clone() for result in trial.tensors]
        self._history.counters |= trial.counters
        # Written buffers become inputs, because the tracer drops a write to a constant.
        written, lent = self._history.written, set(map(id, lent_tensors(structure)))
        written.update({id(t): t for t in held if id(t) in changed})
        # So do sparse ones, which cannot be constants.
        self.state = [
            t for t in held if id(t) in written or id(t) in lent or t.layout != torch.strided
        ]
        self.written = [i for i, t in enumerate((*inputs, *self.state)) if id(t) in changed]
        return trial

    def _trace(
        self,
        model: nn.Module,
        structure: Structure,
        inputs: list[Tensor],
        expected: Trial,
        outside: list[Tensor],
        exact: bool,
    ) -> tuple[torch.Graph, Ledger]:
        ledger = Ledger(inputs, _reachable(model, structure))

        def flat_forward(*tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
            reads = Reads(model, exact, ledger)
            ledger.make(tensors)
            for weight in outside:
                reads.admit(weight)
            trial = reads.watch(lambda: Trial(self._part, structure, tensors))
            if not exact and (reads.missed_size or departs_from_python(reads.graph)):
                raise CaptureError("it uses a size in a way that the tracer cannot follow")
            if self._generators:
                reads.keep_draws()
            self._reads_layout = reads.saw_layout
            with tracing_paused():
                ledger.close(trial.tensors)
            return self._flatten_output(trial, expected)

        before = dict(held_tensors(model))
        with warnings.catch_warnings(), naming_what_is_untraceable():
            warnings.simplefilter("ignore", TracerWarning)
            # Unlike torch.jit.trace, this registers no function that would outlive the capture.
            graph: torch.Graph = _C._create_graph_by_tracing(
                flat_forward, [*inputs, *self.state], lambda _: "", True, False, self.owner, []
            )[0]
        constants = [node.t("value") for node in constant_nodes(graph)]
        ledger.check_constants(constants)
        self._refuse_assigned_state(before, dict(held_tensors(model)), set(map(id, constants)))
        return graph, ledger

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

        classes = {
            i: kind for i, t in enumerate(tensors) if not sizes[i] and (kind := _subclass_of(t))
        }

        def rebuild(results: tuple[Tensor, ...], arguments: Arguments | None = None) -> Any:
            values: list[Any] = [
                r.item() if size else r for r, size in zip(results, sizes, strict=True)
            ]
            for place, kind in classes.items():
                values[place] = values[place].as_subclass(kind)
            return outcome.repeat(values, arguments)

        is_flat = type(output) is tuple and list(map(id, output)) == list(map(id, tensors))
        are_plain = not (classes or outcome.needs_arguments)
        as_is = are_plain and not any(sizes) and (is_flat or isinstance(output, Tensor))
        template = template_of(output, tensors, sizes) if are_plain else None
        self.rebuild: Callable[..., Any] | None = None if as_is else template or rebuild
        return output if as_is and isinstance(output, Tensor) else tuple(tensors)
