"""What differs between pretraining, classifying and tagging."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from shoal.data import Samples
from shoal.errors import ShoalError
from shoal.recipes.ernie.config import ErnieConfig
from shoal.recipes.ernie.wordpiece import WordPieces
from shoal.training import Sampling


class Task(ABC):
    """What a run of ernie learns. Its methods are those of `Recipe`."""

    architecture: str
    """The class of transformers that it is exported as."""

    def __init__(self, config: ErnieConfig, tokenizer: WordPieces) -> None:
        self.config, self.tokenizer = config, tokenizer

    @property
    def names(self) -> list[str]:
        """Return the names of the head's outputs, if they are the user's."""
        return []

    @abstractmethod
    def unused(self) -> set[str]:
        """Return the heads that the training data will leave untouched."""

    @abstractmethod
    def samples(self, paths: Sequence[str]) -> Samples: ...

    @abstractmethod
    def build_model(self, vocab_size: int) -> nn.Module: ...

    @abstractmethod
    def loss(self, output: Any, targets: Mapping[str, Tensor]) -> dict[str, Tensor]: ...

    @abstractmethod
    def counts(self, targets: Mapping[str, Tensor]) -> dict[str, float]: ...

    @abstractmethod
    def observe(self, output: Any, targets: Mapping[str, Tensor]) -> Tensor: ...

    @abstractmethod
    def scores(self, observations: Tensor) -> dict[str, float | None]: ...

    def save_assets(self, folder: Path) -> None:
        self.tokenizer.save(folder)

    def describe_data(self) -> Iterable[str]:
        return ()

    def figures(self, samples: Any, observations: Any) -> dict[str, Any]:
        return {}

    def summary(self, metrics: Mapping[str, Any]) -> list[str]:
        return []

    def generate(self, model: Any, prompt: str, sampling: Sampling) -> str:
        raise ShoalError(f"a run of --task {self.config.task} fills no masks; try shoal predict.")

    def predict(self, model: Any, paths: Sequence[str], out: Path, keep: Sequence[str]) -> None:
        raise ShoalError(
            "a run of ernie that has only been pretrained cannot score rows; train from it with "
            "--task classify or tag."
        )
