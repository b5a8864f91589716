"""How a run's processes find each other, and which network interface they talk on."""

import fcntl
import os
import secrets
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from shoal.children import STORE_VARIABLE
from shoal.errors import PeerError
from shoal.exhaustion import disk_was_full

_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_SIOCGIFADDR = 0x8915


@dataclass(frozen=True)
class Place:
    """Where a launcher has put this process."""

    rank: int
    size: int
    local_rank: int
    local_size: int

    @classmethod
    def from_environment(cls) -> "Place | None":
        """Read it from the launcher's variables, or return None if there are none."""
        if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            return None
        return cls(
            int(os.environ["RANK"]),
            int(os.environ["WORLD_SIZE"]),
            int(os.environ.get("LOCAL_RANK", 0)),
            int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        )


def choose_interface(place: Place) -> None:
    """Choose loopback on one machine. On several, keep gloo from offering peers loopback."""
    names = [name for _, name in socket.if_nameindex()]
    if place.local_size == place.size:
        os.environ.update(dict.fromkeys(_INTERFACE_VARIABLES, "lo" if "lo" in names else "lo0"))
    elif sys.platform == "linux" and (name := _route_to_peers(names)):
        os.environ.setdefault(_INTERFACE_VARIABLES[0], name)


def _route_to_peers(names: list[str]) -> str | None:
    """Return the interface to use, or None if gloo's own choice is a real address."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        addresses = {}
        for name in names:
            with suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(256, b"\0"))
                addresses[socket.inet_ntoa(reply[20:24])] = name
        addresses.pop("127.0.0.1", None)
        with suppress(OSError):
            if socket.gethostbyname(socket.gethostname()) in addresses:
                return None
        with suppress(OSError, KeyError):
            probe.connect((os.environ["MASTER_ADDR"], 9))  # It picks a route, and sends nothing.
            return addresses[probe.getsockname()[0]]
        return next(iter(addresses.values()), None)


def fresh_store(place: Place, seconds: float) -> dist.Store:
    """Return a store of all ranks, without the keys of attempts before torchrun's restart."""
    limit = timedelta(seconds=seconds)
    try:
        if path := os.environ.get(STORE_VARIABLE):
            store: dist.Store = dist.FileStore(path, -1)
        else:
            store, _, _ = next(dist.rendezvous("env://", place.rank, place.size, timeout=limit))
        store.set_timeout(limit)
        attempt = _arrive(store, place, seconds) if place.rank else _welcome(store, place, seconds)
    except (dist.DistNetworkError, dist.DistStoreError) as error:
        if disk_was_full(error):
            raise
        host = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        raise PeerError(
            f"rank {place.rank} cannot meet its peers at {host} ({error}); check the address, and "
            "that every machine runs the command."
        ) from None
    return dist.PrefixStore(attempt, store)


def _late(ranks: list[int], seconds: float) -> PeerError:
    return PeerError(
        f"rank {', '.join(map(str, ranks[:16]))} did not arrive within {seconds:.0f} seconds; look "
        "at its output, or raise the timeout."
    )


def _welcome(store: dist.Store, place: Place, seconds: float) -> str:
    """Give the attempt a name, as rank 0, since machines count their restarts differently."""
    attempt, deadline = secrets.token_hex(8), time.monotonic() + seconds
    missing, greeted = list(range(1, place.size)), set()
    while missing := [rank for rank in missing if not store.check([f"{attempt}/here/{rank}"])]:
        for rank in missing:
            key = f"shoal/hello/{rank}"
            if store.check([key]) and (ticket := store.get(key).decode()) not in greeted:
                greeted.add(ticket)
                store.set(f"shoal/welcome/{ticket}", attempt)
        if time.monotonic() > deadline:
            raise _late(missing, seconds)
        time.sleep(0.01)
    return attempt


def _arrive(store: dist.Store, place: Place, seconds: float) -> str:
    ticket, deadline = secrets.token_hex(8), time.monotonic() + seconds
    store.set(f"shoal/hello/{place.rank}", ticket)
    while not store.check([f"shoal/welcome/{ticket}"]):
        if time.monotonic() > deadline:
            raise _late([0], seconds)
        time.sleep(0.01)
    attempt = store.get(f"shoal/welcome/{ticket}").decode()
    store.set(f"{attempt}/here/{place.rank}", "")
    return attempt
