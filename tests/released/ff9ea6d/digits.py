"""A recipe of one's own: squeeze-and-excitation blocks with batch norm, on scikit-learn's digits.

shoal train examples/digits.py:Digits --steps 200 --batch 64 --layout dp=2,pp=2
shoal verify examples/digits.py:Digits --layout fsdp=2,tp=2
"""

import os
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import shoal


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(channels)
        self.squeeze = nn.Linear(channels, channels // 4)
        self.excite = nn.Linear(channels // 4, channels)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(self.conv(x))
        gates = self.excite(self.squeeze(y.mean((2, 3))).relu()).sigmoid()
        return (x + y * gates[:, :, None, None]).relu()


class Digits(shoal.Recipe):
    def samples(self, paths: Sequence[str]) -> tuple[Tensor, Tensor]:
        digits = load_digits()
        return torch.tensor(digits.images)[:, None] / 16, torch.tensor(digits.target)

    def build_model(self) -> nn.Module:
        # Ranks may start from different seeds: all of them take rank 0's weights.
        torch.manual_seed(self.config.seed + int(os.environ.get("RANK", 0)))
        stem = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16))
        blocks = nn.Sequential(*(Block(16) for _ in range(4)))
        return nn.Sequential(stem, blocks, nn.Flatten(), nn.BatchNorm1d(1024), nn.Linear(1024, 10))

    def plan(self) -> dict:
        gates = {"1.*.squeeze": shoal.Columns(), "1.*.excite": shoal.Rows()}
        return {"1.*": shoal.Stage(), "1.*.conv": shoal.Columns(gather=True), **gates}

    def loss(self, output: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(output, targets)

    def observe(self, output: Tensor, targets: Tensor) -> Tensor:
        return (output.argmax(1) == targets)[:, None]

    def scores(self, observations: Tensor) -> dict:
        return {"accuracy": float(observations.mean())}
