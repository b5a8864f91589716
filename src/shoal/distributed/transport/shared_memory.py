"""Moves bytes between the ranks of one Linux machine, without a socket's copies and threads.

Each rank owns an anonymous memory file with two slots for each peer, used in turn, and announces a
filled slot through a pipe. A pipe also orders the memory, wakes a sleeper, and closes when its
writer dies. Peers open both through /proc, so a crash leaves nothing behind.
"""

import json
import mmap
import os
import secrets
import select
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.distributed.group import Group

Merge = Callable[[Tensor, Tensor], object]

_SLOT_BYTES = 1 << 20
_MOST_RANKS = 16
_OFFER_BYTES = 256
# A sleeping core takes long to wake, so a rank looks again for this long before it sleeps.
_EAGER_SECONDS = 0.002


class _Peer:
    def __init__(self, outbox: Tensor, inbox: Tensor, reader: int, writer: int) -> None:
        self.outbox, self.inbox, self.turn = outbox, inbox, 0
        self._reader, self._writer, self._poll = reader, writer, select.poll()
        self._poll.register(reader, select.POLLIN)

    def announce(self, size: int) -> None:
        try:
            os.write(self._writer, size.to_bytes(8))
        except BrokenPipeError:
            raise RuntimeError("connection closed by a peer") from None

    def expect(self, size: int, timeout: float) -> None:
        eager_until = time.perf_counter() + _EAGER_SECONDS
        while not self._poll.poll(0):
            if time.perf_counter() < eager_until:
                os.sched_yield()
            elif not self._poll.poll(min(1000 * timeout, 2**31 - 1)):
                raise RuntimeError(f"timed out after waiting {timeout:g} seconds for a peer")
        if not (announced := os.read(self._reader, 8)):
            raise RuntimeError("connection closed by a peer")
        if (sent := int.from_bytes(announced)) != size:
            raise RuntimeError(f"a rank sent {sent} bytes to a collective that expected {size}")

    def close(self) -> None:
        os.close(self._reader)
        os.close(self._writer)


def _combining(op: str, dtype: torch.dtype) -> Merge:
    combine = {"max": torch.maximum, "min": torch.minimum}.get(op, torch.add)
    return lambda room, arrived: combine(
        room.view(dtype), arrived.view(dtype), out=room.view(dtype)
    )


class Channel:
    """The collectives of `Backend`, for one group."""

    def __init__(self, rank: int, peers: dict[int, _Peer], timeout: float) -> None:
        self.peers, self._rank, self._size, self._timeout = peers, rank, len(peers) + 1, timeout

    def all_gather(self, out: Tensor, mine: Tensor) -> None:
        rows = out.chunk(self._size)
        rows[self._rank].copy_(mine)
        self._exchange([mine] * self._size, rows)

    def all_to_all(
        self, out: Tensor, mine: Tensor, send: Sequence[int], receive: Sequence[int]
    ) -> None:
        rooms, parts = out.split(list(receive)), mine.split(list(send))
        rooms[self._rank].copy_(parts[self._rank])
        self._exchange(parts, rooms)

    def all_reduce(self, values: Tensor, op: str) -> None:
        """Reduce one part on each rank, which then gives it to the others."""
        parts = [part.view(torch.uint8) for part in values.tensor_split(self._size)]
        own = [parts[self._rank]] * self._size
        self._exchange(parts, own, _combining(op, values.dtype))
        self._exchange(own, parts)

    def reduce_scatter(self, out: Tensor, values: Tensor, op: str) -> None:
        parts = values.view(torch.uint8).chunk(self._size)
        own = out.view(torch.uint8).copy_(parts[self._rank])
        self._exchange(parts, [own] * self._size, _combining(op, values.dtype))

    def _exchange(
        self, send: Sequence[Tensor], receive: Sequence[Tensor], merge: Merge = Tensor.copy_
    ) -> None:
        """Give each peer r the bytes send[r], and `merge` its own into receive[r], in order."""
        sizes = {rank: (len(send[rank]), len(receive[rank])) for rank in self.peers}
        for start in range(0, max(1, *map(max, sizes.values())), _SLOT_BYTES):
            ranks = [rank for rank in self.peers if start < max(1, *sizes[rank])]
            for rank in ranks:
                peer, part = self.peers[rank], send[rank][start : start + _SLOT_BYTES]
                peer.turn ^= 1
                peer.outbox[peer.turn, : len(part)].copy_(part)
                peer.announce(sizes[rank][0])
            for rank in ranks:
                peer, room = self.peers[rank], receive[rank][start : start + _SLOT_BYTES]
                peer.expect(sizes[rank][1], self._timeout)
                merge(room, peer.inbox[peer.turn, : len(room)])


