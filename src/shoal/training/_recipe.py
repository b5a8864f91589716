"""What a recipe supplies. The trainer owns everything else."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from shoal.data._samples import Samples
from shoal.errors import ShoalError
from shoal.parallel._layout import Layout
from shoal.parallel._mesh import Mesh
from shoal.training._config import TrainConfig

Config = TypeVar("Config", bound=TrainConfig)


@dataclass(frozen=True)
class Sampling:
    """How `generate` picks tokens."""

    max_tokens: int
    temperature: float
    top_k: int
    seed: int


class Recipe(ABC, Generic[Config]):
    name: ClassVar[str]
    config_type: ClassVar[type[TrainConfig]]

    def __init__(self, config: Config, assets: Path | None) -> None:
        """`assets` is a folder that `save_assets` filled, unless the run is a wholly new one."""
        self.config, self.assets = config, assets

    @classmethod
    def pretrained_config(cls, source: str) -> TrainConfig:
        """The options that describe a Hugging Face model, whose weights `initial_value` gives."""
        raise ShoalError(f"{source} is not a run folder; give the --out folder of shoal train.")

    def check(self, layout: Layout) -> None:
        """Refuse options that do not go together or do not suit `layout`, before data is read."""

    def prepare(self) -> None:
        """Learn what the model needs from the data, and settle the open options in `config`."""

    def save_assets(self, folder: Path) -> None:
        """Keep what `prepare` learned, such as a tokenizer."""

    def connect(self, mesh: Mesh) -> AbstractContextManager[Any]:
        """Hold whatever the model needs outside this process, such as servers, while it trains."""
        return nullcontext()

    @abstractmethod
    def samples(self, paths: Sequence[str]) -> Samples:
        """The samples in `paths`, or the built-in ones if there are none."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """The single-device model. It is called on the meta device."""

    @abstractmethod
    def initial_value(
        self, name: str, shape: torch.Size, index: tuple[slice, ...], dtype: torch.dtype
    ) -> Tensor | float:
        """The part `[index]` of a parameter or buffer, as a function of the seed and the name."""

    @abstractmethod
    def loss(self, output: Any, targets: Any) -> Mapping[str, Tensor]:
        """Named sums over the micro-batch. The loss is the total of their means."""

    @abstractmethod
    def counts(self, targets: Any) -> Mapping[str, float]:
        """How many terms each named sum has."""

    def observe(self, output: Any, targets: Any) -> Tensor | None:
        """Rows of a few numbers, which an evaluation gathers from all ranks for `scores`."""
        return None

    def scores(self, observations: Tensor) -> dict[str, float | None]:
        """An evaluation's metrics other than the loss, from float64 rows in any order."""
        return {}

    def step_metrics(self, model: nn.Module, step: int) -> dict[str, Any]:
        """The recipe's own entries in a step's line of metrics. Every rank calls it."""
        return {}

    def throughput(self) -> tuple[str, int]:
        """What speed is counted in, and how many of those make a sample."""
        return "samples", 1

    def summary(self, metrics: Mapping[str, Any]) -> list[str]:
        """Lines about a step for the progress display; a plain log shows only the first."""
        return []

    def generate(self, model: nn.Module, prompt: str, sampling: Sampling) -> str:
        raise ShoalError(f"a {self.name} run cannot generate text; try shoal eval.")

    def predict(
        self, model: nn.Module, paths: Sequence[str], out: Path, keep: Sequence[str]
    ) -> None:
        """Write the model's output for each sample in `paths`, with the columns in `keep`."""
        raise ShoalError(f"a {self.name} run cannot score rows; try shoal generate or shoal eval.")

    def export(self, model: nn.Module, folder: Path) -> str:
        """Write the model for use elsewhere, and say how to load it."""
        raise ShoalError(f"a {self.name} run has no export; read its checkpoint with shoal.load.")
