"""Watches a model run, to learn which modules make and read each tensor."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
)
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

_T = TypeVar("_T")
_ADDITIONS = {"add", "add_", "__add__", "__iadd__", "__radd__"}
_TAKE_ELEMENTS = {"item", "tolist", "numpy", "__setitem__", "__bool__", "__float__", "__int__"}
_KEPT, _COMPILED = "kept", "compiled"  # Reads by no function that can be named.
# A container would take a quantizer for one of its items, and a norm may be folded away.
_UNFIT_SOURCES = nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.modules.batchnorm._BatchNorm


@dataclass(eq=False)
class Flow:
    """One tensor, from one write to the next."""

    # The modules that made it and returned it unread, the innermost first.
    returned_by: list[nn.Module] = field(default_factory=list)
    reads: list[tuple[nn.Module, str]] = field(default_factory=list)  # With the function's name.


def _tensors(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _only(items: Iterable[_T]) -> _T | None:
    distinct = set(items)
    return distinct.pop() if len(distinct) == 1 else None


class _Run(TorchFunctionMode):
    """One call of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.inputs: dict[nn.Module, list[Flow]] = collections.defaultdict(list)  # For each call.
        self.outputs: dict[nn.Module, list[Flow]] = collections.defaultdict(list)
        self.calls: collections.Counter[nn.Module] = collections.Counter()
        self.called_by_keyword: set[nn.Module] = set()
        self.is_paused = False
        self._flows = WeakIdKeyDictionary()
        self._stack: list[tuple[nn.Module, dict[Flow, Tensor]]] = [(model, {})]

    def flow(self, tensor: Tensor) -> Flow:
        version = 0 if tensor.is_inference() else tensor._version
        versions: dict[int, Flow] = self._flows.setdefault(tensor, {})  # type: ignore[no-untyped-call]
        return versions.setdefault(version, Flow())

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def read(self, flows: Iterable[Flow], function: str) -> None:
        for flow in flows:
            flow.reads.append((self._stack[-1][0], function))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_paused:
            return func(*args, **(kwargs or {}))
        flows = [self.flow(tensor) for tensor in _tensors((args, kwargs))]
        with self.paused(), contextlib.ExitStack() as modes:
            # Some operators take another path under a dispatch mode, and give views.
            if isinstance(_get_current_dispatch_mode(), _CompiledReads):
                modes.enter_context(_pop_mode_temporarily())
            if torch.is_inference_mode_enabled():  # Its tensors would not count their writes.
                modes.enter_context(torch.inference_mode(False))
                modes.enter_context(torch.no_grad())
            result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        # Reading a size is no use of the elements, and nor is passing them on, as dropout does.
        if name in _TAKE_ELEMENTS or any(self.flow(t) not in flows for t in _tensors(result)):
            self.read(flows, name)
        return result

    def enter(self, module: nn.Module, tensors: list[Tensor]) -> None:
        given = {self.flow(tensor): tensor for tensor in tensors}
        self.calls[module] += 1
        self.inputs[module] += list(given)[:1]
        self._stack.append((module, given))

    def leave(self, module: nn.Module, output: object) -> object:
        """Gives what the caller is to get."""
        given = self._stack.pop()[1]
        if not isinstance(output, Tensor):
            return output
        flow = self.flow(output)
        if flow not in given and not flow.reads and not output._is_view():
            # The caller of an in-place module may go on with what it passed, and drop the result.
            if any(output is tensor for tensor in given.values()) and not output.requires_grad:
                output = output.detach()
                flow = self.flow(output)
            flow.returned_by.append(module)
        self.outputs[module].append(flow)
        return output

    def finish(self, result: object) -> None:
        """A module's result that outlives the call may be read by anyone, whatever holds it."""
        results = {flow for flows in self.outputs.values() for flow in flows}
        alive = results.intersection(map(self.flow, list(self._flows)))
        self.read(alive.union(map(self.flow, _tensors(result))), _KEPT)


class _CompiledReads(TorchDispatchMode):
    """Tells a run of the operators that TorchScript and C++ call, which it does not see."""

    def __init__(self, run: _Run) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._run = run

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # It takes seconds to import.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run, is_seen = self._run, self._run.is_paused
        with run.paused():
            if not is_seen:
                run.read(map(run.flow, _tensors((args, kwargs))), _COMPILED)
            return func(*args, **(kwargs or {}))


