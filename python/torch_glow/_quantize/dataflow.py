"""Watches a model run, to learn which modules make and read each tensor."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

_T = TypeVar("_T")
_ADDITIONS = {"add", "add_", "__add__", "__iadd__", "__radd__"}
_TAKE_ELEMENTS = {"item", "tolist", "numpy", "__setitem__", "__bool__", "__float__", "__int__"}
_RETURNED = "return"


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
        self.is_paused = False
        self._flows = WeakIdKeyDictionary()
        self._stack: list[tuple[nn.Module, list[Flow]]] = [(model, [])]

    def flow(self, tensor: Tensor) -> Flow:
        version = 0 if tensor.is_inference() else tensor._version
        versions: dict[int, Flow] = self._flows.setdefault(tensor, {})  # type: ignore[no-untyped-call]
        return versions.setdefault(version, Flow())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_paused:
            return func(*args, **(kwargs or {}))
        flows = [self.flow(tensor) for tensor in _tensors((args, kwargs))]
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        # Reading a size is no use of the elements, and nor is passing them on, as dropout does.
        if name in _TAKE_ELEMENTS or any(self.flow(t) not in flows for t in _tensors(result)):
            for flow in flows:
                flow.reads.append((self._stack[-1][0], name))
        return result

    def enter(self, module: nn.Module, tensors: list[Tensor]) -> None:
        flows = [self.flow(tensor) for tensor in tensors]
        self.calls[module] += 1
        self.inputs[module] += flows[:1]
        self._stack.append((module, flows))

    def leave(self, module: nn.Module, output: object) -> None:
        given = self._stack.pop()[1]
        if isinstance(output, Tensor):
            flow = self.flow(output)
            self.outputs[module].append(flow)
            if flow not in given and not flow.reads and not output._is_view():
                flow.returned_by.append(module)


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
        with self._hooks(run, on_input), run:
            result = call()
        for tensor in _tensors(result):
            run.flow(tensor).reads.append((self._model, _RETURNED))
        self._learn(run)

    @contextlib.contextmanager
    def _hooks(
        self, run: _Run, on_input: Callable[[nn.Module, Tensor, Flow], None]
    ) -> Iterator[None]:
        def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
            run.is_paused = True
            tensors = _tensors((args, kwargs))
            run.enter(module, tensors)
            if module in self._siblings:
                on_input(module, tensors[0], run.flow(tensors[0]))
            run.is_paused = False

        with contextlib.ExitStack() as hooks:
            for module in self._model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    hooks.enter_context(
                        module.register_forward_hook(
                            lambda module, _, output: run.leave(module, output), always_call=True
                        )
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
        # A Sequential would call a quantizer that was added to it, and a norm may be folded away.
        unfit = nn.Sequential, nn.modules.batchnorm._BatchNorm
        sources = (
            module
            for module in flow.returned_by
            if is_tolerant and run.calls[module] == 1 and not isinstance(module, unfit)
        )
        self._sources[layer].add(next(sources, None))
