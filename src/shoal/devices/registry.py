"""Finds a kind of device by name, among those built in and those that other packages add."""

from importlib.metadata import EntryPoint, entry_points

import torch

from shoal.devices.device import Device
from shoal.devices.kinds import CPU, CUDA, NPU
from shoal.errors import ShoalError, _one_of, _suggest

# Not functools.cache, which torch.compile would trace through, as far as the entry points.
_known: dict[str, Device] = {}


class _Broken(Device):
    def __init__(self, reason: str) -> None:
        self._reason = reason

    def why_unusable(self, processes: int) -> str:
        return self._reason


def _plugin(entry: EntryPoint) -> Device:
    try:
        device = entry.load()()
        if not isinstance(device, Device) or device.name != entry.name:
            raise TypeError(f"it is not a shoal.Device named {entry.name}")
    except Exception as error:  # Another package's fault must not take the other devices away.
        return _Broken(f"{entry.value} does not load ({error!r:.200}); mend or remove its package.")
    return device


def all_devices() -> dict[str, Device]:
    """Return the kinds of device, in the order that "auto" prefers.

    A plugin replaces a built-in kind of the same name.
    """
    if not _known:
        plugins = {entry.name: _plugin(entry) for entry in entry_points(group="shoal.devices")}
        _known.update(plugins | {each.name: each for each in (CUDA(), NPU(), CPU())} | plugins)
    return _known


def select_device(name: str, processes: int = 1) -> Device:
    """Return the device called `name`, or the best one here for "auto", checked for `processes`."""
    devices = all_devices()
    if name == "auto":
        name = next((kind for kind, each in devices.items() if not each.why_unusable(1)), "cpu")
    if name not in devices:
        raise ShoalError(f"--device {name} is unknown; {_suggest(name, ['auto', *devices])}")
    if reason := devices[name].why_unusable(processes):
        raise ShoalError(f"--device {name} cannot be used: {reason}")
    return devices[name]


def device_of(device: torch.device) -> Device:
    """Return the kind of a torch device; one that Shoal does not know gets the plain defaults."""
    return all_devices().get(device.type) or Device()


def require_precision(device: Device, precision: str) -> None:
    if precision not in device.precisions():
        raise ShoalError(
            f"--precision {precision} is not available on this {device.name} device; "
            f"use {_one_of(device.precisions())}."
        )
