"""Small messages between ranks, as JSON, so that all of them fail together and say why."""

import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from shoal.distributed import transport
from shoal.distributed.group import Group
from shoal.errors import PeerError, ShoalError
from shoal.random import key_of

# Most messages fit in this, and take one round.
_SHORT_BYTES = 248


def gather_integers(values: Sequence[int], group: Group) -> list[list[int]]:
    """Return every rank's `values`, which are equally many on all ranks."""
    if group.size == 1:
        return [list(values)]
    mine = torch.tensor(values, dtype=torch.int64, device=group._device)
    return transport.all_gather(mine, group).tolist()


def gather_json(value: Any, group: Group) -> list[Any]:
    """Return every rank's `value`."""
    data = json.dumps(value).encode()
    if group.size == 1:
        return [json.loads(data)]
    short = _gather_bytes(len(data).to_bytes(8) + data[:_SHORT_BYTES].ljust(_SHORT_BYTES), group)
    longest = max(int.from_bytes(message[:8]) for message in short)
    if longest <= _SHORT_BYTES:
        return [json.loads(message[8:]) for message in short]
    return list(map(json.loads, _gather_bytes(data.ljust(longest), group)))


def _gather_bytes(data: bytes, group: Group) -> list[bytes]:
    mine = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(group._device)
    return [row.tobytes() for row in transport.all_gather(mine, group).cpu().numpy()]


def describe(tensor: Tensor, first_dim: int = 0) -> str:
    """Return a text such as "float32 (2, 3)", with "*" for the sizes before `first_dim`."""
    sizes = ["*" if dim < first_dim else str(size) for dim, size in enumerate(tensor.shape)]
    return f"{str(tensor.dtype).removeprefix('torch.')} ({', '.join(sizes)})"


def require_agreement(operation: str, group: Group, holdings: list[str]) -> None:
    """Raise on every rank, saying who holds what, unless all ranks' `holdings` are equal."""
    digests = gather_integers([key_of(operation, *holdings)], group)
    if all(digest == digests[0] for digest in digests):
        return
    everyones = gather_json([f"a call to {operation}", *holdings], group)
    columns = zip_longest(*everyones, fillvalue="nothing")
    differing = next(column for column in columns if len(set(column)) > 1)
    holders: dict[str, list[int]] = {}
    for rank, holding in zip(group.ranks, differing, strict=True):
        holders.setdefault(holding, []).append(rank)
    statements = [
        f"rank {ranks[0]} has {holding}"
        if len(ranks) == 1
        else f"ranks {', '.join(map(str, ranks))} have {holding}"
        for holding, ranks in holders.items()
    ]
    raise ShoalError(f"{operation} needs the same on every rank, but {'; '.join(statements)}.")


@contextmanager
def failing_together(group: Group) -> Iterator[None]:
    """Raise on all ranks a ShoalError that the block raises on any. It is also a barrier."""
    problem = None
    try:
        yield
    except ShoalError as error:
        problem = error
    _share(None, problem, group)


def results_of(work: Callable[[], Any], group: Group) -> list[Any]:
    """Return what `work` returns on each rank, with errors shared as in `failing_together`."""
    try:
        result, problem = work(), None
    except ShoalError as error:
        result, problem = None, error
    return _share(result, problem, group)


def _share(result: Any, problem: ShoalError | None, group: Group) -> list[Any]:
    reports = gather_json([result, problem and str(problem), isinstance(problem, PeerError)], group)
    for _, message, of_peer in reports:
        if message is not None:
            raise (PeerError if of_peer else ShoalError)(message)
    return [result for result, _, _ in reports]


@contextmanager
def keeping_in_touch(group: Group) -> Iterator[None]:
    """Keep ranks from timing out during a long block that has no collectives."""
    if group.size == 1:
        yield
        return
    done, device = threading.Event(), group._device

    def report() -> None:
        if device.type != "cpu":  # Each thread has a current device of its own.
            torch.accelerator.set_device_index(device)
        while not all(gather_json(done.wait(0.1), group)):
            time.sleep(0.02)

    with ThreadPoolExecutor(1) as pool:
        reporting = pool.submit(report)
        try:
            yield
        finally:
            done.set()
        reporting.result()


@contextmanager
def taking_time(group: Group) -> Iterator[None]:
    """Do as `failing_together`, for work on files, which may outlast the timeout."""
    with failing_together(group), keeping_in_touch(group):
        yield
