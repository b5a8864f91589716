"""The optimizer that the options name."""

from typing import Any

import torch
from torch import nn

from shoal.devices import device_of
from shoal.optim import Muon, decay_groups
from shoal.parallel import mesh_of
from shoal.training.schedule import OptimConfig


def usual_optimizer(model: nn.Module, config: OptimConfig) -> torch.optim.Optimizer:
    saved = model.state_dict(keep_vars=True)
    named = {p: name for name, p in model.named_parameters() if p.requires_grad or name in saved}
    embeddings = (m.weight for m in model.modules() if isinstance(m, nn.Embedding))
    apart = dict.fromkeys(p for p in embeddings if p in named and config.embedding_ratio != 1)
    groups = decay_groups({name: p for p, name in named.items() if p not in apart})
    if apart:
        groups.append({"params": list(apart), "weight_decay": 0.0, "ratio": config.embedding_ratio})
    settings: dict[str, Any] = {"lr": config.lr, "betas": (config.beta1, config.beta2)}
    settings |= {"eps": config.eps, "weight_decay": config.weight_decay}
    if config.name == "muon":
        return Muon(model, momentum=config.momentum, groups=groups, **settings)
    mesh = mesh_of(model)
    return device_of(mesh.device if mesh else torch.device("cpu")).adamw(groups, **settings)
