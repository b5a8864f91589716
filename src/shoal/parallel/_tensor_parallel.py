"""Layers split over `tp`, on plain tensors, so that they keep their compiled kernels.

All ranks of the group compute the same loss. So a value that all of them hold has the same whole
gradient on each, and these steps differ in that from the collectives, whose losses add up.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.distributed import Group, chunk, joined, linked, transport
from shoal.errors import ShoalError
from shoal.ops import IGNORED
from shoal.parallel._modules import ScoresTargets
from shoal.parallel._plan import Columns, Rows, feature_dims
from shoal.parallel._wrapping import Forward, swap_parameters


def _total(x: Tensor, group: Group) -> Tensor:
    return transport.all_reduce(transport.dense(x).clone(), "sum", group)


def _own(x: Tensor, dim: int, group: Group) -> Tensor:
    part = chunk(x.shape[dim], group)
    return x.narrow(dim, part.start, part.stop - part.start)


def copy_to_tp(x: Tensor, group: Group) -> Tensor:
    """Marks where each rank starts on its own share of the work with x."""
    return linked(x, lambda x: x, lambda grad: _total(grad, group)) if group.size > 1 else x


def reduce_from_tp(x: Tensor, group: Group) -> Tensor:
    """The sum of the ranks' shares."""
    return linked(x, lambda x: _total(x, group), lambda grad: grad) if group.size > 1 else x


def gather_from_tp(x: Tensor, dim: int, size: int, group: Group) -> Tensor:
    return linked(x, lambda x: joined(x, dim, size, group), lambda grad: _own(grad, dim, group))


def scatter_to_tp(x: Tensor, dim: int, group: Group) -> Tensor:
    size = x.shape[dim]
    return linked(x, lambda x: _own(x, dim, group).clone(), lambda g: joined(g, dim, size, group))


def split_cross_entropy(logits: Tensor, targets: Tensor, first: int, group: Group) -> Tensor:
    """The summed loss, from this rank's logits (tokens, classes) of the classes from `first` on."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    places = (targets - first).clamp(0, logits.shape[1] - 1)
    chosen = logits.gather(1, places[:, None])[:, 0] * (places == targets - first)
    mine = torch.stack([logits.logsumexp(1), chosen])
    totals, chosen = gather_from_tp(mine[None], 0, group.size, group).unbind(1)
    return ((totals.logsumexp(0) - chosen.sum(0)) * (targets != IGNORED)).sum()


class _SharedInput:
    """Layers that take one tensor in turn, as queries, keys and values do, share a reduction."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._latest: tuple[Tensor, object, Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x
        # An in-place change gives a tensor another grad_fn.
        if self._latest is None or self._latest[0] is not x or self._latest[1] is not x.grad_fn:
            self._latest = x, x.grad_fn, copy_to_tp(x, self._group)
        return self._latest[2]

    def forget(self) -> None:
        self._latest = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "_SharedInput":
        return _SharedInput(self._group)


class _Split(Forward):
    def __init__(self, module: Any, group: Group, shared: _SharedInput) -> None:
        super().__init__(module)
        self._group, self._shared = group, shared
        outputs, inputs, self._dim = feature_dims("", module)
        self._outputs, self._inputs = module.weight.shape[outputs], module.weight.shape[inputs]


class _Columns(_Split):
    gather = False

    def __call__(self, x: Tensor, targets: Tensor | None = None) -> Tensor:
        out = self.inner(self._shared(x))
        if targets is not None and isinstance(self.module, ScoresTargets):
            first = chunk(self._outputs, self._group).start
            return split_cross_entropy(out.flatten(0, -2), targets.flatten(), first, self._group)
        return gather_from_tp(out, self._dim, self._outputs, self._group) if self.gather else out


class _Rows(_Split):
    def __call__(self, x: Tensor) -> Tensor:
        self._shared.forget()
        part, bias = chunk(self._inputs, self._group), getattr(self.module, "bias", None)
        if x.shape[self._dim] == self._inputs:
            x = scatter_to_tp(x, self._dim, self._group)
        if x.shape[self._dim] != part.stop - part.start:
            raise ShoalError(
                f"a Rows layer of {self._inputs} inputs got {x.shape[self._dim]}; the Columns "
                "layer before it must have as many outputs, or gather=True."
            )
        if bias is None:
            return reduce_from_tp(self.inner(x), self._group)
        with swap_parameters({(self.module, "bias"): torch.zeros_like(bias)}):
            out = reduce_from_tp(self.inner(x), self._group)
        return out + bias.to(out.dtype).view(-1, *[1] * (-1 - self._dim))


class _Vocabulary(_Split):
    def __call__(self, ids: Tensor) -> Tensor:
        part, layer = chunk(self._inputs, self._group), self.module
        assert isinstance(layer, nn.Embedding)
        # An id beyond the vocabulary stays out of range here, and fails as it would unsplit.
        theirs = (ids >= 0) & (ids < self._inputs) & ((ids < part.start) | (ids >= part.stop))
        pads = layer.padding_idx is not None and part.start <= layer.padding_idx < part.stop
        padding = (layer.padding_idx or 0) - part.start if pads else None
        rows = F.embedding((ids - part.start).masked_fill(theirs, 0), layer.weight, padding)
        return reduce_from_tp(rows.masked_fill(theirs[..., None], 0), self._group)


def split_layers(styles: dict[nn.Module, Columns | Rows], group: Group) -> None:
    """Call it while the weights still have their whole shapes."""
    shared = _SharedInput(group)
    for module, style in styles.items():
        if isinstance(style, Columns):
            _Columns(module, group, shared).gather = style.gather
        else:
            (_Vocabulary if isinstance(module, nn.Embedding) else _Rows)(module, group, shared)
