"""The original torch_glow's longer way to lower a module, as a layer over `lower`."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torch_glow import _native
from torch_glow._example import Example, TensorKind
from torch_glow._exposure import Exposure
from torch_glow._held import storages_of
from torch_glow._lower import as_arguments, pinned_settings, refuse_training, runner_for
from torch_glow._lowered import LoweredModule
from torch_glow._runners import Runner, ScriptRunner
from torch_glow._saving.embedded import assembled
from torch_glow._saving.methods import Draft, Method, Shape, Variant, drafted_method, script_method
from torch_glow._saving.pinned import Pinned
from torch_glow._saving.scripts import ScriptPickle
from torch_glow._saving.values import insert
from torch_glow._script_graphs import owned_graph
from torch_glow._settings import Settings, changed, get_settings
from torch_glow._shortcut import Shortcut
from torch_glow._snapshot import snapshot
from torch_glow._specs import CompilationGroupSettings, CompilationSpec
from torch_glow._structure import split

_Shapes = tuple[tuple[tuple[int, ...], torch.dtype], ...]


def _settings_of(spec: CompilationSpec, group: CompilationGroupSettings) -> Settings:
    fuser = dataclasses.asdict(spec.fuser_settings) if spec.settings.enable_fuser else {}
    return pinned_settings(
        changed(get_settings(), **fuser),
        spec.settings.glow_backend,
        group.convert_to_fp16,
        None if group.num_devices_to_use == -1 else group.num_devices_to_use,
        group.replication_count,
        group.backend_specific_opts,
    )


def _checked(spec: object) -> CompilationSpec:
    if not isinstance(spec, CompilationSpec):
        raise TypeError(f"Expected a CompilationSpec, not {type(spec).__name__}")
    return spec


@dataclasses.dataclass
class _ByShapes:
    """Sends a call to the runner with its input set's settings."""

    runners: dict[_Shapes, Runner]
    default: Runner

    @property
    def source(self) -> Any:
        return self.default.source

    @property
    def exposure(self) -> Exposure:
        return self.default.exposure

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Shortcut | None]:
        shapes = tuple((tuple(t.shape), t.dtype) for t in args if isinstance(t, Tensor))
        self._join_copies()
        return self.runners.get(shapes, self.default).run(args, kwargs)[0], None

    def _join_copies(self) -> None:
        """Only the default's copy is handed out, so all must use that once it may differ."""
        exposure = self.exposure
        is_apart = exposure and any(r.exposure is not exposure for r in self.runners.values())
        if is_apart and any(exposure.revision()):
            self.runners = self.on_copy_of(self.default).runners

    def on_copy_of(self, other: Runner) -> "_ByShapes":
        moved = {
            runner: runner if runner.exposure is other.exposure else runner.on_copy_of(other)
            for runner in {self.default, *self.runners.values()}
        }
        return _ByShapes({key: moved[r] for key, r in self.runners.items()}, moved[self.default])

    def __getstate__(self) -> dict[str, Any]:
        self._join_copies()
        return vars(self)

    @property
    def name(self) -> str:
        return getattr(self.default, "name", "forward")

    def saved(self, shape: Shape) -> Method:
        self._join_copies()
        chosen = [
            (runner, {"shapes": tuple(_example_of(shapes).tensors())})
            for shapes, runner in self.runners.items()
        ]
        default: Any = self.default
        if isinstance(default, ScriptRunner):
            variants = [
                runner.saved(shape).variants[0].under(condition)
                for runner, condition in [*chosen, (default, {})]
            ]
            return dataclasses.replace(default.saved(shape), variants=variants)
        drafts = [
            functools.partial(_redrafted, make, condition, runner.settings)  # type: ignore[attr-defined]
            for runner, condition in chosen
            for make in runner.drafts()  # type: ignore[attr-defined]
        ]
        # No other shape may have come yet, and a capture holds under any settings.
        general = default.drafts() or [make.args[0] for make in drafts]
        others = [functools.partial(_redrafted, make, {}, default.settings) for make in general]
        return drafted_method(default.signature(), drafts + others, shape)