_timeouts: dict[Any, float] = {}
_channels: dict[Any, Channel | None] = {}


def offer(handle: Any, timeout: float) -> None:
    """Let a process group use shared memory if, at its first collective, all members can."""
    _timeouts[handle] = timeout


def close_all() -> None:
    for channel in filter(None, _channels.values()):
        for peer in channel.peers.values():
            peer.close()
    _timeouts.clear()
    _channels.clear()


def channel_for(tensor: Tensor, group: Group) -> Channel | None:
    if torch.compiler.is_compiling() or not tensor.is_cpu or group._handle not in _timeouts:
        return None
    if group._handle not in _channels:
        with torch.inference_mode(False):
            _channels[group._handle] = _connect(group) if group.size <= _MOST_RANKS else None
    return _channels[group._handle]


def _gather(value: Any, group: Group) -> list[Any]:
    data = bytearray(json.dumps(value).encode().ljust(_OFFER_BYTES))
    parts = [torch.empty(_OFFER_BYTES, dtype=torch.uint8, device="cpu") for _ in group.ranks]
    dist.all_gather(parts, torch.frombuffer(data, dtype=torch.uint8), group._handle)
    return [json.loads(part.numpy().tobytes()) for part in parts]


def _slots(path: str, group: Group) -> Tensor:
    with open(path, "r+b") as file:
        pages = mmap.mmap(file.fileno(), 0)
    return torch.frombuffer(pages, dtype=torch.uint8).view(group.size, 2, _SLOT_BYTES)


def _connect(group: Group) -> Channel | None:
    able = hasattr(os, "memfd_create") and os.environ.get("SHOAL_SHARED_MEMORY") != "0"
    machine = group.ranks[group.rank] - int(os.environ.get("LOCAL_RANK", 0))
    if any(each != [True, machine] for each in _gather([able, machine], group)):
        return None
    pipes = {rank: os.pipe() for rank in range(group.size) if rank != group.rank}
    memory = os.memfd_create(name := f"shoal-{secrets.token_hex(8)}")
    os.ftruncate(memory, group.size * 2 * _SLOT_BYTES)
    readers = [pipes.get(rank, [0])[0] for rank in range(group.size)]
    offers, peers = _gather([os.getpid(), memory, name, readers], group), {}
    try:
        own = _slots(f"/proc/self/fd/{memory}", group)
        for rank, (reader, _) in pipes.items():
            pid, file, name, theirs = offers[rank]
            # In another container, that number is some other process.
            if name in os.readlink(path := f"/proc/{pid}/fd/{file}"):
                inbox = _slots(path, group)[group.rank]
                writer = os.open(f"/proc/{pid}/fd/{theirs[group.rank]}", os.O_WRONLY)
                peers[rank] = _Peer(own[rank], inbox, os.dup(reader), writer)
    except OSError:
        pass
    connected = all(_gather(len(peers) == len(pipes), group))
    for descriptor in (memory, *(end for pipe in pipes.values() for end in pipe)):
        os.close(descriptor)
    for peer in () if connected else peers.values():
        peer.close()
    return Channel(group.rank, peers, _timeouts[group._handle]) if connected else None
