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

from shoal.compat import base_of, never_compiled, swap_parameters
from shoal.distributed import Group, Mesh, chunk, joined, linked, transport
from shoal.errors import ShoalError
from shoal.ops import ClassShare
from shoal.parallel.plan import Columns, Rows, feature_dims
from shoal.parallel.protocols import MeshAware, ScoresTargets
from shoal.subclass import extend, original_class

# What a node of the graph holds: a rank's part, one that nothing learns from, or the whole.
_KIND, _PART, _FROZEN_PART, _WHOLE = "shoal_tp", 2, 1, 0


def copy_to_tp(x: Tensor, group: Group) -> Tensor:
    """Mark where each rank starts on its own share of the work with x."""
    return linked(x, lambda x: x, partial(reduce_from_tp, group=group)) if group.size > 1 else x


def reduce_from_tp(x: Tensor, group: Group) -> Tensor:
    """Return the sum of the ranks' shares."""

    def total(x: Tensor) -> Tensor:
        return transport.sum_activations(transport.dense(x).clone(), group)

    return linked(x, total, partial(copy_to_tp, group=group)) if group.size > 1 else x


def gather_from_tp(x: Tensor, dim: int, size: int, group: Group) -> Tensor:
    back = partial(scatter_to_tp, dim=dim, group=group)
    return linked(x, lambda x: joined(x, dim, size, group), back)


def scatter_to_tp(x: Tensor, dim: int, group: Group) -> Tensor:
    part = chunk(x.shape[dim], group)
    back = partial(gather_from_tp, dim=dim, size=x.shape[dim], group=group)
    return linked(x, lambda x: x.narrow(dim, part.start, part.stop - part.start).clone(), back)


def share_generators(mesh: Mesh) -> None:
    """Give the `tp` ranks the first one's generators: they repeat what lies around split layers."""
    if (group := mesh._group(("tp",), "host")).size > 1:
        device = [] if mesh.device.type == "cpu" else [torch.get_device_module(mesh.device.type)]
        for source in (torch, *device):
            transport.broadcast(state := source.get_rng_state(), 0, group)
            source.set_rng_state(state)


class _SplitLayer(nn.Module):
    """Mixed into a layer that a plan splits, or that needs all features of one."""

    _tp: "TensorParallel"
    _tp_name: str
    _tp_size: int
    """How many features or words the unsplit layer has along the split."""
    _tp_dim: int
    """The dimension of the activations' features."""
    _tp_is_traced: bool


class _Columns(_SplitLayer):
    _gathers: bool

    def forward(self, input: Tensor, targets: Tensor | None = None) -> Tensor:
        tp, size = self._tp, self._tp_size
        if targets is not None and isinstance(self, ScoresTargets):
            stacked = partial(transport.all_gather, group=tp.group)
            share = ClassShare(chunk(size, tp.group).start, size, stacked)
            return super().forward(copy_to_tp(input, tp.group), targets, share)
        out = super().forward(tp.shared(input, self._tp_is_traced))
        if self._gathers:
            return gather_from_tp(out, self._tp_dim, size, tp.group)
        return tp.open(out, self._tp_name, self._tp_dim) if self._tp_is_traced else out


class _Rows(_SplitLayer):
    def forward(self, input: Tensor) -> Tensor:
        tp, size, dim = self._tp, self._tp_size, self._tp_dim
        tp.latest, part, bias = None, chunk(size, tp.group), getattr(self, "bias", None)
        x = tp.close(input) if self._tp_is_traced else input
        x = scatter_to_tp(x, dim, tp.group) if x.shape[dim] == size else x
        if x.shape[dim] != part.stop - part.start:
            raise ShoalError(
                f"a Rows layer of {size} inputs got {x.shape[dim]}; the Columns layer before it "
                "must have as many outputs, or gather=True."
            )
        if bias is None:
            return reduce_from_tp(super().forward(x), tp.group)
        with swap_parameters(self, bias=torch.zeros_like(bias)):
            out = reduce_from_tp(super().forward(x), tp.group)
        return out + bias.to(out.dtype).view(-1, *[1] * (-1 - dim))


class _Vocabulary(_SplitLayer):
    padding_idx: int | None
    weight: Tensor

    def forward(self, input: Tensor) -> Tensor:
        ids, size, group = input, self._tp_size, self._tp.group
        part, padding = chunk(size, group), self.padding_idx
        # An id beyond the vocabulary stays out of range here, and fails as it would unsplit.
        theirs = (ids >= 0) & (ids < size) & ((ids < part.start) | (ids >= part.stop))
        own = (
            padding - part.start
            if padding is not None and part.start <= padding < part.stop
            else None
        )
        rows = F.embedding((ids - part.start).masked_fill(theirs, 0), self.weight, own)
        return reduce_from_tp(rows.masked_fill(theirs[..., None], 0), group)


