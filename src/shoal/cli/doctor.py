"""shoal doctor. It imports torch late, because a broken torch is one of the things it reports."""

import os
import platform
from dataclasses import dataclass
from importlib.metadata import version

from shoal import __version__
from shoal.ascend import version_mismatch
from shoal.children import SHOAL
from shoal.cli.arguments import parse
from shoal.errors import PeerError
from shoal.launch import Failure, has_launcher


@dataclass(frozen=True)
class Doctor:
    """Show which devices can be used here, and check the collectives on each of them."""

    device: str | None = None
    """Check only cpu, cuda or npu, and fail if it cannot be used."""


def doctor_command(arguments: list[str]) -> Failure | None:
    options = parse(Doctor, arguments, "doctor")
    if has_launcher() or "RANK" in os.environ:
        _check_collectives(options.device or "auto")
        return None
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "numba", "pyarrow"))
    print(f"shoal {__version__}, {packages}")
    print(f"Python {platform.python_version()} on {platform.platform()}")
    if version_mismatch():
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    try:
        import torch  # noqa: F401
    except Exception as error:  # A backend that loads itself can raise anything.
        cause = error.__cause__ or error
        cure = "if torch_npu is installed, source the CANN toolkit's set_env.sh, or uninstall it."
        return Failure(1, f"torch does not load ({cause!s:.300}); {cure}")
    return _examine_devices(options.device)


def _examine_devices(only: str | None) -> Failure | None:
    from shoal.devices import all_devices, select_device
    from shoal.launch import launch

    devices = {(kind := select_device(only)).name: kind} if only else all_devices()
    failure = None
    for name, device in devices.items():
        if reason := device.why_unusable(1):
            print(f"{name}: not usable: {reason}")
            continue
        processes = 1 if device.why_unusable(2) else 2
        traits = f"{', '.join(device.precisions())}; {device.memory()[1] / 2**30:.0f} GiB"
        print(f"{name}: usable ({traits}; backend {device.backend})", flush=True)
        failure = launch([*SHOAL, "doctor", "--device", name], processes) or failure
    return failure


def _check_collectives(device: str) -> None:
    import torch

    import shoal

    mesh = shoal.init(device=device, timeout=60)
    every = torch.arange(mesh.size**2, dtype=torch.float32).view(mesh.size, mesh.size)
    mine = every[mesh.rank].to(mesh.device)
    results = {
        "broadcast": (shoal.broadcast(mine.clone(), mesh.size - 1), every[-1]),
        "all_reduce": (shoal.all_reduce(mine.clone()), every.sum(0)),
        "all_gather": (shoal.all_gather(mine), every.flatten()),
        "reduce_scatter": (shoal.reduce_scatter(mine), every.sum(0)[mesh.rank, None]),
        "all_to_all": (shoal.all_to_all(mine), every[:, mesh.rank]),
    }
    for name, (actual, expected) in results.items():
        if not torch.equal(actual.cpu(), expected):
            raise PeerError(f"{name} gives wrong values on rank {mesh.rank}; check the drivers.")
    shoal.all_reduce(mine)
    if mesh.rank == 0:
        print(f"  {', '.join(results)}: right on {mesh.size} process(es)")
