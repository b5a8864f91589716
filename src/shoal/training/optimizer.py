"""The optimizer: its options, its learning-rate schedule, and its parameter groups."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import nn

from shoal.devices import device_of
from shoal.errors import ShoalError, _require_at_least
from shoal.optim import Muon, decay_groups
from shoal.parallel import mesh_of


@dataclass(frozen=True)
class OptimConfig:
    """Optimizer and learning rate schedule."""

    lr: float = 2e-3
    """The peak learning rate."""
    schedule: Literal["cosine", "linear", "wsd"] = "cosine"
    """The learning rate schedule after the warmup. wsd holds the peak, and then decays linearly."""
    warmup: int | None = None
    """The steps of linear warmup. By default a twentieth of the run, and at most 2000."""
    final_ratio: float = 0.1
    """The last step's learning rate, as a share of the peak."""
    decay_share: float = 0.2
    """The share of the run over which wsd decays."""
    embedding_ratio: float = 1.0
    """Embeddings learn at this multiple of the rate. Unless it is 1, they have no weight decay."""
    weight_decay: float = 0.1
    """The weight decay. Biases and norm weights have none."""
    beta1: float = 0.9
    """Adam's decay rate for the mean of the gradients."""
    beta2: float = 0.95
    """Adam's decay rate for the mean of their squares."""
    eps: float = 1e-8
    """Adam's epsilon."""
    clip: float = 1.0
    """Sets gradient clipping: the largest global gradient norm, or 0 for none."""
    name: Literal["adamw", "muon"] = "adamw"
    """The optimizer. muon orthogonalises the matrices' updates, at AdamW's scale, and leaves the
    other weights to AdamW."""
    momentum: float = 0.95
    """Muon's momentum."""

    def __post_init__(self) -> None:
        for name in ("lr", "warmup", "weight_decay", "eps", "clip", "embedding_ratio"):
            _require_at_least(0, {f"--optim.{name.replace('_', '-')}": getattr(self, name)})
        for name, value in (("final-ratio", self.final_ratio), ("decay-share", self.decay_share)):
            if not 0 <= value <= 1:
                raise ShoalError(f"--optim.{name} is {value}; use a share from 0 to 1.")
        for name in ("beta1", "beta2", "momentum"):
            if not 0 <= (value := getattr(self, name)) < 1:
                raise ShoalError(f"--optim.{name} is {value}; use a number from 0 to below 1.")

    def settled(self, steps: int) -> "OptimConfig":
        return replace(self, warmup=min(steps // 20, 2000)) if self.warmup is None else self

    def _decay_start(self, steps: int) -> int:
        held = steps - math.ceil(self.decay_share * steps) if self.schedule == "wsd" else 0
        return max(self.warmup or 0, held, 1)

    def learning_rate(self, step: int, steps: int) -> float:
        """Return the rate of `step`, counted from 1, in a run of `steps`."""
        start = self._decay_start(steps)
        if step <= start:
            return self.lr * min(1, step / (self.warmup or 1))
        done = (step - start) / (steps - start)
        left = (1 + math.cos(math.pi * done)) / 2 if self.schedule == "cosine" else 1 - done
        return self.lr * (self.final_ratio + (1 - self.final_ratio) * left)

    def describe(self, steps: int) -> str:
        final = self.learning_rate(steps, steps)
        return (
            f"{self.schedule} schedule: {self.warmup} warm-up steps to {self.lr:g}, decaying after "
            f"step {self._decay_start(steps)} to {final:g} at step {steps}"
        )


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
