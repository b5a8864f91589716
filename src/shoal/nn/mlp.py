"""The dense feed-forward layer."""

import torch.nn.functional as F
from torch import Tensor, nn

from shoal.nn.basic import Linear


class MLP(nn.Module):
    """SwiGLU without biases if `gated`, else GELU with them."""

    sums_side_inputs = True

    def __init__(self, hidden: int, width: int, gated: bool) -> None:
        super().__init__()
        self.gate = Linear(hidden, width, bias=False) if gated else None
        self.up = Linear(hidden, width, bias=not gated)
        self.down = Linear(width, hidden, bias=not gated)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(F.gelu(self.up(x), approximate="tanh"))
        return self.down(F.silu(self.gate(x)) * self.up(x))
