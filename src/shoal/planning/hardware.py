"""The rates that estimates of time rest on."""

from dataclasses import dataclass, replace

import torch

from shoal.devices import Device, has_bf16_products, usable_cores, usable_memory
from shoal.errors import ShoalError, _suggest

REACHED = 0.7
"""The share of every rate on a data sheet that work is taken to reach."""
USABLE = 0.9
"""The share of a GPU's memory that is left for tensors, beside its context and fragments."""
GIB = 2**30


@dataclass(frozen=True)
class Hardware:
    """A data sheet. Matmuls are dense, and a link's rate is for one GPU and one direction."""

    name: str
    gib: float
    half_tflops: float
    single_tflops: float
    double_tflops: float
    memory_gbs: float
    within_gbs: float
    """To the other GPUs of its machine."""
    host_gbs: float
    between_gbs: float = 50
    per_machine: int = 8
    operator_seconds: float = 10e-6
    """What the host spends on an operator, and a link on each step of a collective."""
    threads: int = 0
    """Of a process on the CPU, where nothing overlaps."""

    has_bf16: bool = True
    """Whether that is its default precision."""

    @property
    def room(self) -> float:
        return self.gib * GIB * USABLE

    @property
    def tells_time(self) -> bool:
        """Whether to print its times. A CPU's rates are assumed, and only order the layouts."""
        return not self.threads

    def matmul_seconds(self, multiplications: float, dtype: torch.dtype) -> float:
        rates = {2: self.half_tflops, 4: self.single_tflops}
        rate = rates.get(dtype.to_real().itemsize, self.double_tflops)
        return (8 if dtype.is_complex else 2) * multiplications / (rate * 1e12 * REACHED)

    def seconds_at(self, gbs: float, size: float) -> float:
        return size / (gbs * 1e9 * REACHED)

    def link_seconds(self, kind: str, size: float, ranks: list[int]) -> float:
        """Estimate a collective in which each of `ranks` sends `size` bytes."""
        machine = ranks[0] // self.per_machine
        near = sum(rank // self.per_machine == machine for rank in ranks)
        # A ring leaves a machine through all its members' links. An all-to-all sends straight.
        leaving = (len(ranks) - near) / (len(ranks) - 1) if kind == "alltoall" else 1 / near
        far = self.seconds_at(self.between_gbs, size * leaving * (near < len(ranks)))
        steps = (len(ranks) - 1).bit_length() * (2 if kind == "allreduce" else 1)
        return max(self.seconds_at(self.within_gbs, size), far) + steps * self.operator_seconds


GPUS = {
    hardware.name: hardware
    for hardware in (
        Hardware("h100", 79.6, 989, 67, 67, 3350, 450, 64),
        Hardware("h200", 140.4, 989, 67, 67, 4800, 450, 64),
        Hardware("b200", 179, 2250, 75, 37, 7700, 900, 64),
        Hardware("a100", 80, 312, 19.5, 19.5, 2039, 300, 32, 25),
        Hardware("a100-40gb", 40, 312, 19.5, 19.5, 1555, 300, 32, 25),
        Hardware("l40s", 45, 362, 91.6, 1.4, 864, 32, 32, 25),
        Hardware("rtx4090", 24, 165, 82.6, 1.3, 1008, 32, 32, 12.5),
    )
}


def _share_of_host(processes: int) -> Hardware:
    """Estimate a process's cores, as AVX2 at 3 GHz, and twice that rate if they have bf16."""
    cores = usable_cores() / processes
    gib = usable_memory() / GIB / processes
    flops, memory = 0.096 * cores, 20 * cores
    rates = flops * (1 + has_bf16_products()), flops, flops / 2, memory, memory / 4, memory
    return Hardware("cpu", gib, *rates, 1.25, processes, threads=max(1, int(cores)), has_bf16=False)


def hardware_named(name: str, processes: int) -> Hardware:
    if (key := name.lower().replace("_", "-").replace(" ", "")) == "cpu":
        return _share_of_host(processes)
    if key not in GPUS:
        raise ShoalError(f"--card {name} is unknown; {_suggest(key, [*GPUS, 'cpu'])}")
    return GPUS[key]


def hardware_at_hand(device: Device, processes: int) -> Hardware:
    """Describe this machine's device. One that is not in the table gets an A100's rates."""
    if device.name == "cpu":
        return _share_of_host(processes)
    module = torch.get_device_module(device.name)
    properties = module.get_device_properties(0)
    title = properties.name.lower().replace(" ", "")
    known = next((hardware for name, hardware in GPUS.items() if name in title), GPUS["a100"])
    own = {"per_machine": module.device_count(), "has_bf16": device._has_fast_bf16()}
    return replace(known, gib=properties.total_memory / GIB, **own)