class Dataflow:
    """What held in every call that was watched."""

    def __init__(self, model: nn.Module, layers: Iterable[nn.Module]) -> None:
        self._model, self._layers = model, list(layers)
        self._siblings = {layer: {layer} for layer in self._layers}
        self._followers: dict[nn.Module, set[nn.Module | None]] = collections.defaultdict(set)
        self._leaders: dict[nn.Module, set[nn.Module | None]] = collections.defaultdict(set)
        self._sources: dict[nn.Module, set[nn.Module | None]] = collections.defaultdict(set)
        self._calls: collections.Counter[nn.Module] = collections.Counter()
        self._skipped: set[nn.Module] = set()
        self._lenders: set[nn.Module] = set()

    def siblings(self, layer: nn.Module) -> set[nn.Module]:
        """The layers that read the same tensors, and this one."""
        return self._siblings[layer]

    def follower(self, layer: nn.Module) -> nn.Module | None:
        """The module that alone reads the layer's results, and reads nothing else.

        Nothing else uses the weights of either, so the two can be merged.
        """
        follower = _only(self._followers[layer])
        if follower is None or {layer, follower} & self._lenders:
            return None
        return follower if _only(self._leaders[follower]) is layer else None

    def source(self, layers: set[nn.Module]) -> nn.Module | None:
        """A module whose result is these layers' input, and otherwise only added or pooled."""
        source = _only(source for layer in layers for source in self._sources[layer])
        if source is None or any(self._calls[layer] != self._calls[source] for layer in layers):
            return None
        return source if all(self._siblings[layer] == layers for layer in layers) else None

    def is_skipped(self, layer: nn.Module) -> bool:
        """Whether something other than a layer reads its input too."""
        return layer in self._skipped

    def watch(
        self, call: Callable[[], Any], on_input: Callable[[nn.Module, Tensor, Flow], None]
    ) -> None:
        """Runs the model, and shows `on_input` what each layer gets."""
        run = _Run(self._model)
        with self._hooks(run, on_input), run, _CompiledReads(run):
            result = call()
        run.finish(result)
        self._learn(run)

    @contextlib.contextmanager
    def _hooks(
        self, run: _Run, on_input: Callable[[nn.Module, Tensor, Flow], None]
    ) -> Iterator[None]:
        def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
            with run.paused():
                tensors = _tensors((args, kwargs))
                run.enter(module, tensors)
                if not args:
                    run.called_by_keyword.add(module)
                if module in self._siblings:
                    on_input(module, tensors[0], run.flow(tensors[0]))

        def leave(module: nn.Module, args: Any, output: object) -> object:
            with run.paused():
                return run.leave(module, output)

        # The model's own hooks run outside of these, and so count as other readers.
        with contextlib.ExitStack() as hooks:
            for module in self._model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    hooks.enter_context(
                        module.register_forward_hook(leave, prepend=True, always_call=True)
                    )
            yield

    def _learn(self, run: _Run) -> None:
        self._calls += run.calls
        makers = {flow: layer for layer in self._layers for flow in run.outputs[layer]}
        for module in self._model.modules():
            own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
            if any(reader is not module for t in own for reader, _ in run.flow(t).reads):
                self._lenders.add(module)
            for flow in run.inputs[module]:
                self._leaders[module].add(makers.get(flow))
        for flow, layer in makers.items():
            self._followers[layer].add(_only(reader for reader, _ in flow.reads))
        for layer in self._layers:
            for flow in run.inputs[layer]:
                self._learn_input(layer, flow, run)

    def _learn_input(self, layer: nn.Module, flow: Flow, run: _Run) -> None:
        others = []
        for reader, function in flow.reads:
            if reader in self._siblings and flow in run.inputs[reader]:
                joined = self._siblings[layer] | self._siblings[reader]
                self._siblings.update(dict.fromkeys(joined, joined))
            else:
                others.append(function)
        if others:
            self._skipped.add(layer)
        is_tolerant = all(name in _ADDITIONS or "pool" in name for name in others)
        sources = (
            module
            for module in flow.returned_by
            if is_tolerant and run.calls[module] == 1 and not isinstance(module, _UNFIT_SOURCES)
            if module not in run.called_by_keyword
        )
        self._sources[layer].add(next(sources, None))
