"""What describes a layer of stacked expert MLPs, for every back end.

Shapes: E experts, H hidden, W expert width, U the up projection's outputs, R an adapter's rank.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from shoal.ops.frozen import Weight


class ExpertWeights(NamedTuple):
    """The stacks as they are stored; a matrix may be a transposed view.

    U is W, or 2 W if `up` holds the gate as well. Beside a separate gate, none is quantized.
    """

    up: Weight  # (E, U, H)
    down: Weight  # (E, H, W)
    gate: Tensor | None = None  # (E, W, H)
    up_bias: Tensor | None = None  # (E, U), and never beside a separate gate
    down_bias: Tensor | None = None  # (E, H)

    @property
    def is_gated(self) -> bool:
        return self.gate is not None or self.up.shape[1] != self.down.shape[2]


class Lora(NamedTuple):
    """Adapters: `up` acts as up + scale * up_b @ in_a, and so on. A gate shares `in_a`."""

    in_a: Tensor  # (E, R, H)
    up_b: Tensor  # (E, U, R)
    down_a: Tensor  # (E, R, W)
    down_b: Tensor  # (E, H, R)
    gate_b: Tensor | None = None  # (E, W, R)
    scale: float = 1.0


class Formula(NamedTuple):
    """The activations that kernels compute: f(x), or with a gate f(gate) * (up + shift).

    f(x) is x * sigmoid(x * (linear + cubic * x²)), or relu(x)² if it is `squared`. Its argument is
    first cut off above `gate_limit`, and `up` is kept within ±`up_limit`. The defaults are SwiGLU.
    """

    linear: float = 1.0
    cubic: float = 0.0
    gate_limit: float = math.inf
    up_limit: float = math.inf
    shift: float = 0.0
    squared: bool = False


class Activation(NamedTuple):
    formula: Formula | None = Formula()
    """None for an activation that only `function` can compute."""
    interleaved: bool = False
    """Whether a joined stack alternates gate and up. Otherwise the gate is its first half."""
    function: Callable[[Tensor], Tensor] | None = None
    """A model's own code, which the reference then runs on the up projection's outputs."""
    finish: Callable[[Tensor, Tensor], Tensor] | None = None
    """Changes the experts' output rows (N, H), given the expert of each. No kernel has this."""


SWIGLU = Activation()
_TANH_FORM = 2 * math.sqrt(2 / math.pi)
GELU = Activation(Formula(_TANH_FORM, 0.044715 * _TANH_FORM))
