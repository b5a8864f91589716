"""The processes of a run, arranged along six axes."""

import atexit
import os
import threading
from datetime import timedelta
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from shoal.compat.dtensor import install_rules
from shoal.devices import select_device
from shoal.distributed import watchdog
from shoal.distributed.agreement import require_agreement
from shoal.distributed.group import Group, everyone
from shoal.distributed.layout import AXES, DATA_AXES, TOKEN_AXES, Layout, check_axis
from shoal.distributed.rendezvous import Place, choose_interface, fresh_store
from shoal.distributed.transport import shared_memory
from shoal.errors import ShoalError

ALONE = Place(0, 1, 0, 1)
_LEAVING_SECONDS = 10


@cache
def subgroup(
    world: object, members: tuple[tuple[int, ...], ...], purpose: str, timeout: timedelta
) -> Any:
    """Return a process group. Meshes share them, as each holds threads and sockets to the end."""
    ranks = list(map(list, members))
    # A group that the user has started may have no backend for the host's own small messages.
    backend = "gloo" if purpose == "host" and dist.get_backend() in ("nccl", "hccl") else None
    handle = watchdog.waited(dist.new_subgroups_by_enumeration, ranks, timeout, backend)[0]
    shared_memory.offer(handle, timeout.total_seconds())
    return handle


class Mesh:
    """This process's view of a layout. `shoal.init` makes one."""

    def __init__(self, layout: Layout, device: torch.device, timeout: timedelta) -> None:
        self.device = device
        self.rank, self.size = everyone().rank, layout.size()
        self._layout, self._timeout = layout, timeout
        self._groups: dict[tuple[str, ...], Group] = {}
        self._grids: dict[tuple[Any, ...], Any] = {}
        self._in_schedule, self._allows_rules = False, True
        # Made now, while all ranks are known to be here: starting a group takes all of them.
        for axis in AXES:
            self.group(axis)
        self._data = self.group(*DATA_AXES)
        # Each of these ranks holds a different part of the loss.
        self._loss_group = self.group("pp", *DATA_AXES)
        # A gradient is summed over the ranks that have other tokens, and divided by this, once.
        self._token_ranks = layout.size(*TOKEN_AXES)

    @property
    def data_rank(self) -> int:
        """Which share of the batch this process takes."""
        return self._data.rank

    @property
    def data_size(self) -> int:
        """How many shares the batch is split into."""
        return self._data.size

    def group(self, *axes: str) -> Group:
        """Return the processes that differ from this one only along `axes`; all of them if none is
        named.

        Every process must make the first call that names a new combination of several axes.
        """
        for axis in axes:
            check_axis(axis, "mesh.group")
        return self._group(axes or AXES)

    def _use_dtensor_rules(self) -> None:
        """Load the rules for complex values and slices, unless `init` was told never to."""
        if self._allows_rules:
            install_rules()

    def _places(self, rank: int) -> dict[str, int]:
        """Return where a process lies along each axis."""
        places = np.unravel_index(rank, [self._layout.size(axis) for axis in AXES])
        return dict(zip(AXES, map(int, places), strict=True))

    def _group(self, axes: tuple[str, ...], purpose: str = "") -> Group:
        """Return the group along `axes`. One with a `purpose` has a queue of its own."""
        split = [axis for axis in AXES if axis in axes and self._layout.size(axis) > 1]
        key = (purpose, *split)
        if key not in self._groups:
            alone = Group((self.rank,), 0)
            self._groups[key] = self._start_group(split, purpose) if split else alone
        return self._groups[key]

    def _start_group(self, axes: list[str], purpose: str) -> Group:
        grid = np.arange(self.size).reshape([self._layout.size(axis) for axis in AXES])
        grid = np.moveaxis(grid, [AXES.index(axis) for axis in axes], range(-len(axes), 0))
        members = grid.reshape(-1, self._layout.size(*axes)).tolist()
        handle = subgroup(dist.group.WORLD, tuple(map(tuple, members)), purpose, self._timeout)
        mine = next(ranks for ranks in members if self.rank in ranks)
        return Group(tuple(mine), mine.index(self.rank), handle)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Mesh":
        return self

    def __repr__(self) -> str:
        return f"Mesh({self._layout}, rank {self.rank} of {self.size}, {self.device})"


def init(
    layout: str | None = None,
    *,
    device: str = "auto",
    timeout: float = 600.0,
    dtensor_rules: bool | None = None,
) -> Mesh:
    """Join the processes that torchrun started, and arrange them as `layout`, such as "dp=2,ep=2".

    With no layout all processes are replicas; with no launcher there is one process. A process
    group that is already running is reused. Within `timeout` seconds, a collective that waits for a
    dead or stalled rank raises a `PeerError` that names it.

    Shoal has rules for complex values and for writing to slices that torch's DTensor lacks. They
    load when a program first needs them; `dtensor_rules` loads them at once, or never.
    """
    place = Place.from_environment() or ALONE
    size = dist.get_world_size() if dist.is_initialized() else place.size
    arranged = Layout(dp=size) if layout is None else Layout.parse(layout)
    if arranged.size() != size:
        raise ShoalError(
            f"the layout {arranged} needs {arranged.size()} processes, and there are {size}; "
            f"start them with torchrun --nproc-per-node {arranged.size()}, or change the layout."
        )
    kind = select_device(device, place.local_size)
    bound, limit = kind.bind(place.local_rank), timedelta(seconds=watchdog.patience(timeout))
    if size > 1 and not dist.is_initialized():
        choose_interface(place)
        if kind.name == "npu":  # HCCL ignores the group's timeout here, and takes only this range.
            os.environ.setdefault("HCCL_CONNECT_TIMEOUT", str(round(min(max(timeout, 120), 7200))))
        store = fresh_store(place, limit.total_seconds())
        leave_at_exit()
        watchdog.start(store, place.rank, size, timeout, bound)
        joining = {"store": store, "rank": place.rank, "world_size": size, "timeout": limit}
        watchdog.waited(dist.init_process_group, kind.backend, **joining)
        shared_memory.offer(dist.group.WORLD, limit.total_seconds())
    require_agreement("init", everyone(), [f"the layout {arranged} on {bound.type}"])
    if dtensor_rules:
        install_rules()
    mesh = Mesh(arranged, bound, limit)
    mesh._allows_rules = dtensor_rules is not False
    return mesh


def leave_at_exit() -> None:
    """Destroy the group at exit, with a time limit, as that can wait forever for a failed peer."""
    due = threading.Event()

    def destroy() -> None:
        due.wait()
        if dist.is_initialized():
            dist.destroy_process_group()

    def leave() -> None:
        watchdog.stop()
        shared_memory.close_all()
        subgroup.cache_clear()
        due.set()
        thread.join(_LEAVING_SECONDS)

    # Python may refuse to start a thread once it is leaving.
    thread = threading.Thread(target=destroy, name="shoal-leaving", daemon=True)
    thread.start()
    atexit.register(leave)
