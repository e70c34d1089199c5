"""What it means for a call to agree with eager."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

# Relative to an element's magnitude plus the typical magnitude in its tensor.
TOLERANCES = {
    torch.float64: 1e-10,
    torch.float32: 1e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
}


class Mismatch(AssertionError):
    pass


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def copy_tensors(tree):
    """A copy with the same strides, offsets and sharing of memory."""
    storages, copies = {}, {}

    def copy(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            storage = tensor.untyped_storage()
            if storage._cdata not in storages:
                storages[storage._cdata] = storage.clone()
            copies[id(tensor)] = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(
                storages[storage._cdata], tensor.storage_offset(), tensor.shape, tensor.stride()
            )
        return copies[id(tensor)]

    with torch.inference_mode(False):
        return tree_map_only(Tensor, copy, tree)


def _close(actual: Tensor, expected: Tensor) -> Tensor:
    if actual.dtype not in TOLERANCES:
        return actual == expected
    tolerance, wide = TOLERANCES[actual.dtype], expected.double()
    sizes = wide.abs()[wide.isfinite() & (wide != 0)]
    typical = sizes.median().item() if sizes.numel() else 1.0
    floor = tolerance * typical + torch.finfo(actual.dtype).smallest_normal
    return actual.double().isclose(wide, tolerance, floor, equal_nan=True)


def _expect_values(actual: Tensor, expected: Tensor, exact: Callable[[], Tensor]) -> None:
    good = _close(actual, expected)
    if not good.all() and actual.dtype in (torch.float32, torch.float16, torch.bfloat16):
        # Where sums cancel, eager is itself off. We may be as far from float64's answer as it is.
        truth = exact().double()
        their_error = (expected - truth).nan_to_num(0, 0, 0).abs().max()
        good |= _close(actual, truth) | ((actual - truth).abs() <= 2 * their_error)
    if not good.all():
        raise Mismatch(f"got {actual[~good][:4].tolist()}, not {expected[~good][:4].tolist()}")


def _description(tensor: Tensor, everything: list[Tensor]) -> dict[str, object]:
    described = {"dtype": tensor.dtype, "shape": tuple(tensor.shape), "grad": tensor.requires_grad}
    if tensor.numel() > 0:
        described["strides"] = [
            s for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1
        ]
        owner = tensor.untyped_storage()._cdata
        sharers = [i for i, t in enumerate(everything) if t.untyped_storage()._cdata == owner]
        described["aliases"] = [
            (i, everything[i].data_ptr() - tensor.data_ptr())
            for i in sharers
            if everything[i].numel() > 0
        ]
    return described


def expect_same_effects(
    actual, our_inputs, expected, their_inputs, eager: Callable, inputs
) -> None:
    """Compares the results and the inputs afterwards: values, dtypes, shapes, strides and aliasing.

    `eager` and the untouched `inputs` give float64's answer, should it be needed.
    """
    ours, theirs = tensors_in([actual, our_inputs]), tensors_in([expected, their_inputs])
    if len(ours) != len(theirs):
        raise Mismatch("the number of results differs")

    def in_float64() -> list[Tensor]:
        wide = tree_map_only(
            Tensor, lambda t: t.double() if t.is_floating_point() else t, copy_tensors(inputs)
        )
        try:
            return tensors_in([eager(*wide), wide])
        except RuntimeError:
            return theirs

    for i, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
        got, wanted = _description(mine, ours), _description(other, theirs)
        for key, value in wanted.items():
            if got.get(key) != value:
                raise Mismatch(f"{key} of tensor {i}: got {got.get(key)}, not {value}")
        _expect_values(mine, other, lambda i=i: in_float64()[i])