def _redrafted(make: Callable[[], Draft], condition: dict[str, Any], settings: Settings) -> Draft:
    draft = make()
    variant = dataclasses.replace(draft.variant.under(condition), settings=settings)
    return dataclasses.replace(draft, variant=variant)


def _lower_method(module: nn.Module, spec: CompilationSpec, name: str) -> LoweredModule:
    default = _settings_of(spec, spec.default_group_settings)
    chosen = {
        tuple((item.dims, item.dtype) for item in inputs): _settings_of(spec, group.settings)
        for group in spec.compilation_groups
        for inputs in group.input_sets
    }
    runners = {item: runner_for(module, item, name) for item in {default, *chosen.values()}}
    by_shapes = _ByShapes({key: runners[item] for key, item in chosen.items()}, runners[default])
    lowered = LoweredModule(by_shapes if len(runners) > 1 else runners[default])
    for shapes in chosen:
        lowered._compile_ahead(_example_of(shapes), (0, 1))
    return lowered


def _example_of(shapes: _Shapes) -> Example:
    kinds = [TensorKind(dims, dtype, torch.get_default_device()) for dims, dtype in shapes]
    return Example(split((tuple(kind.filled(0) for kind in kinds), {}))[0], tuple(kinds))


def to_glow(
    module: nn.Module, spec: CompilationSpec | Mapping[str, CompilationSpec]
) -> LoweredModule:
    """Lowers `forward`, or each named method, and compiles every input set of its spec."""
    specs = spec if isinstance(spec, Mapping) else {"forward": spec}
    if not isinstance(module, torch.jit.ScriptModule) and set(specs) != {"forward"}:
        raise TypeError("Only a ScriptModule can have methods other than forward lowered")
    if not specs:
        raise ValueError("The dict of specs names no method")
    refuse_training(module)
    methods = {name: _lower_method(module, _checked(item), name) for name, item in specs.items()}
    lowered = methods.pop("forward", None)
    if lowered is None:
        first = next(iter(methods.values()))
        has_forward = module._c._has_method("forward")  # type: ignore[operator,union-attr]
        lowered = LoweredModule(_Parts(snapshot(module), {}) if has_forward else first._runner)
    for name, method in methods.items():
        setattr(lowered, name, method)
    return lowered


class _Parts(ScriptRunner):
    """A ScriptModule's `forward` in which only the calls of some submodules are fused."""

    def __init__(self, source: Any, parts: dict[str, Settings]) -> None:
        self._parts = parts
        super().__init__(source, get_settings())

    def _compile(self) -> _native.Method:
        whole = owned_graph(self._function.graph)
        self._note_state(whole)
        self._state = _state_of(whole, self._module)
        live = self.exposure.live()

        def fused(part: Any, method: Any, settings: Settings) -> Any:
            owner = None if self._is_changed_by_others(part, method) else part
            return _native.fused_copy(owned_graph(method.graph), owner, settings, live)

        graph = self._expanded(self.source, "", "forward", fused)
        return _native.Method(graph, self._function.schema, self._module, None, [])

    def saved(self, shape: Shape) -> Method:
        def called(part: Any, method: Any, settings: Settings) -> Any:
            if self._is_changed_by_others(part, method):
                return owned_graph(method.graph)  # A saved part has a snapshot of its own.
            return _call_of_saved(part, method, settings)

        graph = self._expanded(self.source, "", "forward", called)
        return script_method(self._function.schema, Variant(graph, None, self._module))

    def _is_changed_by_others(self, part: Any, method: Any) -> bool:
        """Whether the rest of the model changes what this method would take for a constant."""
        if not self._state:
            return False
        graph: Any = owned_graph(method.graph)
        names = {node.s("name") for node in graph.findAllNodes("prim::GetAttr")}
        held = storages_of(_native.Attributes(part).tensors())
        return not (self._state - _state_of(graph, part)).isdisjoint(names | held)

    def _expanded(self, module: Any, path: str, method: str, lowered: Callable[..., Any]) -> Any:
        """The method's graph, with the methods that it calls on submodules put in their place."""
        if path in self._parts:
            return lowered(module._c, module._c._get_method(method), self._parts[path])
        graph = module._c._get_method(method).graph
        graph = graph.copy()
        for call in graph.findAllNodes("prim::CallMethod"):
            names: list[str] = []
            owner = call.inputsAt(0).node()
            while owner.kind() == "prim::GetAttr":
                names.insert(0, owner.s("name"))
                owner = owner.input().node()
            callee = module
            for name in names:
                callee = getattr(callee, name, None)
            if owner.kind() != "prim::Param" or not isinstance(callee, torch.jit.ScriptModule):
                continue
            inner = ".".join(filter(None, [path, *names]))
            body = self._expanded(callee, inner, call.s("name"), lowered)
            graph.setInsertPoint(call)
            call.output().replaceAllUsesWith(graph.insertGraph(body, list(call.inputs()))[0])
            graph.setInsertPoint(graph.return_node())
            call.destroy()
        return graph

    def __reduce__(self) -> tuple[Any, ...]:
        parts = {path: Pinned(settings) for path, settings in self._parts.items()}
        return _Parts, (ScriptPickle(self.source), parts)


