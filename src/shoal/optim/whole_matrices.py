"""Applies a function to whole matrices, of which ranks hold parts or copies."""

from collections.abc import Callable

from torch import Tensor

from shoal.distributed import Group, Sharded, chunk, joined
from shoal.parallel import Placement


class Sharing:
    """For a matrix or a stack of them. Each is computed once, by a rank that has some of it."""

    def __init__(self, placement: Placement) -> None:
        self.placement, mesh, shape = placement, placement.mesh, placement.shape
        self.shape = tuple(shape[-2:])
        self.count = placement.local_shape()[0] if len(shape) > 2 else 1
        self.kind = tuple(shape), tuple(placement.dims.items()), placement.stage
        self._cutters = self._replicas = Group((0,), 0)
        if mesh is not None:
            cuts = tuple(axis for axis, dim in placement.dims.items() if dim >= len(shape) - 2)
            self._cutters, self._replicas = map(mesh._group, (cuts, placement.replica_axes()))
        self.ranks = self._cutters.size * self._replicas.size

    def on_whole(self, function: Callable[[Tensor], Tensor], parts: Tensor) -> Tensor:
        """Apply it to N full matrices, given and returned as local parts (N, rows, columns)."""
        own = parts[chunk(len(parts), self._replicas)]
        if self._cutters.size == 1:
            done = function(own)
        else:
            shape, regions = (len(own), *self.shape), []
            for rank in self._cutters.ranks:
                index = self.placement.index(rank)[-2:]
                regions.append((range(len(own)), *(range(s.start, s.stop) for s in index)))
            whole = Sharded(own, shape, regions, self._cutters).along(0)
            results = Sharded(function(whole.local), shape, whole.regions, self._cutters)
            done = results.to(regions, shape).local
        return done if self._replicas.size == 1 else joined(done, 0, len(parts), self._replicas)
