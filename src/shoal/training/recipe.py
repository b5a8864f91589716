"""What a recipe supplies. The trainer owns everything else."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from shoal.batches import count_targets
from shoal.checkpoint import SavedWeights
from shoal.data import Indices, Samples, replacing_model, write_weights
from shoal.distributed import Layout, Mesh
from shoal.errors import ShoalError
from shoal.generation import Sampling
from shoal.parallel import SplitPlan
from shoal.training.config import TrainConfig
from shoal.training.optimizer import usual_optimizer
from shoal.training.run_folder import RunFolder

Config = TypeVar("Config", bound=TrainConfig)


@dataclass(frozen=True)
class Exporting:
    """How `export` writes a model. By default, as its recipe does."""

    dtype: torch.dtype | None = None
    adapter: bool = False
    since: Path | None = None


class Recipe(ABC, Generic[Config]):
    """A task for `shoal train FILE.py:NAME`. It needs `samples`, `build_model` and `loss`.

    Every other method has a default. The built-in recipes use these hooks and no others.
    """

    config_type: ClassVar[type[TrainConfig]] = TrainConfig
    """A frozen dataclass whose fields become the command's options."""
    recipe_name: ClassVar[str]
    init_checkpoint: Path | None = None
    """For a new run, the checkpoint of the run that --init-from names."""
    is_only_traced = False
    """Then the run will only be traced, and a published model's weights are not fetched."""
    prepares_only_to_train = False
    """Whether commands that open a run may skip `prepare`. It counts in the class defining that."""
    exports_deltas = False
    best_metric, higher_is_better = "val_loss", False
    """What --keep-best and --patience go by."""
    usual_eval_every = 250
    """Steps between evaluations without --eval-every, unless that leaves a run fewer than four."""
    updates_per_step = 1
    """How often a step updates the weights on its batch. `complete_batch` runs before each."""
    supports_half_weights = False
    """Whether its model is known to work with its matmuls' weights and its stream in bf16."""

    def __init__(self, config: Config, assets: Path | None) -> None:
        """Keep the config.

        `assets` is a folder that `save_assets` filled, unless the run is a wholly new one.
        """
        self.config, self.assets = config, assets

    def _slow_kernels(self) -> list[str]:
        """Name the operations of its model that are worth compiling while it reads its data."""
        return []

    def prepare(self) -> None:
        """Learn what the model needs from the data, or from `assets`."""

    def save_assets(self, folder: Path) -> None:
        """Keep what `prepare` learned, such as a tokenizer."""

    @abstractmethod
    def samples(self, paths: Sequence[str]) -> Any:
        """Return the samples in `paths`, or the built-in ones if there are none.

        Return (inputs, targets) with the samples first, or a torch Dataset of such pairs.
        """

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Return the single-device model. Torch's generator has just been seeded with --seed."""

    def initial_value(
        self, name: str, shape: torch.Size, index: tuple[slice, ...], dtype: torch.dtype
    ) -> Tensor | float:
        """Return the part `[index]` of a parameter or buffer, as a function of the seed and the
        name.

        Define it to have the model built on the meta device, so that no process holds all of it.
        """
        raise NotImplementedError

    def plan(self) -> SplitPlan:
        """Return how `tp` and `pp` split the model."""
        return {}

    @abstractmethod
    def loss(self, output: Any, targets: Any) -> Tensor | Mapping[str, Tensor]:
        """Return the mean over the micro-batch's targets; or named sums, whose means
        then add up.
        """

    def counts(self, targets: Any) -> float | Mapping[str, float]:
        """Return how many terms that mean has, or each sum.

        By default the class labels, or samples.
        """
        return count_targets(targets)

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """Make the split model's optimizer. Each group's rate is its peak in the schedule."""
        return usual_optimizer(model, self.config.optim)

    def scheduled_rate(self, step: int, steps: int) -> float:
        """Return the learning rate of `step`, counted from 1, for a group that peaks at
        --optim.lr.
        """
        return self.config.optim.learning_rate(step, steps)

    def step_metrics(self, model: nn.Module, step: int) -> dict[str, Any]:
        """Return further entries in a step's line of metrics.

        Every rank calls it, after the update.
        """
        return {}

    def observe(self, output: Any, targets: Any) -> Tensor | None:
        """Return rows of a few numbers, which an evaluation gathers from all ranks for `scores`."""
        return None

    def scores(self, observations: Tensor) -> dict[str, float | None]:
        """Return an evaluation's metrics other than the loss, from float64 rows in any order."""
        return {}

    def has_loss_on(self, samples: Samples) -> bool:
        """Return whether an evaluation takes the loss on these samples."""
        return True

    def task_scores(
        self, model: nn.Module, samples: Samples, paths: Sequence[str]
    ) -> dict[str, Any]:
        """Return an evaluation's `val_` metrics that take more than a forward pass.

        `paths` has the samples, unless they were held out of --data. Every rank calls it.
        """
        return {}

    @classmethod
    def pretrained_config(cls, source: str) -> TrainConfig:
        """Return the options that describe a Hugging Face model, whose weights `initial_value`
        gives.
        """
        raise ShoalError(f"{source} is not a run folder; give the --out folder of shoal train.")

    @classmethod
    def frozen(cls, source: str, **changes: Any) -> Self:
        """Make the recipe of a model that is only run, whose weights `initial_value` gives."""
        raise ShoalError(f"{source} is not a run folder; give the --out folder of shoal train.")

    def converts_checkpoint(self, checkpoint: Path) -> bool:
        """Say whether `initial_value` will take the weights from --init-from's, which
        do not fit.
        """
        return False

    def keep_base(self, run: RunFolder) -> None:
        """Put into the run what it will go on needing of the model that it began with."""

    def adapt_model(self, model: nn.Module) -> None:
        """Change the built model, now that it is in training mode and in the run's precision."""

    def begin_step(self, model: nn.Module, step: int, steps: int) -> None:
        """Set whatever follows the schedule besides the optimizer's rate."""

    def complete_batch(self, model: nn.Module, batch: tuple[Any, Any]) -> tuple[Any, Any]:
        """Return the batch, with whatever passes of the model add to it first.

        Every rank calls it.
        """
        return batch

    def sample_lengths(self, inputs: Any) -> Tensor | None:
        """Return the real tokens of a batch's samples, if padding costs nothing."""
        return None

    def frozen_models(self, model: nn.Module) -> list[nn.Module]:
        """Return meta models like those that the run holds beside `model`, such as a teacher."""
        return []

    def describe_data(self) -> Iterable[str]:
        """Return lines to show before training."""
        return ()

    def mixture_weights(self) -> Sequence[float]:
        """Return each path's share of the samples, for a recipe whose batches can be joined."""
        return ()

    def latest_samples(self, samples: Samples, count: int) -> Indices | None:
        """Return the places of the latest samples, the oldest first, if they have times."""
        return None

    def own_splits(self) -> tuple[Samples, Samples, Samples | None] | None:
        """Return what to train, validate and test on, if parts of samples are held out."""
        return None

    def report_figures(
        self, model: nn.Module, samples: Samples, observations: Tensor | None
    ) -> dict[str, Any]:
        """Return what the report is to draw of an evaluation. Every rank calls it."""
        return {}

    def review_data(self, model: nn.Module, samples: Samples) -> None:
        """Say what `shoal eval` should notice about its data."""

    def check_options(self, layout: Layout) -> None:
        """Refuse options that do not go together or do not suit `layout`, before data is read."""

    def connect_servers(self, mesh: Mesh) -> AbstractContextManager[Any]:
        """Hold whatever the model needs outside this process, such as servers, while it trains."""
        return nullcontext()

    def release_servers(self) -> None:
        """Free what an attempt that crashed after its last checkpoint has left there."""

    def throughput_unit(self) -> tuple[str, int]:
        """Return what speed is counted in, and how many of those make a sample."""
        return "samples", 1

    def progress_lines(self, metrics: Mapping[str, Any]) -> list[str]:
        """Return lines about a step for the progress display; a plain log shows only the first."""
        return []

    def generate_text(self, model: nn.Module, prompt: str, sampling: Sampling) -> Iterable[str]:
        """Give the text that `shoal generate` prints, whole or in pieces as they come."""
        raise ShoalError(f"a run of {self.recipe_name} cannot generate text; try shoal eval.")

    def predict_rows(
        self, model: nn.Module, paths: Sequence[str], out: Path, keep: Sequence[str]
    ) -> None:
        """Write the model's output for each sample in `paths`, with the columns in `keep`."""
        raise ShoalError(f"a run of {self.recipe_name} cannot score rows; try shoal eval.")

    def export_embeddings(self, model: nn.Module, column: str, out: Path) -> str:
        """Write a column's ids and vectors, and say how to use them."""
        raise ShoalError("--embeddings is for runs of ctr and rec; leave it out.")

    def export_model(self, weights: SavedWeights, folder: Path, how: Exporting) -> str:
        if how.adapter or how.dtype:
            option, name = "--adapter" if how.adapter else "--dtype", short_name(self.recipe_name)
            raise ShoalError(f"{option} is for runs of gpt and lm, not of {name}; leave it out.")
        return self.write_export(weights, folder)

    def write_export(self, weights: Mapping[str, Tensor], folder: Path) -> str:
        """Write the model for use elsewhere, and say how to load it."""
        paired = []

        def storable(name: str) -> tuple[str, Tensor]:
            if (tensor := weights[name]).dtype != torch.complex128:
                return name, tensor
            paired.append(name)
            return name, torch.view_as_real(tensor)

        with replacing_model(folder) as staging:
            write_weights(map(storable, weights), staging)
        caveat = "; the format has no complex128, so apply torch.view_as_complex to "
        advice = "its safetensors files have the model's own names"
        return advice + caveat + ", ".join(paired) if paired else advice


def short_name(name: str) -> str:
    """Return a recipe's name, less the file that it is in."""
    return name.rpartition(":")[2]
