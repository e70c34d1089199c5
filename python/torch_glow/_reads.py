"""Turns what Python reads from tensors during a trace into guards in the traced graph.

While tracing, a size is a 0-dim tensor, so arithmetic on sizes is recorded. The trace goes wrong
only where such a tensor, or any other, becomes a Python value: in a branch, an index or `.item()`.
Where that is not enough, an exact trace gives Python plain numbers and guards every one of them.
"""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_glow import _native
from torch_glow._errors import CaptureError
from torch_glow._frames import attributes_taken, is_users_code, names_in_arguments, profiling
from torch_glow._functions import drop_insides_of_functions
from torch_glow._memory import Ledger
from torch_glow._names import ModuleMarker
from torch_glow._sizes import are_sizes
from torch_glow._unchanged import unchanged_nodes

_C: Any = torch._C
_TRACER = _C._parse_dispatch_key("Tracer")

# These methods look at a tensor without going through the dispatcher.
_READS_ELEMENTS = {"tolist", "numpy", "data_ptr", "untyped_storage", "__dlpack__"}
_READS_LAYOUT = {"stride", "is_contiguous", "storage_offset"}
_READS_SIZES = {"size", "shape", "numel", "nelement", "nbytes", "dim_order"}
_SEEDS = {"manual_seed", "seed", "set_state"}
_READS = _READS_ELEMENTS | _READS_LAYOUT
_WATCHED = _READS | _SEEDS
_TO_NUMBER = {"aten::Int", "aten::ScalarImplicit", "aten::Float"}
_SQUEEZES = {"aten::squeeze", "aten::squeeze_"}


@contextlib.contextmanager
def tracing_paused() -> Iterator[None]:
    state = _C._get_tracing_state()
    _C._set_tracing_state(None)
    try:
        yield
    finally:
        _C._set_tracing_state(state)


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """Hides operators from the tracer and from `Reads`, also inside a dispatch mode's handler."""
    with _C._SetExcludeDispatchKeyGuard(_TRACER, True), _C._DisableTorchDispatch():
        yield


def _tracer_included() -> Any:
    return _C._SetExcludeDispatchKeyGuard(_TRACER, False)


_Site = tuple[FrameType, int]


def _site(frame: FrameType) -> _Site:
    """The instruction that the frame is running."""
    return frame, frame.f_lasti


def _is_ours(frame: FrameType) -> bool:
    return frame.f_globals.get("__package__") == __package__


def _is_size(value: object) -> bool:
    is_number = isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad
    return is_number and are_sizes([value])[0]  # type: ignore[list-item]


def _is_passed_on(guard: torch.Node) -> bool:
    """Whether an operator that was recorded after the guard takes the guarded value as a number."""
    for use in reversed(guard.inputsAt(0).uses()):
        if use.user.kind() in _TO_NUMBER and any(
            taker.user.isAfter(guard) for taker in use.user.output().uses()
        ):
            return True
    return False


