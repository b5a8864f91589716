"""What lies between a Columns layer and its Rows layer, which no plan names.

There each rank works on its own features. A value that comes in from the side, such as the weight
of a norm on heads, gets only a share of its gradient on each rank, and the shares have to be
summed. Autograd's graph shows where such values come in.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal.distributed import Group, chunk
from shoal.errors import ShoalError
from shoal.parallel.plan import Columns, Rows, feature_dims
from shoal.parallel.protocols import MeshAware
from shoal.parallel.tensor_parallel import (
    copy_to_tp,
    gather_from_tp,
    reduce_from_tp,
    scatter_to_tp,
)
from shoal.parallel.wrapping import Call, wrap_forward

# What a node of the graph holds: a rank's part, one that nothing learns from, or the whole.
_KIND, _PART, _FROZEN_PART, _WHOLE = "shoal_tp", 2, 1, 0
_KIND_BY_GRADIENT = {
    reduce_from_tp: _PART,
    gather_from_tp: _PART,
    copy_to_tp: _WHOLE,
    scatter_to_tp: _WHOLE,
}


class Between:
    def __init__(
        self, model: nn.Module, styles: dict[nn.Module, Columns | Rows], group: Group
    ) -> None:
        self._group = group
        self._open: tuple[str, int] | None = None  # The latest Columns layer, and its dimension.
        widths = set()
        for name, layer in model.named_modules():
            if (style := styles.get(layer)) is None:
                continue
            outputs, _, dim = feature_dims(name, layer)
            if isinstance(style, Rows):
                wrap_forward(layer, self._close)
            elif not style.gather:
                widths.add(layer.weight.shape[outputs])
                wrap_forward(layer, partial(self._open_at, name, dim))
        for layer in model.modules():
            shapes = {parameter.shape for parameter in layer.parameters()}
            leaf = next(layer.children(), None) is None and not isinstance(layer, MeshAware)
            if leaf and len(shapes) == 1 and len(shape := shapes.pop()) == 1 and shape[0] in widths:
                wrap_forward(layer, partial(self._at_full_width, shape[0]))
        wrap_forward(model, self._naming_the_cause)

    @torch._disable_dynamo
    def _open_at(self, name: str, dim: int, forward: Call, /, *args: Any, **kwargs: Any) -> Tensor:
        out, self._open = forward(*args, **kwargs), (name, dim)
        if not torch.is_grad_enabled():
            return out
        kind = _PART if out.requires_grad else _FROZEN_PART
        if not out.requires_grad:  # It has to be in the graph, to tell parts from side inputs.
            out = out.detach().requires_grad_().clone()
        elif out._base is not None:  # A change in place would take a view's node out of the graph.
            out = out.clone()
        out.grad_fn.metadata[_KIND] = kind
        return out

    @torch._disable_dynamo
    def _close(self, forward: Call, input: Tensor) -> Tensor:
        self._open = None
        return forward(self._with_side_inputs_summed(input))

    @torch._disable_dynamo
    def _at_full_width(self, width: int, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        """A layer with a weight for each feature, such as a norm over all heads, sees them all."""
        x, part = args[0] if args else None, chunk(width, self._group)
        if self._open is None or not isinstance(x, Tensor):
            return forward(*args, **kwargs)
        if not -x.dim() <= (dim := self._open[1]) or x.shape[dim] != part.stop - part.start:
            return forward(*args, **kwargs)
        x = gather_from_tp(self._with_side_inputs_summed(x), dim, width, self._group)
        return scatter_to_tp(forward(x, *args[1:], **kwargs), dim, self._group)

    def _naming_the_cause(self, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._open = None
        try:
            return forward(*args, **kwargs)
        except RuntimeError as error:
            if self._open is None or not any(word in str(error) for word in ("size", "shape")):
                raise
            raise ShoalError(
                f"after {self._open[0]} each rank has only its part of the features, and the model "
                f"needs all ({error}); give that layer shoal.Columns(gather=True)."
            ) from error

    def _with_side_inputs_summed(self, x: Tensor) -> Tensor:
        """Each node is visited once in a pass, since it keeps its kind."""
        waiting: list[Any] = [x.grad_fn] if x.grad_fn else []
        while waiting:
            if _kind(node := waiting[-1]) is not None:
                waiting.pop()
                continue
            inputs = [before for before, _ in node.next_functions]
            if unknown := [before for before in inputs if before and _kind(before) is None]:
                waiting += unknown
                continue
            kinds = [before and _kind(before) for before in inputs]
            kind = max(filter(None, kinds), default=_WHOLE)
            if kind and _WHOLE in kinds:
                kind = _PART
                node.register_hook(partial(self._summed, [each == _WHOLE for each in kinds]))
            node.metadata[_KIND] = kind
        return x.detach() if x.grad_fn and _kind(x.grad_fn) == _FROZEN_PART else x

    def _summed(self, sides: list[bool], grads: tuple[Any, ...], _: object) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise ShoalError(
                "a second derivative cannot pass a parameter between Columns and Rows; give that "
                "Columns layer gather=True, or use dp."
            )
        return tuple(
            reduce_from_tp(grad, self._group) if side and grad is not None else grad
            for side, grad in zip(sides, grads, strict=True)
        )


def _kind(node: Any) -> int | None:
    gradient = getattr(getattr(node, "adjoint", None), "func", None)
    return node.metadata.get(_KIND, _KIND_BY_GRADIENT.get(gradient))  # type: ignore[arg-type]
