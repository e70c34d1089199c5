"""Accounts for the memory of every tensor in a trace. The tracer knows only their identities."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from torch_glow import _native
from torch_glow._errors import CaptureError

_C: Any = torch._C
_PLAIN, _SEQUENCES = (Tensor, torch.nn.Parameter), (list, tuple)
_UNFOLLOWED = "it computes a tensor in a way that the tracer cannot follow"


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or is_lazy(tensor))


def differs(tensor: Tensor, earlier: Tensor) -> bool:
    if is_traceable_wrapper_subclass(tensor):  # It may have none of the operators below.
        names = tensor.__tensor_flatten__()[0]
        return any(differs(getattr(tensor, name), getattr(earlier, name)) for name in names)
    if not is_dense(tensor) or tensor.is_meta or torch.equal(tensor, earlier):
        return False
    return tensor.is_quantized or not torch.allclose(tensor, earlier, 0, 0, equal_nan=True)


def restore(tensor: Tensor, earlier: Tensor) -> None:
    """Undoes a write, even to an expanded or an inference tensor, which `copy_` would refuse."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        for axis, stride in enumerate(tensor.stride() if is_dense(tensor) else ()):
            if stride == 0 and tensor.size(axis) > 1:
                tensor, earlier = tensor.narrow(axis, 0, 1), earlier.narrow(axis, 0, 1)
        tensor.copy_(earlier)


def rebinding_error(name: str) -> CaptureError:
    return CaptureError(
        f"it gives {name} other memory or another shape, as assigning to `.data` does. "
        "Write to it in place instead, for example with `copy_`"
    )


def _with_memory(values: Iterable[Any]) -> list[tuple[Tensor, int]]:
    """The plain tensors among them, each with the address of its storage."""
    found = []
    for value in values:
        if type(value) in _PLAIN:
            if _C._has_storage(value):
                found.append((value, _C._storage_address(value)))
        elif type(value) in _SEQUENCES:
            found += _with_memory(value)
    return found


def constant_nodes(graph: Any) -> list[Any]:
    """Of tensors, but not the Python numbers that PyTorch wrapped, which Python must not get."""
    return list(filter(_native.is_tensor_constant, graph.findAllNodes("prim::Constant")))


class _Trail:
    """Leads back to a tensor's elements without keeping them alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = weakref.ref(tensor)
        self._empty = tensor.new_empty(0)
        is_plain = is_dense(tensor) and not (tensor.is_conj() or tensor.is_neg())
        self._layout: Any = is_plain and (tensor.storage_offset(), tensor.shape, tensor.stride())

    def follow(self, storage: StorageWeakRef) -> Tensor | None:
        if (tensor := self._tensor()) is not None or storage.expired() or not self._layout:  # type: ignore[no-untyped-call]
            return tensor
        memory = torch.UntypedStorage._new_with_weak_ptr(storage.cdata)
        return self._empty.set_(memory, *self._layout)


class Ledger:
    """Is told of each operator, and raises a CaptureError for what no graph would repeat."""

    def __init__(self, inputs: Iterable[Tensor], held: Iterable[Tensor]) -> None:
        # Weak references keep the address of a storage or a tensor from being given to another.
        self._storages: dict[int, StorageWeakRef] = {}
        self._homes: dict[int, tuple[Any, int]] = {}  # The storage that each tensor was made with.
        self._computed = {self._note(*each) for each in _with_memory(inputs)}
        self._foreign: dict[int, weakref.ref[Tensor]] = {}
        self._lent: dict[int, tuple[Tensor, Tensor]] = {}
        self._must_last: set[int] = set()
        self.add_constants(held)

    def _note(self, tensor: Tensor, storage: int) -> int:
        if storage not in self._storages:
            self._storages[storage] = StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]
        return storage

    def add_constants(self, tensors: Iterable[Tensor]) -> None:
        """The model's own, or ones that were made of Python's values."""
        for each in _with_memory(tensors):
            self._note(*each)

    def use(self, operands: Iterable[Any]) -> None:
        for tensor, storage in _with_memory(operands):
            if tensor._cdata in self._homes and self._homes[tensor._cdata][1] != storage:
                raise rebinding_error("a tensor")
            if storage not in self._storages:
                self._foreign[self._note(tensor, storage)] = weakref.ref(tensor)

    def write(self, operands: Iterable[Any]) -> None:
        for _, storage in _with_memory(operands):
            if storage in self._foreign:
                raise CaptureError(
                    "it writes to a tensor that is neither its own nor an argument. Register that "
                    "tensor as a buffer"
                )
            if storage in self._lent:
                self._take_back(storage)

    def make(self, result: object) -> None:
        for tensor, storage in _with_memory([result]):
            self._homes[tensor._cdata] = _C._WeakTensorRef(tensor), storage
            if storage not in self._storages:
                self._computed.add(self._note(tensor, storage))

    def has_made(self, tensor: Tensor) -> bool:
        return tensor._cdata in self._homes

    def lend(self, tensor: Tensor, elements: Tensor) -> None:
        """Python gets at the tensor's memory, through NumPy or a pointer."""
        for _, storage in _with_memory([tensor]):
            self._lent.setdefault(storage, (tensor, elements))

    def close(self, results: Iterable[Tensor]) -> None:
        self.use(results)
        for storage in list(self._lent):
            self._take_back(storage)

    def _take_back(self, storage: int) -> None:
        if differs(*self._lent.pop(storage)):
            raise CaptureError("it writes to a tensor through NumPy or a pointer")

    def check_constants(self, constants: Iterable[Tensor]) -> None:
        """Takes the graph's, and leaves only these among the foreign tensors."""
        ranks = {storage: tensor.dim() for tensor, storage in _with_memory(constants)}
        if not self._computed.isdisjoint(ranks):
            raise CaptureError(_UNFOLLOWED)
        self._foreign = {s: tensor for s, tensor in self._foreign.items() if s in ranks}
        # PyTorch makes numbers into tensors with no operator.
        self._must_last = {storage for storage in self._foreign if ranks[storage] > 0}

    def settle_constants(self, graph: Any, own: list[Tensor]) -> list[Tensor]:
        """Gives the graph copies of all but `own` and those from globals and closures.

        Returns the latter. One that nobody else holds was made in the call, as by another thread.
        """
        places = [
            (node, _Trail(tensor), storage)
            for node in constant_nodes(graph)
            for tensor, storage in _with_memory([node.t("value")])
            if storage in self._foreign
        ]
        _native.own_constants(graph, own)
        if any(self._storages[storage].expired() for storage in self._must_last):  # type: ignore[no-untyped-call]
            raise CaptureError(_UNFOLLOWED)
        found = []
        for node, trail, storage in places:
            if (tensor := trail.follow(self._storages[storage])) is not None:
                node.t_("value", tensor)
                found.append(tensor)
        return found + [tensor for ref in self._foreign.values() if (tensor := ref()) is not None]