class _AtFullWidth(_SplitLayer):
    """A layer with a weight for each feature, such as a norm over all heads, sees them all."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tp, size = self._tp, self._tp_size
        if (dim := tp.split_dim(args[0] if args else None, size)) is None:
            return super().forward(*args, **kwargs)
        x = gather_from_tp(tp.with_side_inputs_summed(args[0]), dim, size, tp.group)
        return scatter_to_tp(super().forward(x, *args[1:], **kwargs), dim, tp.group)


class _NamingTheCause(_SplitLayer):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._tp.opened = None
        try:
            return super().forward(*args, **kwargs)
        except RuntimeError as error:
            if not self._tp.opened or not any(word in str(error) for word in ("size", "shape")):
                raise
            raise ShoalError(
                f"after {self._tp.opened[0]} each rank has only its part of the features, and the "
                f"model needs all ({error}); give that layer shoal.Columns(gather=True)."
            ) from error


class TensorParallel:
    """Splits a model's Columns and Rows layers. Make it while their weights are still whole.

    Between the two, each rank works on its own features. A value that comes in from the side, such
    as the weight of a norm on heads, gets only a share of its gradient on each rank, and the shares
    have to be summed. Autograd's graph shows where such values come in. That trace is left out
    inside a module whose own class sets `sums_side_inputs`.
    """

    def __init__(
        self, model: nn.Module, styles: dict[nn.Module, Columns | Rows], group: Group
    ) -> None:
        self.group, widths = group, set()
        self.latest: tuple[Tensor, object, Tensor] | None = None
        self.opened: tuple[str, int] | None = None  # The latest Columns layer, and its dimension.
        for name, layer in ((n, m) for n, m in model.named_modules() if m in styles):
            style, (outputs, inputs, dim) = styles[layer], feature_dims(name, layer)
            parent = original_class(model.get_submodule(name.rpartition(".")[0]))
            is_traced = not vars(parent).get("sums_side_inputs")
            shape: Any = layer.weight.shape
            if isinstance(layer, nn.Linear):  # Its weight may be quantized.
                shape = layer.out_features, layer.in_features
            state = {"_tp_name": name, "_tp_dim": dim, "_tp_is_traced": is_traced}
            if isinstance(style, Columns):
                self._split(layer, _Columns, shape[outputs], _gathers=style.gather, **state)
                widths |= {shape[outputs]} if is_traced and not style.gather else set()
            else:
                kind = _Vocabulary if isinstance(layer, nn.Embedding) else _Rows
                self._split(layer, kind, shape[inputs], **state)
        for layer in model.modules() if widths else ():
            shapes = {tuple(parameter.shape) for parameter in layer.parameters()}
            is_leaf = next(layer.children(), None) is None and not isinstance(layer, MeshAware)
            if is_leaf and len(shapes) == 1 and shapes <= {(width,) for width in widths}:
                self._split(layer, _AtFullWidth, shapes.pop()[0])
        if widths:
            self._split(model, _NamingTheCause, 0)

    def _split(self, layer: nn.Module, mixin: type, size: int, **state: Any) -> None:
        extend(layer, mixin)
        vars(layer).update(state, _tp=self, _tp_size=size)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "latest": None}

    def shared(self, x: Tensor, may_change: bool) -> Tensor:
        """Let layers that take one tensor in turn, like q, k and v, share one all-reduce."""
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x
        # An in-place change gives a tensor another grad_fn, which a compiled graph cannot see.
        if may_change and torch.compiler.is_compiling():
            return copy_to_tp(x, self.group)
        history = x.grad_fn if may_change else None
        if self.latest is None or self.latest[0] is not x or self.latest[1] is not history:
            self.latest = x, history, copy_to_tp(x, self.group)
        return self.latest[2]

    @never_compiled
    def open(self, out: Any, name: str, dim: int) -> Tensor:
        """Mark the output of a Columns layer as this rank's part."""
        self.opened = name, dim
        if not torch.is_grad_enabled():
            return out
        kind = _PART if out.requires_grad else _FROZEN_PART
        if not out.requires_grad:  # It has to be in the graph, to tell parts from side inputs.
            out = out.detach().requires_grad_().clone()
        elif base_of(out) is not out:  # A change in place takes a view's node out of the graph.
            out = out.clone()
        out.grad_fn.metadata[_KIND] = kind
        return out

    @never_compiled
    def close(self, x: Tensor) -> Tensor:
        self.opened = None
        return self.with_side_inputs_summed(x)

    @never_compiled
    def split_dim(self, x: Any, width: int) -> int | None:
        """Return the dimension in which `x` is this rank's part of `width` features, if it is."""
        if self.opened is None or not isinstance(x, Tensor) or self.opened[1] < -x.dim():
            return None
        part = chunk(width, self.group)
        return self.opened[1] if x.shape[self.opened[1]] == part.stop - part.start else None

    @never_compiled
    def with_side_inputs_summed(self, x: Tensor) -> Tensor:
        """Hook each node behind `x` at which a whole value comes in. A node keeps its kind."""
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
            reduce_from_tp(grad, self.group) if side and grad is not None else grad
            for side, grad in zip(sides, grads, strict=True)
        )


def _kind(node: Any) -> int | None:
    by_gradient: dict[Any, int] = {reduce_from_tp: _PART, gather_from_tp: _PART}
    by_gradient |= {copy_to_tp: _WHOLE, scatter_to_tp: _WHOLE}
    gradient = getattr(getattr(node, "adjoint", None), "func", None)
    return node.metadata.get(_KIND, by_gradient.get(gradient))
