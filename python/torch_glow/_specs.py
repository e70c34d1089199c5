"""The classes with which the original torch_glow describes a compilation to `to_glow`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torch_glow._settings import Backend, checked_backend, checked_count, checked_operators

# In the order of c10::ScalarType.
_SCALAR_TYPES = (
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128),
    *(torch.bool, torch.qint8, torch.quint8, torch.qint32, torch.bfloat16),
)


@dataclass
class InputSpec:
    """The shape and dtype of one input."""

    dims: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32

    def set(self, dims: Sequence[int], dtype: torch.dtype = torch.float32) -> None:
        if dtype not in _SCALAR_TYPES:
            raise TypeError(f"Expected a dtype such as torch.float32, not {dtype!r}")
        self.dims = tuple(checked_count("a dimension", extent, 0) for extent in dims)
        self.dtype = dtype

    def set_same_as(self, tensor: Tensor) -> None:
        self.set(tensor.shape, tensor.dtype)

    def get_dims(self) -> list[int]:
        return list(self.dims)

    def get_elem_type(self) -> int:
        return _SCALAR_TYPES.index(self.dtype)


def input_spec_from_tensor(tensor: Tensor) -> InputSpec:
    spec = InputSpec()
    spec.set_same_as(tensor)
    return spec


def input_specs_from_tensors(tensors: Iterable[Tensor]) -> list[InputSpec]:
    return [input_spec_from_tensor(tensor) for tensor in tensors]


@dataclass
class CompilationSpecSettings:
    """The backend, and whether the spec's fuser settings apply."""

    glow_backend: str = "Auto"
    enable_fuser: bool = False

    def set_glow_backend(self, name: str | Backend) -> None:
        self.glow_backend = checked_backend(name)

    def get_glow_backend(self) -> str:
        return self.glow_backend

    def set_enable_fuser(self, enable: bool) -> None:
        self.enable_fuser = enable

    def get_enable_fuser(self) -> bool:
        return self.enable_fuser


@dataclass
class FuserSettings:
    """Limits on the groups, with the meanings of the settings of the same names."""

    min_fusion_group_size: int = 0
    max_fusion_merge_size: int = 0
    fusion_start_index: int = -1
    fusion_end_index: int = -1
    blocklist: list[str] = field(default_factory=list)

    def set_min_fusion_group_size(self, nodes: int) -> None:
        self.min_fusion_group_size = nodes

    def get_min_fusion_group_size(self) -> int:
        return self.min_fusion_group_size

    def set_max_fusion_merge_size(self, nodes: int) -> None:
        self.max_fusion_merge_size = nodes

    def get_max_fusion_merge_size(self) -> int:
        return self.max_fusion_merge_size

    def set_fusion_start_index(self, index: int) -> None:
        self.fusion_start_index = index

    def get_fusion_start_index(self) -> int:
        return self.fusion_start_index

    def set_fusion_end_index(self, index: int) -> None:
        self.fusion_end_index = index

    def get_fusion_end_index(self) -> int:
        return self.fusion_end_index

    def op_blacklist_append(self, name: str) -> None:
        self.blocklist += checked_operators([name])

    def get_op_blacklist(self) -> list[str]:
        return list(self.blocklist)


@dataclass
class CompilationGroupSettings:
    """How one group of input sets is compiled. A count of -1 means that it is not set."""

    convert_to_fp16: bool = False
    num_devices_to_use: int = -1
    replication_count: int = 1
    backend_specific_opts: dict[str, str] = field(default_factory=dict)

    def set_convert_to_fp16(self, convert: bool) -> None:
        self.convert_to_fp16 = convert

    def get_convert_to_fp16(self) -> bool:
        return self.convert_to_fp16

    def set_num_devices_to_use(self, count: int) -> None:
        self.num_devices_to_use = count

    def get_num_devices_to_use(self) -> int:
        return self.num_devices_to_use

    def set_replication_count(self, count: int) -> None:
        self.replication_count = count

    def get_replication_count(self) -> int:
        return self.replication_count

    def backend_specific_opts_insert(self, key: str, value: str) -> None:
        self.backend_specific_opts[key] = value

    def backend_specific_opts_at(self, key: str) -> str:
        return self.backend_specific_opts[key]


@dataclass
class CompilationGroup:
    """Sets of inputs that are compiled ahead of the first call, under the same settings."""

    input_sets: list[list[InputSpec]] = field(default_factory=list)
    settings: CompilationGroupSettings = field(default_factory=CompilationGroupSettings)

    def input_sets_append(self, specs: Iterable[InputSpec]) -> None:
        listed = list(specs)
        if not all(isinstance(spec, InputSpec) for spec in listed):
            raise TypeError(f"An input set is a list of InputSpec, not {listed!r}")
        self.input_sets.append(listed)

    def get_input_sets(self) -> list[list[InputSpec]]:
        return self.input_sets

    def get_settings(self) -> CompilationGroupSettings:
        return self.settings


@dataclass
class CompilationSpec:
    """All that `to_glow` needs to know about one method."""

    settings: CompilationSpecSettings = field(default_factory=CompilationSpecSettings)
    fuser_settings: FuserSettings = field(default_factory=FuserSettings)
    compilation_groups: list[CompilationGroup] = field(default_factory=list)
    default_group_settings: CompilationGroupSettings = field(
        default_factory=CompilationGroupSettings
    )

    def get_settings(self) -> CompilationSpecSettings:
        return self.settings

    def get_fuser_settings(self) -> FuserSettings:
        return self.fuser_settings

    def compilation_groups_append(self, group: CompilationGroup) -> None:
        self.compilation_groups.append(group)

    def get_compilation_groups(self) -> list[CompilationGroup]:
        return self.compilation_groups

    def get_default_compilation_group_settings(self) -> CompilationGroupSettings:
        """The settings for inputs that are in no group."""
        return self.default_group_settings
