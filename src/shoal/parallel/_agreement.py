"""Small messages between ranks, as JSON, so that all of them fail together and say why."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from shoal.errors import ShoalError
from shoal.parallel import _transport as transport
from shoal.parallel._group import Group
from shoal.random._draws import key_of


def gather_integers(values: Sequence[int], group: Group) -> list[list[int]]:
    """Every rank's `values`, which are equally many on all ranks."""
    if group.size == 1:
        return [list(values)]
    mine = torch.tensor(values, dtype=torch.int64, device=group._device)
    return transport.all_gather(mine, group).tolist()


def gather_json(value: Any, group: Group) -> list[Any]:
    """Every rank's `value`."""
    data = json.dumps(value).encode()
    if group.size == 1:
        return [json.loads(data)]
    longest = max(size for (size,) in gather_integers([len(data)], group))
    padded = torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8)
    rows = transport.all_gather(padded.to(group._device), group).cpu().numpy()
    return [json.loads(row.tobytes()) for row in rows]


def describe(tensor: Tensor, first_dim: int = 0) -> str:
    """Such as "float32 (2, 3)". Sizes before `first_dim`, which may differ, show as "*"."""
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
    """If the block raises a ShoalError on any rank, raise it on all. It is also a barrier."""
    problem = None
    try:
        yield
    except ShoalError as error:
        problem = str(error)
    for message in gather_json(problem, group):
        if message is not None:
            raise ShoalError(message)