def _state_of(inlined: torch.Graph, module: Any) -> set[object]:
    """The names of attributes and the storages that change as it runs."""
    names, written = _native.state_of(inlined, module)
    return {*names, *storages_of(written)}


def _call_of_saved(part: Any, method: Any, settings: Settings) -> Any:
    """A graph like the method's, which passes its arguments on to a lowered ScriptModule."""
    variant = Variant(method.graph.copy(), settings, part)
    module = assembled({"forward": script_method(method.schema, variant)})
    graph: Any = torch.Graph()
    _, *arguments = (graph.addInput().setType(item.type) for item in method.schema.arguments)
    operands = [_native.insert_module(graph, module), *arguments]
    call = insert(graph, "prim::CallMethod", operands, method.schema.returns[0].type)
    graph.registerOutput(call.s_("name", "forward").output())
    return graph


def _submodule(model: nn.Module, path: str) -> nn.Module:
    modules = dict(model.named_modules(remove_duplicate=False))
    if not path or path not in modules:
        raise ValueError(f"The model has no submodule {path!r}")
    return modules[path]  # type: ignore[no-any-return]


def to_glow_selective(
    model: nn.Module, specs: Mapping[str, Any], inplace: bool = False
) -> nn.Module:
    """Lowers the submodules at the given paths, and leaves the rest of the model to PyTorch.

    Each value is a spec and example inputs or, for a ScriptModule, the spec alone.
    """
    submodules = {path: _submodule(model, path) for path in specs}
    if isinstance(model, torch.jit.ScriptModule):
        return _lower_script_parts(model, specs, inplace)
    lowered = {}
    for path, value in specs.items():
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise TypeError(f"The value for {path!r} must be a spec and example inputs")
        lowered[path] = to_glow(submodules[path], _checked(value[0]))
        lowered[path]._compile_for(*as_arguments(value[1]))
    if not inplace:
        model = copy.deepcopy(model)
    for path, module in lowered.items():
        parent, _, name = path.rpartition(".")
        setattr(model.get_submodule(parent), name, module)
    return model


def _lower_script_parts(model: nn.Module, specs: Mapping[str, Any], inplace: bool) -> nn.Module:
    parts = {}
    for path, value in specs.items():
        spec = _checked(value)
        groups = [group.settings for group in spec.compilation_groups]
        parts[path] = _settings_of(spec, groups[0] if groups else spec.default_group_settings)
    lowered = LoweredModule(_Parts(snapshot(model), parts))
    if not inplace:
        return lowered
    vars(model)["forward"] = lowered.__call__
    return model


def get_submod_inputs(model: nn.Module, path: str, example_inputs: object) -> tuple[Any, ...]:
    """The positional arguments that a submodule receives when the model is called."""
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("The calls inside a ScriptModule cannot be watched; pass the Python model")
    calls: list[tuple[Any, ...]] = []

    def record(module: nn.Module, args: tuple[Any, ...]) -> None:
        calls.append(tuple(item.clone() if isinstance(item, Tensor) else item for item in args))

    args, kwargs = as_arguments(example_inputs)
    with _submodule(model, path).register_forward_pre_hook(record), torch.no_grad():
        model(*args, **kwargs)
    if not calls:
        raise ValueError(f"The model does not call {path!r} on these inputs")
    return calls[0]
