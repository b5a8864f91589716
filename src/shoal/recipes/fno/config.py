"""The options of the fno recipe."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from shoal.errors import ShoalError, _require_at_least
from shoal.training import OptimConfig, TrainConfig


@dataclass(frozen=True)
class ModelConfig:
    """The model."""

    hidden: int = 32
    """The channels at each point."""
    layers: int = 4
    """The number of Fourier layers."""
    modes: int = 16
    """How many of the lowest frequencies get weights, along each dimension."""
    periodic: bool | None = None
    """Whether the domain wraps around. By default, only for the built-in Burgers' equation."""

    def __post_init__(self) -> None:
        sizes = ("hidden", "layers", "modes")
        _require_at_least(1, {f"--model.{name}": vars(self)[name] for name in sizes})


@dataclass(frozen=True)
class FNOConfig(TrainConfig):
    """Train a Fourier neural operator on .npz files with arrays x and y, or a built-in equation."""

    optim: OptimConfig = field(
        default_factory=lambda: OptimConfig(lr=5e-3, final_ratio=0.0, weight_decay=1e-4)
    )
    batch: int = 20
    val_share: float = 0.2
    val_limit: int = 200
    problem: Literal["burgers", "darcy"] = "burgers"
    """Without --data, the equation to solve for 1,200 samples: in one dimension, or in two."""
    grid: int | None = None
    """Points along each dimension of the built-in data: by default 256 (burgers) or 43 (darcy)."""
    model: ModelConfig = field(default_factory=ModelConfig)

    COMMON: ClassVar = (
        *("data", "out", "problem", "preset", "steps", "batch", "optim.lr", "model.hidden"),
        *("model.modes", "layout"),
    )
    SECTIONS: ClassVar = {"Data": ("grid",)}
    PRESETS: ClassVar = {
        "tiny": {"model": {"hidden": 16, "layers": 2, "modes": 8}},
        "small": {},
        "base": {"model": {"hidden": 64}, "optim": {"lr": 3e-3}},
    }
    INHERITED: ClassVar = ("model", "problem")
    FIXED: ClassVar = ("model",)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_at_least(3, {"--grid": self.grid})
        if self.encoding:
            raise ShoalError("fno reads no text; leave --encoding out.")
