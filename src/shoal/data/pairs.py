"""A user's own samples: tensors with the samples first, or a torch Dataset."""

import hashlib
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from shoal.batches import samples_in
from shoal.data.order import Indices
from shoal.distributed import map_tensors
from shoal.distributed.transport import as_bytes, dense
from shoal.errors import ShoalError
from shoal.random import key_of


class Pairs:
    """Floating-point values come out in `dtype`, or in its complex counterpart."""

    def __init__(self, source: Any, dtype: torch.dtype) -> None:
        self._whole = isinstance(source, tuple)
        if len(source) != 2 if self._whole else not hasattr(source, "__len__") or not len(source):
            raise ShoalError("samples must return (inputs, targets), or a Dataset of such pairs.")
        if self._whole:
            source = tuple(torch.as_tensor(p) if isinstance(p, np.ndarray) else p for p in source)
        self._source, self._dtype = source, dtype

    def __len__(self) -> int:
        return samples_in(self._source) if self._whole else len(self._source)

    def _items(self, indices: Indices, epochs: Indices | None) -> Any:
        if self._whole:
            return map_tensors(self._source, lambda tensor: tensor[torch.from_numpy(indices)])
        if not len(indices):
            return map_tensors(self._items(np.zeros(1, np.int64), None), lambda tensor: tensor[:0])
        items = []
        with torch.random.fork_rng([]):
            for place, index in enumerate(indices.tolist()):
                # So that an augmentation drawn from torch is the same on every layout.
                epoch = -1 if epochs is None else int(epochs[place])
                torch.default_generator.manual_seed(key_of("sample", epoch, index))
                items.append(self._source[index])
        return default_collate(items)

    def batch(self, indices: Indices, epochs: Indices | None = None) -> tuple[Any, Any]:
        def cast(tensor: Tensor) -> Tensor:
            if tensor.is_complex():
                return tensor.to(self._dtype.to_complex())
            return tensor.to(self._dtype) if tensor.is_floating_point() else tensor

        inputs, targets = map_tensors(self._items(indices, epochs), cast)
        return inputs, targets

    def fingerprint(self) -> str:
        """Return a digest of the length and of whole tensors, or of a Dataset's samples here and
        there.
        """
        digest = hashlib.sha256()
        spread = np.linspace(0, len(self) - 1, min(len(self), 32)).astype(np.int64)
        map_tensors(
            self._source if self._whole else self._items(spread, None),
            lambda t: digest.update(as_bytes(dense(t).cpu()).numpy().data),
        )
        return f"{len(self)}:{digest.hexdigest()[:16]}"
