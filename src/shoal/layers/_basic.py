"""torch's linear and norm layers, on the compiled kernels where those apply."""

from torch import Tensor, nn

from shoal.kernels._linear import linear
from shoal.kernels._rms_norm import rms_norm


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class RMSNorm(nn.RMSNorm):
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)
