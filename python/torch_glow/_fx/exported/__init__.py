"""Lowers a program from `torch.export`, with no TorchScript."""

import copy
import dataclasses
import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule

from torch_glow._exposure import Exposure
from torch_glow._fx import nodes
from torch_glow._fx.exported.graph import mark_weights, refuse_training, simplified
from torch_glow._fx.exported.pickling import dump_graph, load_graph
from torch_glow._fx.exported.saving import draft_of
from torch_glow._fx.exported.signature import Promise, Signature
from torch_glow._fx.program import Program, entry_of
from torch_glow._runners import Runner, refuse_gradients
from torch_glow._saving.methods import Draft, Method, Shape, drafted_method
from torch_glow._saving.pinned import Pinned
from torch_glow._settings import Settings
from torch_glow._shortcut import Shortcut
from torch_glow._snapshot import is_users_hook, snapshot


class ExportedRunner:
    """A graph whose weights are the attributes of `source`."""

    def __init__(
        self,
        code: GraphModule,
        source: nn.Module,
        promise: Promise,
        settings: Settings,
        exposure: Exposure | None = None,
    ) -> None:
        self.source, self.settings = source, settings
        self._code, self._promise, self._results = code, promise, promise.results
        self._signature = Signature(promise, code)
        self.exposure = Exposure(source) if exposure is None else exposure
        self._revision = self.exposure.revision()
        self._compile()

    def _compile(self) -> None:
        module = self._with_weights(self.exposure.live())
        self._function = entry_of(Program(module, dataclasses.asdict(self.settings)).module())
        rebuild = operator.itemgetter(0) if self._results.is_leaf() else self._results.unflatten
        layouts = self._signature.accepted
        shortcut = Shortcut(self._function, rebuild, veto=self.exposure.veto, layouts=layouts)
        self._shortcut = shortcut if self._signature.is_plain else None

    def _with_weights(self, live: Iterable[Tensor] = ()) -> GraphModule:
        held = dict(self._code.named_children())
        for node in self._code.graph.find_nodes(op="get_attr"):
            if node.target not in held:
                held[node.target] = operator.attrgetter(node.target)(self.source)
        module = GraphModule(held, copy.deepcopy(self._code.graph))
        mark_weights(module, live)
        return module

    def saved(self, shape: Shape) -> Method:
        return drafted_method(self.signature(), self.drafts(), shape)

    def signature(self) -> inspect.Signature:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Signature([inspect.Parameter(name, kind) for name in self._promise.names])

    def drafts(self) -> list[Callable[[], Draft]]:
        orders = self._signature.orders
        return [lambda: draft_of(self._with_weights(), self._promise, orders, self.settings)]

    def on_copy_of(self, other: Runner) -> Runner:
        return ExportedRunner(
            self._code, other.source, self._promise, self.settings, other.exposure
        )

    def with_settings(self, settings: Settings) -> "ExportedRunner":
        return ExportedRunner(self._code, snapshot(self.source), self._promise, settings)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Shortcut | None]:
        inputs = self._signature.flatten(args, kwargs)
        refuse_gradients([value for value in inputs if isinstance(value, Tensor)])
        if self.exposure and self.exposure.revision() != self._revision:
            with self.exposure.lock:
                revision = self.exposure.revision()
                self._compile()
                self._revision = revision
        results = self._function(*self._signature.checked(inputs))
        return self._results.unflatten(results), None if self.exposure else self._shortcut

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (dump_graph(self._code), self.source, self._promise, Pinned(self.settings))

    def __deepcopy__(self, memo: dict[int, Any]) -> "ExportedRunner":
        return self.with_settings(self.settings)


def _load(pickled: bytes, *rest: Any) -> ExportedRunner:
    return ExportedRunner(load_graph(pickled), *rest)


def is_unedited(module: GraphModule) -> bool:
    """Whether what a program's `module()` says of its values can still be believed."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    if any(map(is_users_hook, hooks)):
        return False
    for node in module.graph.nodes:
        noted = nodes.value_of(node)
        if node.op == "get_attr" and isinstance(noted, Tensor):
            held = operator.attrgetter(node.target)(module)
            if (held.dtype, held.device, held.shape) != (noted.dtype, noted.device, noted.shape):
                return False
        is_described = node.op == "call_function" and "val" in node.meta
        if node.op.startswith("call") and node.users and not is_described:
            return False
    return True


def runner_for(module: GraphModule, settings: Settings) -> ExportedRunner:
    """`module` is what an ExportedProgram's `module()` gave."""
    code = simplified(module)
    refuse_training(code)
    source = snapshot(_weights_of(code))
    # The user's own weights must not be kept.
    for name in list(code._modules):
        if not isinstance(code._modules[name], GraphModule):
            delattr(code, name)
    for name in [*code._parameters, *code._buffers]:
        delattr(code, name)
    return ExportedRunner(code, source, Promise.of(module), settings)


def _weights_of(code: GraphModule) -> nn.Module:
    """A tree of plain modules with the same paths, which pickles as any other model does."""
    root = nn.Module().eval()
    for node in code.graph.find_nodes(op="get_attr"):
        value = operator.attrgetter(node.target)(code)
        if isinstance(value, GraphModule):
            continue
        *path, name = node.target.split(".")
        holder = root
        for step in path:
            if step not in holder._modules:
                holder.add_module(step, nn.Module().eval())
            holder = holder.get_submodule(step)
        if type(value) is Tensor:
            holder.register_buffer(name, value)
        else:
            setattr(holder, name, value)
    return root
