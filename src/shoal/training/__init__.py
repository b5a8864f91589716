"""The recipe interface and the one loop that trains every recipe."""

from shoal.training._checkpoints import damage_in
from shoal.training._config import (
    DecodingConfig,
    PrecisionName,
    TrainConfig,
    full_path,
    path_or_hub_name,
)
from shoal.training._evaluate import evaluate, in_eval_mode
from shoal.training._footprint import sample_lengths, surely_fits
from shoal.training._loop import train
from shoal.training._model import (
    built_model,
    constructed,
    placed_model,
    require_fit,
    require_layout,
    split_of,
    weight_dtype,
)
from shoal.training._options import to_table, updated
from shoal.training._progress import conclude, describe_length
from shoal.training._recipe import Exporting, Recipe, Sampling, short_name
from shoal.training._run_folder import RunFolder, read_options
from shoal.training._run_spec import (
    RunSpec,
    inherited_config,
    saved_config,
    specify_run,
)
from shoal.training._schedule import OptimConfig
from shoal.training._splits import samples_of, split_samples
from shoal.training._trainer import Trainer

__all__: list[str] = []
