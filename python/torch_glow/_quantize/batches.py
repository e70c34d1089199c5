"""Turns what data loaders yield into calls of a model."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

_LABELS = {"label", "labels", "target", "targets"}
_Kind = inspect.Parameter


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def to(self, model: nn.Module) -> Any:
        """The model's answer. It gets copies, which it may write to."""
        args, kwargs = tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, tuple(self))
        return model(*args, **kwargs)


_Reading = Callable[[Any], Call]


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor) or hasattr(value, "__array_interface__")


def _with_tensors(value: Any, device: torch.device) -> Any:
    """Arrays become tensors on the device. Floats become float32, which NumPy's rarely are."""
    if isinstance(value, Mapping):
        return {key: _with_tensors(item, device) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_with_tensors(item, device) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(_with_tensors(item, device) for item in value)
    if not isinstance(value, Tensor):
        if not _is_array(value) or not hasattr(value, "dtype") or value.dtype.kind not in "biuf":
            return value
        value = torch.tensor(value.copy())
    return value.detach().to(device, torch.float32 if value.dtype == torch.float64 else None)


def _readings(batch: Any, signature: inspect.Signature) -> list[_Reading]:
    """The ways to pass such a batch, the likeliest first. What is left out is taken for labels."""
    parameters = signature.parameters
    takes_any = any(p.kind is _Kind.VAR_KEYWORD for p in parameters.values())

    def is_wanted(key: str) -> bool:
        is_required = key in parameters and parameters[key].default is _Kind.empty
        return is_required or (key not in _LABELS and (takes_any or key in parameters))

    def by_name(batch: Any) -> Call:
        return Call((), {key: item for key, item in batch.items() if is_wanted(key)})

    def in_order(batch: Any) -> Call:
        return Call(tuple(x for key, x in batch.items() if key not in _LABELS and _is_array(x)), {})

    def whole(batch: Any) -> Call:
        return Call((batch,), {})

    def first(count: int) -> _Reading:
        return lambda batch: Call(tuple(batch[:count]), {})

    def inside(reading: _Reading) -> _Reading:
        return lambda batch: reading(batch[0])

    if isinstance(batch, Mapping):
        return [by_name, whole, in_order]
    if not isinstance(batch, tuple | list) or not batch:
        return [whole]
    prefixes = [first(count) for count in range(len(batch), 0, -1)]
    nested = _readings(batch[0], signature) if isinstance(batch[0], Mapping | tuple | list) else []
    return [*prefixes, *map(inside, nested), whole]


def _choose_reading(model: nn.Module, batch: Any) -> _Reading:
    """The first that the model can run."""
    signature = inspect.signature(model.forward)
    failures = []
    for reading in _readings(batch, signature):
        call = reading(batch)
        try:
            signature.bind(*call.args, **call.kwargs)
        except TypeError:
            continue
        try:
            call.to(model)
        except Exception as error:
            failures.append(error)
        else:
            return reading
    if failures:
        failures[0].add_note("The model raised this on the first calibration batch.")
        raise failures[0]
    raise TypeError(
        f"The first calibration batch does not fit the model's arguments, {signature}. A batch is "
        "a tensor, a tuple of arguments or a dict of keyword arguments."
    )


def as_batches(batches: object) -> Iterable[Any]:
    if _is_array(batches) or isinstance(batches, Mapping):
        return [batches]
    is_indexed = hasattr(batches, "__getitem__")
    if isinstance(batches, str | bytes) or not (isinstance(batches, Iterable) or is_indexed):
        raise TypeError(
            "calibration_batches is a list, a data loader or another iterable of batches, not "
            f"{type(batches).__name__}"
        )
    return batches  # type: ignore[return-value]


def calls_of(model: nn.Module, batches: Iterable[Any], device: torch.device) -> Iterator[Call]:
    """Goes through the batches once, and skips those with no elements."""
    reading = None
    for number, raw in enumerate(batches):
        batch = _with_tensors(raw, device)
        tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]
        if not tensors:
            raise TypeError(
                f"Calibration batch {number}, a {type(raw).__name__}, has no tensor or NumPy array"
            )
        if all(tensor.numel() == 0 for tensor in tensors):
            continue
        reading = reading or _choose_reading(model, batch)
        call = reading(batch)
        # A mask may hold -inf. It is an error only if it reaches a layer.
        for leaf in tree_leaves(tuple(call)):
            if isinstance(leaf, Tensor) and (leaf.isnan() | leaf.isposinf()).any():
                raise ValueError(
                    f"Calibration batch {number} is not finite: it has NaN or infinity"
                )
        yield call
    if reading is None:
        raise ValueError("The calibration data is empty: quantize needs at least one batch")