class Reads(TorchDispatchMode):
    """Active inside a trace. A torch function mode would turn off PyTorch's own fast paths."""

    def __init__(self, model: torch.nn.Module, exact: bool, ledger: Ledger) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._exact, self._ledger = exact, ledger
        self._marker = ModuleMarker(model)
        self.missed_size = False  # Python used a size in a way that only an exact trace can follow.
        self.graph: Any = _C._get_tracing_state().graph()
        self.saw_layout = False
        self._seeds = False
        self._admitted: dict[int, Tensor] = {}
        self._recent: list[tuple[_Site, torch.Node]] = []
        self._failure: Exception | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Skipping it would import it, which takes seconds.
        return False

    def watch(self, action: Callable[[], Any]) -> Any:
        state = _C._get_tracing_state()
        sizes = _PlainSizes(self) if self._exact else contextlib.nullcontext()
        try:
            with profiling(self._on_event), self, sizes:
                result = _native.watch_items(self._on_item, action)
        except IndexError:
            # PyTorch sets a traced index aside before it checks the bounds. Unless a `select` takes
            # it now, the thread's next trace uses it after it has been freed.
            _C._set_tracing_state(state)
            torch.zeros(1).select(0, 0)
            raise
        finally:
            self._recent.clear()
        if self._failure:
            raise self._failure
        if self._seeds and any(node.isNondeterministic() for node in self.graph.nodes()):
            raise CaptureError("it seeds a random generator. Draw once, and keep that in a buffer")
        drop_insides_of_functions(self.graph, self._ledger, self._guard_operands)
        self._guard_counts()
        self._guard_unchanged()
        return result

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = func._schema.name
        # The tracer steps aside while an operator that it has recorded runs. Of some others, such
        # as a convolution, it records the parts, and a handler would hide those from it.
        is_recorded = _C._get_tracing_state() is None
        has_parts = not is_recorded and any("Tensor" in str(r.type) for r in func._schema.returns)
        # It has recorded `copy_` without stepping aside.
        has_parts &= name not in ("aten::lift_fresh", "aten::copy_")
        if name == "aten::lift_fresh":
            self._ledger.add_constants(args)
        self._ledger.use([*args, *kwargs.values()] if kwargs else args)
        if func._schema.is_mutable:
            written = self._note_writes(func._schema, args, kwargs or {})
            if not is_recorded and not func._schema.returns:
                return self._write_in_parts(func, args, kwargs or {}, written)
        with _tracer_included() if has_parts else contextlib.nullcontext():
            result = func(*args, **(kwargs or {}))
        self._ledger.make(result)
        if is_recorded:
            self._excuse_arguments(_site(sys._getframe(1)))
        elif name == "aten::lift_fresh":
            return self._copy_on_each_call(result)
        elif isinstance(result, bool | int | float) and name != "aten::_local_scalar_dense":
            self._guard_answer(name, map(self._value_of, args), result)
        return result

    def _note_writes(self, schema: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        given = dict(zip((formal.name for formal in schema.arguments), args, strict=False)) | kwargs
        written = [given.get(formal.name) for formal in schema.arguments if formal.is_write]
        with _unobserved():
            self._ledger.write(written)
        return written

    def _write_in_parts(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[Any]
    ) -> None:
        """The tracer skips an operator without results, but can record those that it calls."""
        tensors = [leaf for leaf in tree_leaves(written) if isinstance(leaf, Tensor)]
        before = [self._value_of(tensor).unique() for tensor in tensors]
        for formal, value in zip(func._schema.arguments, args, strict=False):
            # A `_foreach` operator takes these numbers straight from memory.
            if formal.name == "scalars" and isinstance(value, Tensor):
                self._guard_elements(value)
        with _tracer_included():
            func(*args, **kwargs)
        if any(self._value_of(t).unique() == old for t, old in zip(tensors, before, strict=True)):
            raise CaptureError(
                f"the tracer does not see what {func._schema.name} writes. "
                "Use torch.compile, or lower the result of torch.export.export"
            )

    def _on_item(self, tensor: Tensor) -> None:
        try:
            self._recent.append((_site(sys._getframe(1)), self._guard_elements(tensor)))
        except Exception as error:
            # PyTorch would only log it.
            self._failure = error

    def _copy_on_each_call(self, literal: Tensor) -> Tensor:
        """`torch.tensor([1, 2])` becomes a constant, which the model must not write or return."""
        with _unobserved():
            fresh = literal.clone()
        self._ledger.make(fresh)
        _C._set_value_trace(fresh, self.graph.insert("aten::clone", [self._value_of(literal)]))
        return fresh

    def _excuse_arguments(self, site: _Site) -> None:
        """In `x.view(n, -1)` PyTorch reads `n` too, but the same instruction records its use."""
        guards = [guard for where, guard in self._recent if where == site]
        self._recent = []
        for guard in guards:
            if _is_passed_on(guard):
                guard.destroy()
            else:
                self._recent.append((site, guard))

    def _on_event(self, frame: FrameType, event: str, function: Callable[..., Any]) -> None:
        self._marker.on_event(frame, event)
        if event == "call":
            self._on_call(frame)
        if event != "c_call":
            return
        self.missed_size |= function is torch.numel
        if function is isinstance and not self._exact:
            self._on_isinstance(frame)
        name = getattr(function, "__name__", "")
        if name not in _WATCHED or _C._get_tracing_state() is None or _is_ours(frame):
            return
        owner = getattr(function, "__self__", None)
        if isinstance(owner, Tensor):
            self.on_method(owner, name)
        self._seeds |= name in _SEEDS and isinstance(owner, torch.Generator)

    def on_method(self, tensor: Tensor, name: str) -> None:
        self.saw_layout |= name in _READS_LAYOUT or name == "untyped_storage"
        if name in _READS_ELEMENTS:
            guard: Any = self._guard_elements(tensor)
            if name != "tolist":
                self._ledger.lend(tensor, guard.inputsAt(1).toIValue())

    def _on_isinstance(self, frame: FrameType) -> None:
        """Under the tracer a size is no `int`. Libraries know that, and branch on it."""
        if "int" not in frame.f_code.co_names or not is_users_code(frame.f_code, frame.f_globals):
            return
        names = names_in_arguments(frame, "isinstance")
        if "int" in names and _C._get_tracing_state() is not None:
            values = [value for name, value in frame.f_locals.items() if name in names]
            self.missed_size |= bool(names & _READS_SIZES) or any(
                map(_is_size, tree_leaves(values))
            )

    def _on_call(self, frame: FrameType) -> None:
        if frame.f_code is Tensor.__hash__.__code__:
            # A tensor is hashed by identity, so a size is never found in a set or a dict.
            if not self._exact and _C._get_tracing_state() is not None:
                self.missed_size |= _is_size(frame.f_locals["self"])
        elif "nbytes" in frame.f_code.co_names:
            # Reading a property gives no event.
            self.missed_size = True
        elif not _READS.isdisjoint(frame.f_code.co_names):
            # Nor does a method that C code calls, as in `map(Tensor.tolist, xs)`.
            self.missed_size |= not _READS.isdisjoint(attributes_taken(frame.f_code, "Tensor"))

    def admit(self, weight: Tensor) -> None:
        """The tracer refuses a constant that needs gradients, having printed all its elements."""
        if (
            not weight.requires_grad
            or self._ledger.has_made(weight)
            or id(weight) in self._admitted
        ):
            return
        self._admitted[id(weight)] = weight
        with _unobserved():
            constant = weight.detach()
        _C._set_value_trace(weight, _C._get_value_trace(constant))

    def guard_shape(self, tensor: Tensor) -> None:
        with tracing_paused():
            shape = tensor.shape
        self._guard_sizes(self._value_of(tensor), shape)

    def _guard_operands(self, node: Any) -> None:
        with self.graph.insert_point_guard(node):
            for operand in filter(torch.Value.isCompleteTensor, node.inputs()):
                self._guard_sizes(operand, operand.type().sizes())

    def _guard_sizes(self, value: Any, sizes: Sequence[int]) -> None:
        for axis, size in enumerate(sizes):
            self._guard_answer("aten::size", [value, self._value_of(axis)], size)

    def keep_draws(self) -> None:
        """The tracer drops one that nobody reads, which would change all later numbers."""
        for node in list(self.graph.nodes()):
            draw = next(node.outputs(), None) if node.isNondeterministic() else None
            if draw is not None and draw.isCompleteTensor():
                self._guard_answer("aten::dim", [draw], draw.type().dim())

    def _guard_counts(self) -> None:
        """Python sees how many pieces a split gave, and how many axes a squeeze left."""
        # A guard that follows its node joins that one's group, which a list could not leave.
        for node, after in itertools.pairwise([*self.graph.nodes(), self.graph.return_node()]):
            if node.kind() == "prim::ListUnpack":
                with self.graph.insert_point_guard(after):
                    self._guard_answer("aten::len", [node.input()], node.outputsSize())
            elif node.kind() in _SQUEEZES:
                with self.graph.insert_point_guard(after):
                    self._guard_answer("aten::dim", [node.output()], node.output().type().dim())

    def _guard_unchanged(self) -> None:
        """A copy would have other strides than its operand, and a sum other sizes."""
        for node in unchanged_nodes(self.graph):
            question = "aten::size" if node.kind() == "aten::sum_to_size" else "aten::sym_stride"
            self.graph.setInsertPoint(
                place := self.graph.create("prim::Placeholder", 0).insertAfter(node)
            )
            for axis in map(self._value_of, range(node.output().type().dim())):
                pair = [
                    self.graph.insert(question, [x, axis])
                    for x in (node.inputsAt(0), node.output())
                ]
                self._guard_answer("aten::sub", pair, 0)
            self.graph.setInsertPoint(self.graph.return_node())
            place.destroy()

    def _value_of(self, argument: object) -> Any:
        if isinstance(argument, Tensor):
            return _C._get_value_trace(argument)
        return self.graph.insertConstant(argument)

    def _guard_elements(self, tensor: Tensor) -> torch.Node:
        with _unobserved():
            expected = tensor.clone()
        return self._guard(self._value_of(tensor), expected)

    def _guard_answer(self, question: str, operands: Any, answer: float) -> None:
        actual = self.graph.insert(question, list(operands))
        with _unobserved():
            expected = torch.tensor(answer, dtype=type(answer))  # type: ignore[arg-type]
        self._guard(self.graph.insert("prim::NumToTensor", [actual]), expected)

    def _guard(self, actual: Any, expected: Tensor) -> torch.Node:
        self._ledger.add_constants([expected])
        operands = [actual, self.graph.insertConstant(expected)]
        node: torch.Node = self.graph.create("glow::traced_guard", operands, 0)
        self.graph.insertNode(node)
        # So that a saved module can name the line.
        node.copyMetadata(actual.node())
        return node


class _PlainSizes(TorchFunctionMode):
    """Makes a trace exact. It also admits the outside weights that no variable led to."""

    def __init__(self, reads: Reads) -> None:
        super().__init__()
        self._reads = reads

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _C._get_tracing_state() is None:
            return func(*args, **kwargs)
        tensors = [item for item in tree_leaves((args, kwargs)) if isinstance(item, Tensor)]
        for tensor in tensors:
            if tensor.requires_grad and not tensor._is_view():
                self._reads.admit(tensor)
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name == "__deepcopy__":  # It would copy the storage, which the tracer cannot follow.
            return tensors[0].clone()
        if name in _READS and not _is_ours(sys._getframe(1)):
            self._reads.on_method(tensors[0], name)
        if name not in _READS_SIZES:
            return func(*args, **kwargs)
        self._reads.guard_shape(tensors[0])
        self._reads.saw_layout |= name == "dim_order"
        with tracing_paused():
            return func(*args, **kwargs)
