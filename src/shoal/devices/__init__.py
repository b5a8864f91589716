"""All that differs between kinds of device."""

from shoal.devices.device import Device
from shoal.devices.host import (
    has_bf16_products,
    keep_freed_memory,
    release_freed_memory,
    share_threads,
    usable_cores,
    usable_memory,
)
from shoal.devices.kinds import CPU, CUDA
from shoal.devices.matmuls import looped_matmul
from shoal.devices.pinned import pinned_size
from shoal.devices.precision import (
    HALVES,
    check_operators,
    has_lists,
    honouring_fp32,
    matmul_dtype,
    mixed_precision,
    without_autocast,
)
from shoal.devices.registry import all_devices, device_of, require_precision, select_device
from shoal.devices.transfer import Transfer

__all__: list[str] = []
