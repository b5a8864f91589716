"""`dp`: the parameters outside FSDP2, the all-reduce of their gradients, and batch norm.

DistributedDataParallel knows one group for the whole model, and reorders its buckets after the
first step, so that a resumed run adds in another order. Here each placement has its own group,
and buckets and their order are fixed by the model alone.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shoal.compat import hook_counts, parameter_slots, set_local_shard
from shoal.distributed import (
    Group,
    Mesh,
    batch_norm,
    batches_by_kind,
    local,
    local_grad,
    placed_like,
    transport,
    waited,
)
from shoal.errors import ShoalError
from shoal.parallel.placement import nearest, placements, slots_of
from shoal.parallel.protocols import recomputing
from shoal.row_parameters import tables
from shoal.subclass import extend

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm

_BUCKET_BYTES = 8 << 20


class _Bucket:
    """Gradients that share one buffer and one all-reduce.

    The buffer ends in a flag for each parameter, which tells a rank that did not use it whether
    another did. A parameter that nobody used keeps no gradient, as in one process.
    """

    def __init__(self, leaves: list[Tensor], group: Group, divisor: int) -> None:
        self.group, self._divisor, sizes = group, divisor, [leaf.numel() for leaf in leaves]
        self.flat = leaves[0].new_zeros(sum(sizes) + len(sizes))
        wide = self.flat.dtype.to_real().itemsize >= 4  # Narrower ones are not reduced in place.
        self._shared = wide and transport.shared_channel(self.flat, group) is not None
        *parts, self.used = self.flat.split([*sizes, len(sizes)])
        # A gradient has its parameter's strides, which fused optimizers take for granted.
        self.views = {
            leaf: part.as_strided(leaf.shape, torch.empty_like(leaf, device="meta").stride())
            for leaf, part in zip(leaves, parts, strict=True)
        }
        self.waiting = set(leaves)
        self.work: dist.Work | None = None

    def take(self, leaf: Tensor) -> None:
        assert leaf.grad is not None
        leaf.grad = torch.div(leaf.grad, self._divisor, out=self.views[leaf])
        self.waiting.remove(leaf)

    def start(self) -> None:
        self.used.fill_(1)
        for place, (leaf, view) in enumerate(self.views.items()):
            if leaf.grad is None:
                view.zero_()
                self.used[place] = 0
            elif leaf in self.waiting:  # From an earlier backward pass.
                self.take(leaf)
        self.waiting.clear()
        # Through shared memory the cores do the work, so there is nothing to overlap it with.
        if not self._shared:
            self.work = dist.all_reduce(self.flat, group=self.group._handle, async_op=True)

    def finish(self) -> None:
        if self.work is None:
            transport.all_reduce(self.flat, "sum", self.group)
        else:
            waited(self.work.wait)
        for place, (leaf, view) in enumerate(self.views.items()):
            if leaf.grad is None and self.used[place] != 0:
                leaf.grad = view


class Replicas:
    """Lends layers the local tensor of each parameter, and averages the gradients that those get.

    As in FSDP2, a module holds the DTensor between passes and a plain leaf during one.
    """

    begin_backward: Callable[[Tensor], None]

    def __init__(
        self, model: nn.Module, mesh: Mesh, locals: dict[Tensor, Tensor], blocks: list[nn.Module]
    ) -> None:
        self._model, self._mesh, self.locals, self._blocks = model, mesh, locals, blocks
        self.reduces, self.has_begun, self._depth, self._started = True, False, 0, 0
        self._slots = slots_of(model)
        self._names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
        self._watched: list[object] = []
        self._handles: list[Any] = []
        self._buckets: list[_Bucket] = []
        self._calls: Counter[nn.Module | None] = Counter()
        for placement in placements(model).values():  # Starting a group takes all ranks.
            mesh._group(placement.gradient_axes(), purpose="gradients")
        # NCCL wants one order of launches across communicators, and ranks may use different
        # parameters. So beside other collectives, a bucket starts only where a block ends.
        has_others = tables(model) or any(isinstance(m, BatchNorm) for m in model.modules())
        self._by_block = bool(has_others) or mesh.size > mesh._layout.dp
        for block in blocks if self._by_block else ():
            block.register_forward_pre_hook(self._before_block)

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if name != "_bucket_of"}
        return {**kept, "_watched": [], "_handles": [], "_buckets": []}

    def open(self) -> None:
        self._depth += 1
        for parameter, leaf in self.locals.items() if self._depth == 1 else ():
            self._put(parameter, leaf)

    def close(self) -> None:
        self._depth -= 1
        for parameter, leaf in self.locals.items() if self._depth == 0 else ():
            self._put(parameter, parameter)
            if leaf.data_ptr() != local(parameter).data_ptr():  # Forward assigned to `.data`.
                set_local_shard(parameter, leaf.detach())

    def _put(self, parameter: Tensor, tensor: Tensor) -> None:
        for module, name in self._slots[parameter]:
            parameter_slots(module)[name] = tensor

    def prepare(self) -> None:
        """Follow each parameter that was added, frozen or converted, and make the buckets."""
        for parameter, slots in self._slots.items():
            if any(parameter_slots(module).get(name) is not parameter for module, name in slots):
                raise ShoalError(
                    f"{self._names[parameter]} was replaced after the model was split; "
                    "change its values with copy_(), or replace it before the split."
                )
        for parameter, leaf in self.locals.items():
            if leaf.data_ptr() != local(parameter).data_ptr():
                leaf.data = local(parameter)
            leaf.requires_grad_(parameter.requires_grad)
        pairs = ((p, self.locals.get(p, p)) for p in self._model.parameters())
        leaves: dict[Tensor, Tensor] = {p: x for p, x in pairs if local(x) is x and x.requires_grad}
        watched: list[object] = [(id(leaf), leaf.dtype, leaf.stride()) for leaf in leaves.values()]
        if watched != self._watched and not torch.is_inference_mode_enabled():
            self._watched = watched
            self._make_buckets(leaves)

    def _make_buckets(self, leaves: dict[Tensor, Tensor]) -> None:
        while self._handles:
            self._handles.pop().remove()
        for leaf in leaves.values():
            self._handles.append(leaf.register_hook(self.begin_backward))
            self._handles.append(leaf.register_post_accumulate_grad_hook(self._ready))
        where, mesh, homes = placements(self._model), self._mesh, self._blocks_of(leaves)
        groups = {p: mesh._group(where[p].gradient_axes(), purpose="gradients") for p in leaves}
        # Each leaf's gradient is to be summed over its group, and divided by the token ranks.
        self._leaves = [(p, x, mesh._token_ranks / groups[p].size) for p, x in leaves.items()]
        alike: dict[tuple[Group, bool], list[Tensor]] = {}
        for parameter, leaf in reversed(leaves.items()):
            if groups[parameter].size > 1:
                alike.setdefault((groups[parameter], leaf in homes), []).append(leaf)
        # Backward reaches parameters roughly last to first, and a bucket waits for its first.
        order = {x: n for n, x in enumerate(leaves.values()) if x in homes or not self._by_block}
        batches = [(b, g) for (g, _), x in alike.items() for b in batches_by_kind(x, _BUCKET_BYTES)]
        batches.sort(key=lambda pair: -order.get(pair[0][-1], -1))
        self._buckets = [_Bucket(batch, group, mesh._token_ranks) for batch, group in batches]
        self._bucket_of = {leaf: bucket for bucket in self._buckets for leaf in bucket.views}
        self._homes = [{homes.get(leaf) for leaf in batch} for batch, _ in batches]

    def _blocks_of(self, leaves: dict[Tensor, Tensor]) -> dict[Tensor, nn.Module]:
        """Return the block of each leaf that is in just one, if buckets start by blocks."""
        around = nearest(self._model, set(self._blocks if self._by_block else ()))
        homes = {leaf: around[p].pop() for p, leaf in leaves.items() if len(around[p]) == 1}
        return {leaf: home for leaf, home in homes.items() if home is not self._model}

    def take_gradients(self) -> None:
        """Let backward add to the gradients that the parameters have."""
        for parameter, leaf, scale in self._leaves if self._watched else ():
            if (grad := local_grad(parameter)) is not None and not _is_hooked(parameter, leaf):
                parameter.grad = None
                leaf.grad = grad if scale == 1 else grad.detach().mul_(scale)

    def give_gradients(self, reduced: bool) -> None:
        for parameter, leaf, scale in self._leaves if self._watched else ():
            is_hooked = _is_hooked(parameter, leaf)
            if (grad := leaf.grad) is None or (is_hooked and not reduced):
                continue
            if scale != 1 and not (reduced and leaf in self._bucket_of):
                grad = grad.detach().div_(scale)
            leaf.grad = None
            if is_hooked:  # A hook runs only if the gradient arrives through autograd.
                torch.autograd.backward(parameter, placed_like(grad, parameter))
            elif (penalty := local_grad(parameter)) is None:
                parameter.grad = placed_like(grad, parameter)
            else:
                penalty.add_(grad)

    def _before_block(self, block: nn.Module, args: tuple[Any, ...]) -> None:
        if self._buckets and args and getattr(args[0], "grad_fn", None) and not recomputing():
            self._calls[block] += 1
            args[0].register_hook(partial(self._after_block, block))

    def _after_block(self, block: nn.Module, _: Tensor) -> None:
        self._calls[block] -= 1
        self._start_while(lambda n: all(self._calls.get(b) == 0 for b in self._homes[n]))

    @torch.no_grad()
    def _ready(self, leaf: Tensor) -> None:
        self.has_begun = self.reduces
        if not self.reduces or leaf.grad is None or not (bucket := self._bucket_of.get(leaf)):
            return
        if leaf.grad.is_sparse:
            raise ShoalError("sparse gradients cannot be averaged; set sparse=False on the layer.")
        if leaf not in bucket.waiting:
            raise ShoalError(
                "a parameter got a gradient after its all-reduce began; pass use_reentrant=False "
                "to torch.utils.checkpoint, and use no block's weight before that block's call."
            )
        bucket.take(leaf)
        if not self._by_block:
            self._start_while(lambda number: not self._buckets[number].waiting)

    @torch.no_grad()
    def _start_while(self, is_due: Callable[[int], bool]) -> None:
        """Start buckets strictly in order, as ranks may reach their parameters in other ones."""
        while self.reduces and self._started < len(self._buckets) and is_due(self._started):
            self._buckets[self._started].start()
            self._started += 1

    @torch.no_grad()
    def finish(self) -> None:
        """Reduce whatever has not been, wait for all of it, and give it to the parameters."""
        self.reduces = True
        self._start_while(lambda _: True)
        for bucket in self._buckets:
            bucket.finish()
        self.give_gradients(reduced=True)
        self.reset()

    def reset(self) -> None:
        self._started, self.has_begun = 0, False
        self._calls.clear()
        for bucket in self._buckets:
            bucket.waiting, bucket.work = set(bucket.views), None


def _is_hooked(parameter: Tensor, leaf: Tensor) -> bool:
    return parameter is not leaf and any(hook_counts(parameter))


class _SharedStatistics(nn.Module):
    _data_group: Group

    def forward(self, input: Tensor) -> Tensor:
        if not self.training and self.running_mean is not None:
            return super().forward(input)
        return batch_norm(self, self._data_group, input, tracks=not recomputing())


def share_statistics(model: nn.Module, group: Group) -> None:
    stock = nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward
    for name, module in model.named_modules():
        if isinstance(module, BatchNorm):
            if type(module).forward not in stock:
                raise ShoalError(
                    f"{name} is a batch norm with a forward of its own, so its statistics cannot "
                    "be shared between ranks; use torch's, or a norm that ignores the batch."
                )
            extend(module, _SharedStatistics)
            vars(module)["_data_group"] = group
