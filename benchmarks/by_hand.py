"""The MoE GPT on two processes, split with torch's own tools and none of Shoal's.

Each function takes the whole model and returns a step for the global batch (tokens, targets).
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

import shoal
from shoal.nn.attention.causal import rotary_angles
from shoal.recipes.gpt.model import GPT

Step = Callable[[Tensor, Tensor], float]


def updater(model: nn.Module, total: Callable[[Tensor], object]) -> Callable[[], float]:
    """Clipping and AdamW. `total` adds the squared norm of the split gradients over the ranks."""
    kinds = [[p for p in model.parameters() if isinstance(p, DTensor) == split] for split in (0, 1)]
    groups = [some for some in kinds if some]  # A fused step refuses a mix of the two.
    optimizer = torch.optim.AdamW([{"params": some} for some in groups], 1e-4, fused=True)

    def update() -> float:
        for p in kinds[1]:  # The embedding's comes whole.
            p.grad = p.grad.redistribute(placements=p.placements)
        plain, split = [p.grad for p in kinds[0]], [p.grad.to_local() for p in kinds[1]]
        squares = nn.utils.get_total_norm(split or plain).square()
        total(squares)
        norm = (squares + nn.utils.get_total_norm(plain if split else []).square()).sqrt()
        torch._foreach_mul_(plain + split, (1 / (norm + 1e-6)).clamp(max=1))
        optimizer.step()
        optimizer.zero_grad()
        return float(norm)

    return update


def fsdp(model: GPT) -> Step:
    for module in (*model.blocks, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    update, rank = updater(model, dist.all_reduce), dist.get_rank()

    def step(tokens: Tensor, targets: Tensor) -> float:
        tokens, targets = tokens.chunk(2)[rank], targets.chunk(2)[rank]
        (model(tokens, targets) / targets.numel() + shoal.aux_loss(model)).backward()
        return update()

    return step


def tp(model: GPT) -> Step:
    mesh, whole = init_device_mesh("cpu", (2,)), [Replicate()]
    plan = {f"blocks.*.attention.{name}": ColwiseParallel() for name in ("query", "key", "value")}
    plan["blocks.*.attention.out"] = RowwiseParallel()
    plan["embedding"] = RowwiseParallel(input_layouts=Replicate())
    plan["head"] = ColwiseParallel(use_local_output=False)
    parallelize_module(model, mesh, plan)

    def split_width(experts: nn.Module) -> None:
        for name, dim in (("up", 1), ("gate", 1), ("down", 2)):
            part = distribute_tensor(getattr(experts, name).detach(), mesh, [Shard(dim)])
            setattr(experts, name, nn.Parameter(part))
        inner = type(experts).forward

        def forward(tokens: Tensor, choices: Tensor, weights: Tensor, shared: None) -> Tensor:
            tokens, weights = (
                DTensor.from_local(t, mesh, whole, run_check=False).to_local(
                    grad_placements=[Partial()]
                )
                for t in (tokens, weights)
            )
            kept = dict(experts._parameters)
            experts._parameters.update({k: p.to_local() for k, p in kept.items() if p is not None})
            out = inner(experts, tokens, choices, weights)
            experts._parameters.update(kept)
            return DTensor.from_local(out, mesh, [Partial()], run_check=False).full_tensor()

        experts.forward = forward

    for block in model.blocks:
        split_width(block.mlp.experts)
    update = updater(model, dist.all_reduce)

    def step(tokens: Tensor, targets: Tensor) -> float:
        with loss_parallel():
            logits = model.head(model.features(tokens))
            loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten()).to_local()
            (loss + shoal.aux_loss(model)).backward()
        return update()

    return step


class Half(nn.Module):
    """Half of the blocks. The balance loss travels beside the activations."""

    def __init__(self, model: GPT, rank: int) -> None:
        super().__init__()
        self.config, half = model.config, len(model.blocks) // 2
        self.blocks = model.blocks[rank * half : (rank + 1) * half]
        self.embedding = None if rank else model.embedding
        self.norm, self.head = (model.norm, model.head) if rank else (None, None)

    def forward(self, x: Tensor, balance: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        x, config = self.embedding(x) if self.embedding else x, self.config
        size = config.hidden // config.heads
        angles = rotary_angles(torch.arange(x.shape[1]), size, config.rope_base, x.dtype)
        for block in self.blocks:
            x = block(x, angles, None)
        return self.norm(x) if self.norm else x, balance + shoal.aux_loss(self)[None]


def pp(model: GPT) -> Step:
    half = Half(model, rank := dist.get_rank())

    def loss(output: tuple[Tensor, Tensor], targets: Tensor) -> Tensor:
        return half.head(output[0], targets) / targets.numel() + output[1].sum()

    schedule = Schedule1F1B(PipelineStage(half, rank, 2, torch.device("cpu")), 4, loss)
    update = updater(half, dist.all_reduce)

    def step(tokens: Tensor, targets: Tensor) -> float:
        if rank:
            schedule.step(target=targets, return_outputs=False)
        else:
            schedule.step(tokens)
        return update()

    return step
