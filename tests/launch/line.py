"""A recipe that starts quickly, and can be made to hang."""

import os
import time
from pathlib import Path

import torch
from torch import nn

import shoal


class Line(shoal.Recipe):
    """A rank hangs for as long as there is a file hang-RANK in the run folder.

    It then makes the file hanging. With greedy-RANK, it asks for more memory than there is.
    """

    def samples(self, paths):
        x = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))
        return x, x.sum(1, keepdim=True)

    def build_model(self):
        return nn.Linear(4, 1)

    def loss(self, output, targets):
        while Path(self.config.out, f"hang-{os.environ.get('RANK', 0)}").exists():
            Path(self.config.out, "hanging").touch()
            time.sleep(0.05)
        if Path(self.config.out, f"greedy-{os.environ.get('RANK', 0)}").exists():
            torch.empty(2**60, dtype=torch.uint8)
        return (output - targets).square().mean()
