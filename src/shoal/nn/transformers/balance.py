"""The balance loss of transformers' models, over the whole batch of a step however it is split.

It is E * sum(f * P): f is each expert's choices for a token, and P its mean probability, both over
all layers' tokens. f has no gradient, so once it is known each layer's term stands alone.
Shapes: T tokens, E experts.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal.distributed import Mesh, all_reduce
from shoal.errors import ShoalError
from shoal.nn.context_parallel import Ulysses
from shoal.nn.transformers.parts import pretrained_parts
from shoal.parallel import AuxiliaryLoss, mesh_of, recomputing
from shoal.subclass import extend


def balance_coefficient(model: Any) -> float | None:
    """Return the weight of the balance loss, or None for a family that has none."""
    family = sys.modules[type(model).forward.__module__]
    if not hasattr(family, "load_balancing_loss_func"):
        return None
    return getattr(model, "router_aux_loss_coef", getattr(model, "aux_loss_coef", None))


def _sums(logits: Tensor, copies: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Sum (E,) choices and probabilities, for logits (T, E) that count `copies` (T,) times."""
    shares = logits.to(torch.promote_types(logits.dtype, torch.float32)).flatten(0, -2).softmax(1)
    chosen, copies = shares.topk(top_k).indices, copies.to(shares.device).long()
    counts = chosen.new_zeros(shares.shape[1])
    counts.index_add_(0, chosen.flatten(), copies[:, None].expand(-1, top_k).flatten())
    return counts, (shares * copies[:, None]).sum(0)


def _factors(counts: Tensor, top_k: int, like: Tensor) -> Tensor:
    """Return the (E,) factors by which the loss multiplies the summed probabilities."""
    counts = counts.to(like.dtype)
    return len(counts) * counts / (counts.sum() / top_k).clamp(min=1) ** 2


class _Term(AuxiliaryLoss):
    """A router's share. Its block holds it, so that it goes with the block's stage."""

    logits: tuple[Tensor, ...] = ()

    def note(self, index: int, _: nn.Module, __: Any, out: Any) -> None:
        if torch.compiler.is_compiling() or not recomputing():
            self.logits = (*self.logits, out[index] if isinstance(out, tuple) else out)


class Balance:
    """Adds the loss to each micro-batch. A step of several is first run once just to count."""

    def __init__(self, model: Any, coefficient: float) -> None:
        self._model, self._coefficient, self._terms = model, coefficient, list[_Term]()
        self._top_k = model.num_experts_per_tok
        self._known: Tensor | None = None
        self._counted: list[Tensor] = []
        for part in (model, model.base_model):
            for router, index in _routers(part):
                if not hasattr(router, "balance"):
                    router.balance = term = _Term()
                    router.register_forward_hook(partial(term.note, index))
                    self._terms.append(term)
        if not self._terms:
            raise ShoalError(
                f"{type(model).__name__} does not say which layers are its routers, so its balance "
                "loss cannot be taken exactly; add --balance-loss 0."
            )

    def begin_micro_batch(self) -> None:
        for term in self._terms:
            term.logits, term._loss = (), None

    def end_micro_batch(self, copies: Tensor, samples: int, ulysses: Ulysses) -> None:
        """Give each router its loss, or count its choices. On a pipeline only some have run."""
        sums = [(t, *_sums(x, copies, self._top_k)) for t in self._terms for x in t.logits]
        self.begin_micro_batch()
        if not sums or not self._model.training:
            return
        own = ulysses.summed(torch.stack([counts for _, counts, _ in sums]).sum(0))
        own = torch.cat([own, own.new_full([1], samples)])
        if not torch.is_grad_enabled():
            self._counted.append(own)
            return
        counts = self._total([own]) if self._known is None else self._known
        factors = self._coefficient * _factors(counts[:-1], self._top_k, sums[0][2])
        for term, _, shares in sums:
            # The step weighs it by this micro-batch's share of the samples.
            loss = ulysses.summed((shares * factors).sum()) * counts[-1] / max(1, samples)
            term._loss = loss if term._loss is None else term._loss + loss

    def begin_step(self, counting: Callable[[], object] | None, samples: int) -> None:
        """Count a step's choices by `counting`, which runs its micro-batches if it has several."""
        self._known, self._counted = None, []
        if counting:
            counting()
            self._known = self._total(self._counted)
            self._known[-1] = samples

    def _total(self, counted: list[Tensor]) -> Tensor:
        mesh = mesh_of(self._model)
        assert mesh is not None
        total = torch.zeros(self._model.num_experts + 1, dtype=torch.int64, device=mesh.device)
        return all_reduce(sum(counted, total), group=mesh._loss_group, check=False)


def _routers(model: Any) -> list[tuple[Any, int]]:
    """Return the modules that give the router logits, each with their place in its output."""
    recorders = (getattr(model, "_can_record_outputs", None) or {}).get("router_logits", [])
    found = []
    for recorder in recorders if isinstance(recorders, list) else [recorders]:
        kind = getattr(recorder, "target_class", recorder)
        within = (getattr(recorder, "layer_name", None) or "").strip(".")
        found += [
            (module, getattr(recorder, "index", 1))
            for name, module in model.named_modules()
            if isinstance(kind, type) and isinstance(module, kind)
            if not within or f".{within}." in f".{name}."
        ]
    return found


def _require_all_routers(mesh: Mesh) -> None:
    if mesh._layout.pp > 1:
        raise ShoalError(
            "under pp the last stage has only its own routers' logits, so the model's aux_loss "
            "would be wrong; turn output_router_logits off, or train with shoal train lm."
        )


def pool_balance_loss(model: nn.Module, mesh: Mesh) -> None:
    """Make the `aux_loss` that a model returns in a user's loop add up to one process's."""
    for part in pretrained_parts(model) if mesh.data_size > 1 or mesh._layout.pp > 1 else ():
        if balance_coefficient(part) is not None:
            if part.config.get_text_config().output_router_logits:
                _require_all_routers(mesh)
            extend(part, _PoolsBalanceLoss)


class _PoolsBalanceLoss(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self
        asked, mesh = kwargs.get("output_router_logits"), mesh_of(self)
        asked = model.config.get_text_config().output_router_logits if asked is None else asked
        if not asked or mesh is None:
            return super().forward(*args, **kwargs)
        _require_all_routers(mesh)
        mask = kwargs.get("attention_mask", args[1] if args[1:] else None)
        return _pooled(model, super().forward(*args, **kwargs), mask, mesh)


def _pooled(model: Any, out: Any, mask: Tensor | None, mesh: Mesh) -> Any:
    """Give a model's output the balance loss that counts all ranks' choices of experts."""
    if not (model.training and torch.is_grad_enabled() and getattr(out, "router_logits", None)):
        return out
    copies = torch.ones(len(out.router_logits[0])) if mask is None else mask.flatten()
    sums = [_sums(logits, copies, model.num_experts_per_tok) for logits in out.router_logits]
    own, shares = (torch.stack(each).sum(0) for each in zip(*sums, strict=True))
    counts = all_reduce(own.clone(), group=mesh._data, check=False)
    # As a mean over this rank's tokens, which is how the rest of its loss is weighed.
    pooled = (shares * _factors(counts, model.num_experts_per_tok, shares)).sum()
    pooled = pooled * counts.sum() / own.sum().clamp(min=1)
    if out.loss is not None:
        out.loss = out.loss + balance_coefficient(model) * (pooled - out.aux_loss)
    out.aux_loss = pooled
    return out
