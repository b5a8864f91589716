"""`tp`: layers split on plain tensors, so that they keep their compiled kernels.

All ranks of the group compute the same loss. So a value that all of them hold has the same whole
gradient on each, and these steps differ in that from the collectives, whose losses add up. Each
is another's gradient, which gives second derivatives.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.distributed import Group, chunk, joined, linked, transport
from shoal.errors import ShoalError
from shoal.ops import ClassShare
from shoal.parallel.plan import Columns, Rows, feature_dims
from shoal.parallel.protocols import ScoresTargets
from shoal.parallel.wrapping import Call, swap_parameters, wrap_forward


def copy_to_tp(x: Tensor, group: Group) -> Tensor:
    """Marks where each rank starts on its own share of the work with x."""
    return linked(x, lambda x: x, partial(reduce_from_tp, group=group)) if group.size > 1 else x


def reduce_from_tp(x: Tensor, group: Group) -> Tensor:
    """The sum of the ranks' shares."""

    def total(x: Tensor) -> Tensor:
        return transport.all_reduce(transport.dense(x).clone(), "sum", group)

    return linked(x, total, partial(copy_to_tp, group=group)) if group.size > 1 else x


def gather_from_tp(x: Tensor, dim: int, size: int, group: Group) -> Tensor:
    back = partial(scatter_to_tp, dim=dim, group=group)
    return linked(x, lambda x: joined(x, dim, size, group), back)


def scatter_to_tp(x: Tensor, dim: int, group: Group) -> Tensor:
    part = chunk(x.shape[dim], group)
    back = partial(gather_from_tp, dim=dim, size=x.shape[dim], group=group)
    return linked(x, lambda x: x.narrow(dim, part.start, part.stop - part.start).clone(), back)


class SplitLayers:
    """Runs a model's Columns and Rows layers. Make it while their weights are still whole."""

    def __init__(self, styles: dict[nn.Module, Columns | Rows], group: Group, wary: bool) -> None:
        """Unless `wary`, the model is known to change no input of a Columns layer in place."""
        self.group, self._wary = group, wary
        self._latest: tuple[Tensor, object, Tensor] | None = None
        for layer, style in styles.items():
            outputs, inputs, dim = feature_dims("", layer)
            shape: Any = layer.weight.shape
            if isinstance(layer, nn.Linear):  # Its weight may be quantized.
                shape = layer.out_features, layer.in_features
            if isinstance(style, Columns):
                wrap_forward(
                    layer, partial(self._columns, layer, shape[outputs], dim, style.gather)
                )
            elif isinstance(layer, nn.Embedding):
                wrap_forward(layer, partial(self._vocabulary, layer, shape[inputs]))
            else:
                wrap_forward(layer, partial(self._rows, layer, shape[inputs], dim))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}

    def _shared(self, x: Tensor) -> Tensor:
        """Layers that take one tensor in turn, like queries, keys and values, share a reduction."""
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x
        # An in-place change gives a tensor another grad_fn, which a compiled graph cannot see.
        if self._wary and torch.compiler.is_compiling():
            return copy_to_tp(x, self.group)
        history = x.grad_fn if self._wary else None
        if self._latest is None or self._latest[0] is not x or self._latest[1] is not history:
            self._latest = x, history, copy_to_tp(x, self.group)
        return self._latest[2]

    def _columns(
        self,
        layer: nn.Module,
        outputs: int,
        dim: int,
        gather: bool,
        forward: Call,
        input: Tensor,
        targets: Tensor | None = None,
    ) -> Tensor:
        if targets is not None and isinstance(layer, ScoresTargets):
            stacked = partial(transport.all_gather, group=self.group)
            share = ClassShare(chunk(outputs, self.group).start, outputs, stacked)
            return forward(copy_to_tp(input, self.group), targets, share)
        out = forward(self._shared(input))
        return gather_from_tp(out, dim, outputs, self.group) if gather else out

    def _rows(
        self, layer: nn.Module, inputs: int, dim: int, forward: Call, input: Tensor
    ) -> Tensor:
        self._latest, part, bias = None, chunk(inputs, self.group), getattr(layer, "bias", None)
        x = scatter_to_tp(input, dim, self.group) if input.shape[dim] == inputs else input
        if x.shape[dim] != part.stop - part.start:
            raise ShoalError(
                f"a Rows layer of {inputs} inputs got {x.shape[dim]}; the Columns layer before it "
                "must have as many outputs, or gather=True."
            )
        if bias is None:
            return reduce_from_tp(forward(x), self.group)
        with swap_parameters(layer, bias=torch.zeros_like(bias)):
            out = reduce_from_tp(forward(x), self.group)
        return out + bias.to(out.dtype).view(-1, *[1] * (-1 - dim))

    def _vocabulary(self, layer: nn.Embedding, size: int, _: Call, input: Tensor) -> Tensor:
        ids, part = input, chunk(size, self.group)
        # An id beyond the vocabulary stays out of range here, and fails as it would unsplit.
        theirs = (ids >= 0) & (ids < size) & ((ids < part.start) | (ids >= part.stop))
        pads = layer.padding_idx is not None and part.start <= layer.padding_idx < part.stop
        padding = (layer.padding_idx or 0) - part.start if pads else None
        rows = F.embedding((ids - part.start).masked_fill(theirs, 0), layer.weight, padding)
        return reduce_from_tp(rows.masked_fill(theirs[..., None], 0), self.group)
