"""AdamW, in the flavour that suits the device."""

from typing import Any

import torch
from torch import nn

from shoal.devices import Device
from shoal.training._schedule import OptimConfig


def build_optimizer(model: nn.Module, config: OptimConfig, device: Device) -> torch.optim.Optimizer:
    decayed: list[nn.Parameter] = []
    spared: list[nn.Parameter] = []
    saved = model.state_dict(keep_vars=True)
    named = {p: name for name, p in model.named_parameters() if p.requires_grad or name in saved}
    embeddings = (m.weight for m in model.modules() if isinstance(m, nn.Embedding))
    apart = dict.fromkeys(p for p in embeddings if p in named and config.embedding_ratio != 1)
    for name, parameter in ((n, p) for p, n in named.items() if p not in apart):
        # Stacked experts' biases have two dimensions, so the name decides too.
        (spared if parameter.dim() < 2 or name.endswith("bias") else decayed).append(parameter)
    groups: list[dict[str, Any]] = [{"params": decayed}, {"params": spared, "weight_decay": 0.0}]
    if apart:
        groups.append({"params": list(apart), "weight_decay": 0.0, "ratio": config.embedding_ratio})
    return device.adamw(
        groups,
        lr=config.lr,
        betas=(config.beta1, config.beta2),
        eps=config.eps,
        weight_decay=config.weight_decay,
    )
