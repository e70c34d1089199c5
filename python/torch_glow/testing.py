"""Checks, for test suites, that a function fuses and still gives PyTorch's results."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit._fuser import last_executed_optimized_graph
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_glow import _native, jit
from torch_glow._explain import observe
from torch_glow._settings import Backend, settings
from torch_glow._snapshot import snapshot

__all__ = ["GROUP_KIND", "difference", "fusion_groups", "trace_vs_glow"]

GROUP_KIND = "glow::FusionGroup"

# A backend sums in another order than PyTorch and has its own exp, tanh and erf.
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}
_FP16_TOLERANCE = 1e-2


def fusion_groups(graph: torch.Graph) -> list[torch.Node]:
    """The group nodes of a graph, those in branches and loops included."""
    return list(graph.findAllNodes(GROUP_KIND))  # type: ignore[attr-defined]


def difference(ours: Tensor, theirs: Tensor, fp16: bool = False) -> str:
    """How a result differs from PyTorch's by compare mode's rule, or nothing if it does not.

    With `fp16`, the tolerance is that of half types.
    """
    return _native.difference(ours, theirs, fp16)


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides and offset, which `clone` does not keep."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_neg() or tensor.is_conj():
        return tensor.clone()
    storage = tensor.untyped_storage().clone()  # type: ignore[no-untyped-call]
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _run_afresh(
    model: Callable[..., Any], inputs: tuple[Any, ...], scripted: bool
) -> Callable[[], tuple[Any, Any, torch.Graph]]:
    """A call of the model's graph that no executor has seen, on copies of all that it may write."""
    if isinstance(model, nn.Module):
        model = snapshot(model)
    script: Any = model
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        if scripted:
            script = jit.script(model)
        elif not isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            examples = tree_map_only(Tensor, _copy, inputs)
            script = jit.trace(model, examples, check_trace=False, strict=False)  # type: ignore[no-untyped-call]
    owner = [script._c] if isinstance(script, torch.jit.ScriptModule) else []
    function = torch._C._create_function_from_graph("forward", script.graph.copy())
    given = len(inputs) + len(owner)
    schema = (script.forward if owner else script).schema
    defaults = [argument.default_value for argument in schema.arguments[given:]]

    def run() -> tuple[Any, Any, torch.Graph]:
        arguments = tree_map_only(Tensor, _copy, inputs)
        with torch.random.fork_rng(devices=[]):
            result = function(*owner, *arguments, *defaults)
        return result, arguments, last_executed_optimized_graph()

    return run


def _assert_close(ours: Any, theirs: Any, fp16: bool, atol: Any, rtol: Any) -> None:
    for mine, reference in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        if not isinstance(reference, Tensor):
            assert mine == reference, f"{mine!r} differs from PyTorch's {reference!r}"
            continue
        default = _TOLERANCES.get(reference.dtype, 0.0)
        default = max(default, _FP16_TOLERANCE) if fp16 and default else default
        torch.testing.assert_close(
            mine,
            reference,
            atol=default if atol is None else atol,
            rtol=default if rtol is None else rtol,
            equal_nan=True,
        )


def trace_vs_glow(
    fn_or_module: Callable[..., Any],
    *inputs: Any,
    expected_fused_ops: Iterable[str] | None = None,
    backend: str | Backend | None = None,
    fp16: bool = False,
    blocklist: Iterable[str] | None = None,
    scripted: bool = False,
    atol: float | None = None,
    rtol: float | None = None,
) -> Any:
    """Runs the trace with fusion off and on, asserts that they agree, and returns the result.

    The plain trace must have no group. A backend must run each of `expected_fused_ops`, or, if that
    is None, at least one group and every group. The inputs and the settings are left as they were.
    """
    with torch.no_grad():
        with settings(fusion=False):
            expected, plain_inputs, plain = _run_afresh(fn_or_module, inputs, scripted)()
        assert not fusion_groups(plain), f"The plain trace has a fusion group:\n{plain}"
        with settings(fusion=True, backend=backend, fp16=fp16, blocklist=blocklist):
            (result, fused_inputs, fused), ran = observe(
                _run_afresh(fn_or_module, inputs, scripted)
            )

    compiled = {kind for group in ran.groups for kind in group.kinds}
    if "prim::ConstantChunk" in compiled:
        compiled.add("aten::chunk")
    if expected_fused_ops is None:
        assert ran.groups and not ran.leftovers, f"A backend did not run it all: {ran}\n{fused}"
    else:
        missing = sorted(set(expected_fused_ops) - compiled)
        assert not missing, f"No backend ran {', '.join(missing)}: {ran}\n{fused}"
    _assert_close((result, fused_inputs), (expected, plain_inputs), fp16, atol, rtol)
    return result
