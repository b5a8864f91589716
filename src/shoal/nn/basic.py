"""torch's linear and norm layers, on the compiled kernels where those apply."""

from torch import Tensor, nn

from shoal.nn.frozen import MayBeQuantized
from shoal.ops import ClassShare, linear, linear_cross_entropy, rms_norm
from shoal.parallel import ScoresTargets


class Linear(nn.Linear, MayBeQuantized):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.matrix("weight"), self.bias)


class TokenHead(Linear, ScoresTargets):
    sums = True
    """Otherwise it gives each target's loss. It is no argument, as the split passes none on."""

    def forward(
        self, input: Tensor, targets: Tensor | None = None, share: ClassShare | None = None
    ) -> Tensor:
        """Logits (..., vocabulary); or for targets (...), their summed loss without the logits."""
        if targets is None:
            return super().forward(input)
        rows = input.flatten(0, -2)
        return linear_cross_entropy(
            rows, self.weight, targets.flatten(), self.bias, share, self.sums
        )


class RMSNorm(nn.RMSNorm):
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)
