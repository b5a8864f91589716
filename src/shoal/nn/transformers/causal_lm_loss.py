"""Lets a causal language model of transformers take Shoal's batches, and return their loss.

The forward pass runs with a stand-in for the head, which gives lazy logits. What the model then
does to them, such as scaling or capping, is noted and done again where they are computed.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal.compat import without_subclasses
from shoal.distributed import TOKEN_AXES, all_reduce, map_tensors, tensors_in
from shoal.nn.basic import Linear, TokenHead
from shoal.nn.criterion import Criterion, Head, Readout
from shoal.nn.packed_batch import PackedBatch
from shoal.nn.routing import Routing
from shoal.nn.transformers.attention import has_indexer, packing_attention
from shoal.nn.transformers.balance import Balance
from shoal.nn.transformers.double import in_double
from shoal.nn.transformers.experts import TransformersExperts
from shoal.nn.transformers.fused import fuse_norms, fuse_rotary
from shoal.nn.transformers.routers import protect_routers
from shoal.parallel import StageBoundary, mesh_of, recomputing
from shoal.subclass import extend

Tail = Callable[[Tensor], Tensor]

_ATTRIBUTE = "_shoal_causal_lm_loss"


class LazyLogits(Tensor):
    """Logits that are yet to be computed."""

    tail: Tail
    """What makes them from the head's output."""
    is_fixed: bool
    """Whether no other tensor has a part in that."""

    @classmethod
    def of(cls, empty: Tensor, tail: Tail, is_fixed: bool) -> "LazyLogits":
        if type(empty) not in (Tensor, cls):  # A trace's tensor can be of no other class.
            empty = torch.empty(empty.shape, dtype=empty.dtype, device="cpu")
        pending = empty.as_subclass(cls)
        pending.tail, pending.is_fixed = tail, is_fixed
        return pending

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclasses():
            out = func(*args, **kwargs or {})
        if not isinstance(out, Tensor):
            return out

        def tail(logits: Tensor) -> Tensor:
            given = [args, kwargs or {}]
            some, named = map_tensors(given, lambda x: x.tail(logits) if isinstance(x, cls) else x)
            return func(*some, **named)

        is_fixed = all(isinstance(x, cls) and x.is_fixed for x in tensors_in([args, kwargs]))
        with without_subclasses():
            return cls.of(out.detach(), tail, is_fixed)


class _StandIn(nn.Module):
    def __init__(self, head: Any, seen: list[Tensor]) -> None:
        super().__init__()
        vars(self).update(weight=head.weight, out_features=head.out_features, seen=seen)

    def forward(self, features: Tensor) -> Tensor:
        vars(self)["seen"].append(features)
        empty = features.new_empty(1, 0, vars(self)["out_features"])
        return LazyLogits.of(empty, torch.clone, True)


@contextmanager
def without_head(model: nn.Module, name: str) -> Iterator[list[Tensor]]:
    """Put a stand-in for the head, and yield a list to which its input is added."""
    head, seen = model.get_submodule(name), list[Tensor]()
    model.set_submodule(name, _StandIn(head, seen))
    try:
        yield seen
    finally:
        model.set_submodule(name, head)


def scale_of(logits: LazyLogits, head: Any) -> float | None:
    """Return the logits' factor, if that is all the model does and the head can take the loss."""
    if not (logits.is_fixed and isinstance(head, TokenHead)):
        return None
    probe = torch.linspace(-64, 64, head.out_features, dtype=torch.float64, device="cpu")
    found = logits.tail(probe[None, None]).double().flatten()
    scale = float(found[-1]) / 64
    is_linear = found.shape == probe.shape and torch.allclose(found, scale * probe, rtol=1e-6)
    return scale if is_linear and (scale == 1 or head.bias is None) else None


