"""The calls that PyTorch's own operator tests make."""

import random
import re
from collections.abc import Iterable, Iterator
from functools import cache, partial

import torch
from torch import Tensor

from tools.opcheck.calls import Call, has_rule, record
from tools.opcheck.compare import tensors_in

DTYPES = {
    name: getattr(torch, name)
    for name in "float32 float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()  # noqa: SIM905
}
AUTOGRADS = re.compile("backward|forward|^_?native_|_for_cpu")


@cache
def schemas_with_rules() -> list[torch.FunctionSchema]:
    return [schema for schema in torch._C._jit_get_all_schemas() if has_rule(schema)]


def entries() -> list:
    """The entries of op_db that are about an operator with a rule, or a layer built from some."""
    # The import would otherwise lock torch.backends' flags for the whole process.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    claimed = {schema.name.partition("::")[2] for schema in schemas_with_rules()}
    casts = {name for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
    return [
        entry
        for entry in op_db
        if {entry.name.replace(".", "_"), entry.aten_name} & (claimed | casts)
        or entry.name.startswith(("nn.functional.", "__"))
    ]


def _calls(entry, samples: Iterable) -> Iterator[Call]:
    for sample in samples:
        yield from record(partial(entry.op, sample.input, *sample.args, **sample.kwargs))


def sample_calls(entry, dtype: torch.dtype, extremes: bool = False, choose=iter) -> list[Call]:
    """Also in a dtype that PyTorch lacks, if samples can be made, since we must then reject it."""
    # The entry's own methods wrap these, and spend longer on inspecting the stack than on samples.
    make = (extremes and entry.reference_inputs_func) or entry.sample_inputs_func
    try:
        return list(_calls(entry, choose(make(entry, "cpu", dtype, False))))
    except Exception:
        if entry.supports_dtype(dtype, "cpu"):
            raise
        return []


def gradient_calls(entry, dtype: torch.dtype, choose=iter) -> list[Call]:
    """The calls that autograd makes in both directions, of the operators that only it calls."""
    if not entry.supports_autograd or dtype not in entry.supported_backward_dtypes("cpu"):
        return []

    def differentiate(sample) -> None:
        results = tensors_in(entry.op(sample.input, *sample.args, **sample.kwargs))
        results = [result for result in results if result.requires_grad]
        torch.autograd.backward(results, [torch.randn_like(result) for result in results])

    with torch.enable_grad():
        samples = list(choose(entry.sample_inputs_func(entry, "cpu", dtype, True)))
    calls = (call for x in samples for call in record(partial(differentiate, x), autograd=True))
    return [call for call in calls if AUTOGRADS.search(call.op.__name__)]


def error_calls(entry) -> list[Call]:
    errors = entry.error_inputs_func(entry, "cpu") if entry.error_inputs_func else ()
    return list(_calls(entry, (error.sample_input for error in errors)))


def relaid(tensor: Tensor, rng: random.Random) -> Tensor:
    """The same values in another order in memory, often channels last, and sometimes with gaps."""
    order = rng.sample(range(tensor.dim()), tensor.dim())
    if tensor.dim() > 2 and rng.random() < 0.5:
        order = [0, *range(2, tensor.dim()), 1]
    step = rng.choice([1, 1, 2])
    memory = tensor.new_zeros([*(tensor.shape[axis] for axis in order), step])[..., step - 1]
    return memory.movedim(list(range(tensor.dim())), order).copy_(tensor)


def variants(call: Call, rng: random.Random) -> list[Call]:
    """The call in place and in another layout."""
    in_place = call.in_place()
    return [call.map_tensors(partial(relaid, rng=rng)), *([in_place] if in_place else [])]
