"""Runs a model so that its tensors and the random generators end as they began."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from torch_glow import _native
from torch_glow._errors import CaptureError
from torch_glow._held import storages_of
from torch_glow._memory import differs, is_dense, rebinding_error, restore
from torch_glow._snapshot import counting_alias


class Draws:
    """The states of PyTorch's own generators at one time."""

    def __init__(self, among: Iterable[torch.Generator] | None = None) -> None:
        generators = [torch.default_generator, *torch.cuda.default_generators]
        # A GPU's state cannot be read while a CUDA graph is being recorded.
        if torch.cuda.default_generators and torch.cuda.is_current_stream_capturing():
            del generators[1:]
        self._states = {g: g.get_state() for g in generators if among is None or g in among}

    def used(self) -> list[torch.Generator]:
        return [g for g, state in self._states.items() if not torch.equal(g.get_state(), state)]

    def undo(self) -> None:
        for generator, state in self._states.items():
            generator.set_state(state)


def _version_of(tensor: Tensor) -> int:
    """A method that ran in inference mode may have left a tensor which counts no writes."""
    return 0 if tensor.is_inference() else tensor._version


@contextlib.contextmanager
def rehearsal(tensors: Sequence[Tensor]) -> Iterator[set[int]]:
    """Undoes what the block does. Afterwards, the set has the ids of the tensors that it wrote."""
    draws, versions = Draws(), list(map(_version_of, tensors))
    backup = _native.Backup(tensors)
    written: list[tuple[Tensor, Tensor | None]] = []
    ids: set[int] = set()
    try:
        yield ids
    finally:
        for tensor, version, earlier in zip(tensors, versions, backup.finish(), strict=True):
            # A write through `.data` leaves the version as it was.
            is_counted = _version_of(tensor) != version
            if is_counted or (earlier is not None and differs(tensor, earlier)):
                written.append((tensor, earlier))
        for tensor, earlier in written:
            ids.add(id(tensor))
            if earlier is not None:
                restore(tensor, earlier)
        draws.undo()
    if any(earlier is None for _, earlier in written):
        raise CaptureError("it writes to a tensor from another thread, or by no operator")


def detached(tensor: Tensor) -> Tensor:
    """A stand-in for an input that needs no gradient and counts its writes. It looks the same."""
    if not tensor.is_inference():
        twin = tensor.detach()
    elif (alias := counting_alias(tensor)) is not None:
        twin = alias
    else:
        twin = tensor.clone()
    twin = Parameter(twin, False) if type(tensor) is Parameter else twin
    vars(twin).update(vars(tensor) | vars(twin))
    return twin


def layout_of(tensors: Sequence[Tensor]) -> list[tuple[torch.Size, tuple[int, ...], int]]:
    return [(t.shape, t.stride(), int(t.storage_offset())) for t in tensors]


def _memory(tensor: Tensor, with_layout: bool) -> object:
    return storages_of([tensor]), tensor.dtype, with_layout and layout_of([tensor])


@contextlib.contextmanager
def refusing_rebinding(named: Iterable[tuple[str, Tensor]], with_layout: bool) -> Iterator[None]:
    """The tracer cannot follow a tensor to other memory. One that was moved is put back."""
    before = [(name, tensor, tensor.data) for name, tensor in named if is_dense(tensor)]
    # A subclass that wraps other tensors may share no storage with its own `.data`.
    before = [each for each in before if storages_of([each[1]]) == storages_of([each[2]])]
    moved = []
    try:
        yield
    finally:
        for name, tensor, data in before:
            if _memory(tensor, with_layout) != _memory(data, with_layout):
                tensor.data = data
                moved.append(name)
    if moved:
        raise rebinding_error(moved[0])
