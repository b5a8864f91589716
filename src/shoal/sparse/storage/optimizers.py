"""Optimizers that run inside a table. A row and its state change only when it has a gradient."""

from dataclasses import dataclass
from typing import ClassVar

from shoal.errors import ShoalError, _require_at_least
from shoal.sparse.storage import records


@dataclass(frozen=True)
class Optimizer:
    lr: float

    _RULE: ClassVar[int]
    # Whether the changes that several trainers make to the state add up.
    _ADDITIVE: ClassVar[bool] = True

    def __post_init__(self) -> None:
        _require_at_least(0, {name: v for name, v in vars(self).items() if name != "betas"})
        if getattr(self, "eps", None) == 0:
            raise ShoalError("eps is 0, so a zero gradient would give NaN; use one such as 1e-10.")

    def _first_state(self, dim: int) -> list[float]:
        return []

    def _settings(self) -> tuple[float, float, float]:
        """eps, and two numbers that are the rule's own."""
        return 0.0, 0.0, 0.0


@dataclass(frozen=True)
class SGD(Optimizer):
    """As `torch.optim.SGD` without momentum."""

    lr: float = 0.01

    _RULE: ClassVar = records.SGD


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """As `torch.optim.Adagrad`."""

    lr: float = 0.01
    eps: float = 1e-10
    initial_accumulator_value: float = 0.0

    _RULE: ClassVar = records.ADAGRAD

    def _first_state(self, dim: int) -> list[float]:
        return [self.initial_accumulator_value] * dim

    def _settings(self) -> tuple[float, float, float]:
        return self.eps, 0.0, 0.0


@dataclass(frozen=True)
class RowwiseAdagrad(Adagrad):
    """Adagrad with one accumulator for each row, which sums the gradients' mean squares."""

    _RULE: ClassVar = records.ROWWISE_ADAGRAD

    def _first_state(self, dim: int) -> list[float]:
        return [self.initial_accumulator_value]


@dataclass(frozen=True)
class WideAdagrad(Adagrad):
    """Adagrad, but for a row's last number, which is the id's weight in a logistic regression.

    That takes Newton's steps: its gradient over the curvature so far, which the gradients' squares
    estimate. So one pass comes near the regularised optimum, for rare and for common ids alike.
    The id's occurrences in a step damp that step, as all columns answer the same errors at once.
    """

    batch: int = 1
    """How many samples the loss is a mean of."""
    penalty: float = 2.0
    """The curvature that it starts with: as an L2 penalty, this keeps a rare id's weight small."""

    _RULE: ClassVar = records.WIDE_ADAGRAD

    def _settings(self) -> tuple[float, float, float]:
        return self.eps, self.batch, self.penalty


@dataclass(frozen=True)
class Adam(Optimizer):
    """As a `torch.optim.Adam` for each row: the bias correction counts the row's own updates."""

    lr: float = 0.001
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    _RULE: ClassVar = records.ADAM
    _ADDITIVE: ClassVar = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "betas", tuple(self.betas))
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise ShoalError(f"betas is {self.betas}; use two numbers from 0 to below 1.")

    def _first_state(self, dim: int) -> list[float]:
        return [0.0] * (2 * dim + 1)

    def _settings(self) -> tuple[float, float, float]:
        return self.eps, 1 - self.betas[0], 1 - self.betas[1]


OPTIMIZERS: dict[str, type[Optimizer]] = {
    "sgd": SGD,
    "adagrad": Adagrad,
    "rowwise_adagrad": RowwiseAdagrad,
    "wide_adagrad": WideAdagrad,
    "adam": Adam,
}
