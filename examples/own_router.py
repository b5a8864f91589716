"""A router of one's own: cosine scores with a learned temperature, and a load-balancing loss.

shoal train examples/own_router.py:Cosine --preset tiny --layout ep=2
shoal verify examples/own_router.py:Cosine --preset tiny --layout ep=2,cp=2
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import shoal


class CosineRouter(shoal.Router):
    def __init__(self, top_k: int) -> None:
        super().__init__()
        self.top_k, self.log_scale = top_k, nn.Parameter(torch.full([1], 2.0))

    def scores(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.linear(F.normalize(x, dim=-1), F.normalize(weight)) * self.log_scale.exp()

    def choose(self, scores: Tensor, real: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        shares = scores.softmax(2) * real[..., None]
        weights, experts = shares.topk(self.top_k)
        means = shares.sum(1) / real.sum(1, keepdim=True).clamp(min=1)
        return experts, weights, 0.01 * scores.shape[2] * means.square().sum(1)


class Cosine(shoal.recipes.gpt.GPTRecipe):
    def build_router(self) -> shoal.Router:
        return CosineRouter(self.config.model.top_k)

    def step_metrics(self, model: nn.Module, step: int) -> dict:
        scale = shoal.whole(model.blocks[0].mlp.router.own.log_scale).exp().item()
        return {**super().step_metrics(model, step), "router_scale": scale}