class CausalLMLoss:
    """From now on `model(tokens=, targets=, lengths=)` is the loss. Other calls are as they were.

    That is the sum over all targets, or for pairs over each sample's. With `packs`, samples lie
    end to end, and with `shares` their common beginnings are computed once.
    """

    criterion: Criterion | None = None

    def __init__(self, model: Any, packs: bool, shares: bool, balance: float) -> None:
        self._model, self._packs, self._shares = model, packs, shares
        self.keeps_padding = has_indexer(model)
        """Then all micro-batches of a step must come padded alike."""
        head = model.get_output_embeddings()
        self._head = next(name for name, module in model.named_modules() if module is head)
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = TokenHead if module is head else Linear
        fuse_norms(model)
        fuse_rotary(model)
        protect_routers(model)
        self._scales: list[float | None] = []
        self._own_attention = model.config._attn_implementation
        if packs:
            model.config._attn_implementation = packing_attention()
            model._splits_sequences = True
        self.balance = Balance(model, balance) if balance else None
        self._experts = [
            module for module in model.modules() if isinstance(module, TransformersExperts)
        ]
        self._counts = [len(experts.get_parameter("down_proj")) for experts in self._experts]
        self._tallies: dict[int, Tensor] = {}
        for experts in self._experts:
            experts.register_forward_pre_hook(_note_choices, with_kwargs=True)
        setattr(model, _ATTRIBUTE, self)
        extend(model, _TakesTargets)

    @contextmanager
    def as_published(self) -> Iterator[None]:
        """Use the family's own attention, which takes a cache."""
        config = self._model.config
        ours, config._attn_implementation = config._attn_implementation, self._own_attention
        try:
            yield
        finally:
            config._attn_implementation = ours

    def __call__(
        self, forward: Callable[..., Any], tokens: Tensor, targets: Tensor,
        lengths: Tensor | None = None, readout: Readout | None = None,
        routes: Mapping[int, Tensor] | None = None,
    ) -> Tensor:  # fmt: skip
        """Return the loss, or a `readout` at each target, by the model's own `forward`."""
        packs = self._packs and lengths is not None
        trims = not self.keeps_padding
        packed = PackedBatch.of(tokens, targets, lengths, packs, self._shares, trims)
        packed = packed.over(mesh_of(self._model))
        given: dict[str, Any] = {"input_ids": packed.tokens, "use_cache": False}
        if self._packs:
            # With a mask, transformers does not search the positions for samples, and wait.
            given["attention_mask"] = torch.ones_like(packed.tokens, dtype=torch.bool)
            given |= {"position_ids": packed.positions, "packed_batch": packed}
        given |= {"routing": Routing(routes, packed)} if routes else {}
        with self._routing(packed), without_head(self._model, self._head) as seen:
            logits = forward(**given).logits
        if isinstance(logits, LazyLogits):
            head, features = self._head_for(logits, seen[0].dtype), seen[0]
        else:  # The model has multiplied by the head's weight itself.
            head, features = Head(torch.clone, self.criterion, scale=None), logits
        if readout is not None:
            return packed.per_target(partial(readout, head), features, tokens.shape[-1])
        return packed.loss(partial(head.losses, not packed.are_pairs), features)

    def _head_for(self, logits: LazyLogits, dtype: torch.dtype) -> Head:
        layer = self._model.get_submodule(self._head)
        if dtype == torch.float64:
            logits.tail = partial(in_double, logits.tail)
        self._scales = self._scales or [scale_of(logits, layer)]
        return Head(layer, self.criterion, logits.tail, self._scales[0])

    def forget_routing(self) -> None:
        """Drop what the routers have noted for the load and the balance loss."""
        for experts in self._experts:
            vars(experts)["choices"] = ()
        if self.balance:
            self.balance.begin_micro_batch()

    @contextmanager
    def _routing(self, packed: PackedBatch) -> Iterator[None]:
        """Collect a micro-batch's routing.

        Layers only note it, so a recomputed one needs no batch.
        """
        self.forget_routing()
        try:
            yield
        except StageBoundary:
            self._end_micro_batch(packed)
            raise
        self._end_micro_batch(packed)

    def _end_micro_batch(self, packed: PackedBatch) -> None:
        copies = packed.copies()
        if self.balance:
            self.balance.end_micro_batch(copies, packed.shape[0], packed.ulysses)
        for number, experts in enumerate(self._experts if torch.is_grad_enabled() else ()):
            for choices in vars(experts)["choices"]:
                tally = self._tallies.setdefault(number, copies.new_zeros(self._counts[number]))
                tally.index_add_(0, choices.flatten(), copies.repeat_interleave(choices.shape[1]))

    def take_load(self) -> list[list[int]]:
        """Return each layer's tokens by expert since the last call. Every rank calls it."""
        mesh, tallies, self._tallies = mesh_of(self._model), self._tallies, {}
        if mesh is None or not self._experts:
            return []
        zeros = partial(torch.zeros, dtype=torch.int64, device=mesh.device)
        total = torch.cat([tallies.get(n, zeros(count)) for n, count in enumerate(self._counts)])
        all_reduce(total, group=mesh.group("pp", *TOKEN_AXES), check=False)
        return [layer.tolist() for layer in total.cpu().split(self._counts)]


class _TakesTargets(nn.Module):
    def forward(self, *args: Any, targets: Tensor | None = None, **kwargs: Any) -> Any:
        if targets is None:
            return super().forward(*args, **kwargs)
        return causal_lm_loss_of(self)(super().forward, targets=targets, **kwargs)


def _note_choices(experts: nn.Module, args: Any, kwargs: Any) -> None:
    if "choices" in vars(experts) and (torch.compiler.is_compiling() or not recomputing()):
        vars(experts)["choices"] += ([*args, *kwargs.values()][1],)


def causal_lm_loss_of(model: nn.Module) -> CausalLMLoss:
    return vars(model)[_ATTRIBUTE]
