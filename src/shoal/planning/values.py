"""The values of fake integer tensors, worked out only if the host asks for them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shoal.compat import map_leaves
from shoal.compat.dispatch import changes_input
from shoal.distributed import map_tensors
from shoal.planning.fakes import tensors_of

Lazy = Callable[[], Tensor]


@cache
def even_choices(shape: torch.Size, count: int) -> Tensor:
    """Return a top-k of scores: random rows, each followed by its rotations, so that none is
    favoured.
    """
    tokens, experts = shape[:-1].numel(), shape[-1]
    drawn = torch.rand(tokens // experts + 1, experts, generator=torch.Generator().manual_seed(0))
    turned = (drawn.topk(count).indices[:, None] + torch.arange(experts)[:, None]) % experts
    return turned.flatten(0, 1)[:tokens].view(*shape[:-1], count)


def _viewer(tensor: Tensor) -> Callable[[torch.UntypedStorage], Tensor]:
    dtype, place = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())
    return lambda storage: torch.empty(0, dtype=dtype).set_(storage, *place)


class Values:
    """By storage, so that views share them. A write makes a new version, and leaves the old."""

    def __init__(self, is_fake: Callable[[Tensor], bool]) -> None:
        self._is_fake = is_fake
        self._storages: dict[int, Callable[[], torch.UntypedStorage]] = {}

    def forget(self, key: int) -> None:
        self._storages.pop(key, None)

    def knows(self, tensor: Tensor) -> bool:
        return not self._is_fake(tensor) or id(tensor.untyped_storage()) in self._storages

    def of(self, tensor: Tensor) -> Lazy:
        """Return a way to the tensor's present values. Unknown ones read as 1."""
        if not self._is_fake(tensor):
            copy = tensor.clone()
            return lambda: copy
        if (storage := self._storages.get(id(tensor.untyped_storage()))) is None:
            shape, dtype = tensor.shape, tensor.dtype
            return lambda: torch.ones(shape, dtype=dtype)
        view = _viewer(tensor)
        return lambda: view(storage())

    def write(self, tensor: Tensor, values: Lazy | None) -> None:
        key, size = id(tensor.untyped_storage()), tensor.untyped_storage().nbytes()
        if values is None:
            self.forget(key)
            return
        before, view = None if tensor.nbytes == size else self._storages.get(key), _viewer(tensor)

        def written() -> torch.UntypedStorage:
            storage = (
                before().clone()
                if before
                else torch.zeros(size, dtype=torch.uint8).untyped_storage()
            )
            view(storage).copy_(values())
            return storage

        self._storages[key] = cache(written)

    def follow(self, func: Any, args: Any, kwargs: Any, results: list[Tensor]) -> None:
        """Give the results the operator's values on the inputs as they are now."""
        given = map_tensors((args, kwargs), lambda x: _Input(self.of(x)))
        changes = changes_input(func)

        @cache
        def run() -> list[Tensor]:
            some, named = map_leaves(given, lambda x: x.get(changes), _Input)
            return tensors_of(
                func(*some, **named | ({"device": "cpu"} if "device" in named else {}))
            )

        for place, result in enumerate(results):
            self.write(result, lambda place=place: run()[place])  # type: ignore[misc]


class _Input:
    def __init__(self, values: Lazy) -> None:
        self._values = values

    def get(self, copy: bool) -> Tensor:
        return self._values().clone() if copy else self._values()
