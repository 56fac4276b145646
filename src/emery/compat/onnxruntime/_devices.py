"""onnxruntime's descriptions of devices and allocators. Emery has only the CPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from emery.compat.onnxruntime._descriptions import Enumeration


class OrtAllocatorType(Enumeration):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(Enumeration):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtDeviceMemoryType(Enumeration):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtMemoryInfoDeviceType(Enumeration):
    CPU = 0
    GPU = 1
    FPGA = 2
    NPU = 3


class OrtDeviceVendorId(IntEnum):
    """The vendors' PCI identifiers."""

    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


def check_device(device_type: str) -> None:
    if device_type != "cpu":
        raise RuntimeError(f"Emery has no memory on the device {device_type!r}, only on 'cpu'")


@dataclass(frozen=True)
class OrtDevice:
    """The CPU, since no other device can be made."""

    _id: int
    _vendor_id: int

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        check_device(ort_device_name)
        return OrtDevice(device_id, max(vendor_id, OrtDeviceVendorId.NONE))

    def device_id(self) -> int:
        return self._id

    def device_type(self) -> int:
        return int(OrtMemoryInfoDeviceType.CPU)

    def device_vendor_id(self) -> int:
        return int(self._vendor_id)

    def device_mem_type(self) -> int:
        return int(OrtDeviceMemoryType.DEFAULT)


@dataclass(frozen=True)
class OrtMemoryInfo:
    """A kind of the CPU's memory."""

    name: str = "Cpu"
    allocator_type: OrtAllocatorType = OrtAllocatorType.ORT_ARENA_ALLOCATOR
    device_id: int = 0
    mem_type: OrtMemType = OrtMemType.DEFAULT
    device_mem_type: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT
    device_vendor_id: int = 0

    def __post_init__(self) -> None:
        check_device(self.name.lower())

    @staticmethod
    def create_v2(
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        device_mem_type: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: OrtAllocatorType,
        /,
    ) -> OrtMemoryInfo:
        check_device(device_type.name.lower())
        return OrtMemoryInfo(
            "Cpu", allocator_type, device_id, OrtMemType.DEFAULT, device_mem_type, vendor_id
        )


class OrtArenaCfg:
    """An arena's settings, from a dict or from the first four in order. They have no effect."""

    max_mem = 0
    arena_extend_strategy = initial_chunk_size_bytes = max_dead_bytes_per_chunk = -1
    initial_growth_chunk_size_bytes = max_power_of_two_extend_bytes = -1

    def __init__(self, first: Mapping[str, int] | int, /, *rest: int) -> None:
        names = [name for name in vars(OrtArenaCfg) if not name.startswith("_")]
        if not isinstance(first, Mapping):
            first = dict(zip(names[:4], (first, *rest), strict=True))
        if unknown := first.keys() - names:
            raise RuntimeError(f"an arena has no setting {min(unknown)!r}")
        vars(self).update(first)


def create_and_register_allocator(info: OrtMemoryInfo, config: OrtArenaCfg | None, /) -> None:
    """Do nothing: each model has its own arenas."""


def create_and_register_allocator_v2(
    provider: str, info: OrtMemoryInfo, options: Mapping[str, str], config: OrtArenaCfg | None, /
) -> None:
    """Do nothing: each model has its own arenas."""
