"""The MoE step in transformers and in DeepSpeed, from Shoal's weights and on Shoal's batches."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shoal.devices.host import keep_freed_memory

Step = Callable[[], object]


def mixtral(folder: Path) -> Any:
    from transformers import MixtralForCausalLM, logging

    logging.disable_progress_bar()
    return MixtralForCausalLM.from_pretrained(folder, experts_implementation="grouped_mm").train()


def loss_of(model: Any, tokens: Tensor, targets: Tensor) -> Tensor:
    return model(tokens, labels=targets, shift_labels=targets, use_cache=False).loss


def transformers_step(
    folder: Path,
    tuned: bool = False,
    compiled: bool = False,
    device: str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Step:
    """`folder` has an export and batches.pt."""
    if tuned:
        keep_freed_memory()
    model, batches = mixtral(folder).to(device, dtype), iter(torch.load(folder / "batches.pt"))
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    forward = torch.compile(loss_of) if compiled else loss_of

    def step() -> float:
        tokens, targets, optimizer.param_groups[0]["lr"] = next(batches)
        optimizer.zero_grad()
        loss = forward(model, tokens.to(device), targets.to(device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return step


class _DeepSpeedBlock(nn.Module):
    def __init__(self, block: Any, config: Any) -> None:
        from deepspeed.moe.layer import MoE
        from transformers.models.llama.modeling_llama import LlamaMLP

        super().__init__()
        config.mlp_bias = False
        self.moe = MoE(
            config.hidden_size, LlamaMLP(config), config.num_local_experts, ep_size=2,
            k=config.num_experts_per_tok, capacity_factor=1.0, use_rts=False,
            top2_2nd_expert_sampling=False,
        )  # fmt: skip
        self.moe.deepspeed_moe.gate.wg.weight.data.copy_(block.gate.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.moe(x)[0]


def deepspeed_step(folder: Path) -> Step:
    """Mixtral with DeepSpeed's layer at its fastest: with capacity 1, dropping tokens."""
    keep_freed_memory()
    rank, store = int(os.environ["RANK"]), dist.FileStore(os.environ["SHOAL_STORE"], 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    import deepspeed

    deepspeed.init_distributed("gloo")
    model, batches = mixtral(folder), iter(torch.load(folder / "batches.pt"))
    for layer in model.model.layers:
        layer.mlp = _DeepSpeedBlock(layer.mlp, model.config)
        layer.mlp.moe.set_deepspeed_parallelism()
    # Its engine would add work of its own, so the rest of the step is plain torch.
    experts = [name for name, p in model.named_parameters() if not getattr(p, "allreduce", True)]
    model._ddp_params_and_buffers_to_ignore = experts
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)

    def step() -> float:
        tokens, targets, optimizer.param_groups[0]["lr"] = next(batches)
        optimizer.zero_grad()
        loss = loss_of(wrapped, tokens.chunk(2)[rank], targets.chunk(2)[rank])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return step
