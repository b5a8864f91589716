"""Muon: a matrix moves by its momentum, with all singular values brought near 1."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from shoal.devices import has_bf16_products
from shoal.distributed import (
    Group,
    Placement,
    Sharded,
    chunk,
    joined,
    local,
    local_grad,
    placed_like,
)
from shoal.errors import ShoalError
from shoal.parallel import RecomputesAlone, ScoresTargets, placements

# Keller Jordan's quintic, which trades exactness for speed: singular values end in 0.7 to 1.2.
_COEFFICIENTS, _ITERATIONS = (3.4445, -4.775, 2.0315), 5
# The root mean square of AdamW's usual update, as Liu et al. (2025) found it.
_ADAMW_RMS = 0.2
_ELEMENTS_AT_ONCE = 1 << 24
# With fewer rows, a processor gains nothing from bf16.
_WORTH_ROUNDING = 128


def orthogonalized(x: Tensor) -> Tensor:
    """Orthogonalize each matrix in x (N, rows, columns), by Newton-Schulz iterations."""
    if x.shape[1] > x.shape[2]:
        return orthogonalized(x.mT).mT
    dtype, (a, b, c) = x.dtype, _COEFFICIENTS
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    is_faster = not x.is_cpu or (x.shape[1] >= _WORTH_ROUNDING and has_bf16_products())
    x = x.bfloat16() if is_faster and dtype != torch.float64 else x
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(dtype)


def matrices_of(model: nn.Module) -> set[Tensor]:
    """Return the real matrices and experts' stacks, but for embeddings and the output head."""
    found, apart = set[Tensor](), set[Tensor]()
    for module in model.modules():
        has_stacks = isinstance(module, RecomputesAlone)
        for name, weight in module.named_parameters(recurse=has_stacks):
            is_matrix = weight.dim() == 2 or (has_stacks and weight.dim() == 3)
            if is_matrix and weight.is_floating_point() and not name.endswith("bias"):
                found.add(weight)
        head = getattr(module, "get_output_embeddings", lambda: None)()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag | ScoresTargets):
            head = module
        apart.update(head.parameters(recurse=False) if head is not None else ())
    return found - apart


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


class Muon(Optimizer):
    """Muon for a model's matrices and each expert's, and AdamW for the rest. Every rank steps it.

    A matrix's update has the size of AdamW's, so `lr` and `weight_decay` carry over from that.
    `groups` are torch's parameter groups. By default biases and norms' weights have no decay.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        *,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        groups: Iterable[dict[str, Any]] | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ShoalError("Muon takes the model itself; leave out .parameters().")
        where, matrices = placements(model), matrices_of(model)
        # In the model's order, since starting a group takes all ranks.
        self._sharings: dict[Tensor, Sharing] = {
            p: Sharing(where[p]) for p in model.parameters() if p in matrices
        }
        fused = all(
            p.is_floating_point() and p.device.type in ("cpu", "cuda") for p in model.parameters()
        )
        settings = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "betas": betas}
        groups = groups or decay_groups(dict(model.named_parameters()))
        super().__init__(groups, {**settings, "eps": eps, "fused": fused})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            learning = [p for p in group["params"] if p.grad is not None]
            self._adamw([p for p in learning if p not in self._sharings], group)
            for batch in self._batches([p for p in learning if p in self._sharings]):
                self._muon(batch, group)
        return loss

    def _moment(self, parameter: Tensor, name: str) -> Tensor:
        if name not in (state := self.state[parameter]):
            state[name] = placed_like(torch.zeros_like(local(parameter)), parameter)
        return local(state[name])

    def _adamw(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        parts, grads = [local(p) for p in parameters], [_grad(p) for p in parameters]
        means = [self._moment(p, "exp_avg") for p in parameters]
        squares = [self._moment(p, "exp_avg_sq") for p in parameters]
        for parameter in (p for p in parameters if "step" not in self.state[p]):
            device = local(parameter).device if group["fused"] else "cpu"
            self.state[parameter]["step"] = torch.zeros((), dtype=torch.float32, device=device)
        steps, (beta1, beta2) = [self.state[p]["step"] for p in parameters], group["betas"]
        adamw(
            parts, grads, means, squares, [], steps, fused=group["fused"], lr=group["lr"],
            beta1=beta1, beta2=beta2, eps=group["eps"], weight_decay=group["weight_decay"],
            has_complex=any(part.is_complex() for part in parts), amsgrad=False, maximize=False,
        )  # fmt: skip

    def _batches(self, parameters: list[Tensor]) -> Iterator[list[Tensor]]:
        """Yield batches of matrices that are cut alike, large enough to keep each rank busy."""
        filling: dict[object, list[Tensor]] = {}
        for parameter in (p for p in parameters if self._sharings[p].placement.here):
            sharing = self._sharings[parameter]
            (batch := filling.setdefault(key := (sharing.kind, parameter.dtype), [])).append(
                parameter
            )
            each = len(batch) * sharing.count // sharing.ranks
            if each * math.prod(sharing.shape) >= _ELEMENTS_AT_ONCE:
                yield filling.pop(key)
        yield from filling.values()

    def _muon(self, batch: list[Tensor], group: dict[str, Any]) -> None:
        sharing, momentum, lr = self._sharings[batch[0]], group["momentum"], float(group["lr"])
        ahead = local(batch[0]).new_empty(len(batch), *local(batch[0]).shape)
        for parameter, room in zip(batch, ahead, strict=True):
            mean = self._moment(parameter, "momentum").mul_(momentum).add_(_grad(parameter))
            torch.add(_grad(parameter), mean, alpha=momentum, out=room)  # Nesterov's.
        updates = sharing.on_whole(orthogonalized, ahead.flatten(0, -3)).reshape(ahead.shape)
        rate = lr * _ADAMW_RMS * math.sqrt(max(sharing.shape))
        for parameter, update in zip(batch, updates, strict=True):
            local(parameter).mul_(1 - lr * group["weight_decay"]).sub_(update, alpha=rate)


def _grad(parameter: Tensor) -> Tensor:
    grad = local_grad(parameter)
    assert grad is not None
    return grad


def decay_groups(named: dict[str, Any]) -> list[dict[str, Any]]:
    """Group the parameters that decay, and the biases and norms' weights, which do not."""
    # Stacked experts' biases have two dimensions, so the name decides too.
    spared = {name: p for name, p in named.items() if p.dim() < 2 or name.endswith("bias")}
    decayed = [p for name, p in named.items() if name not in spared]
    return [{"params": decayed}, {"params": list(spared.values()), "weight_decay": 0.0}]
