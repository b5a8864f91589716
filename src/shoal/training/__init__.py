"""The recipe interface and the one loop that trains every recipe."""

from shoal.training.checkpoints import damage_in
from shoal.training.config import (
    PrecisionName,
    TrainConfig,
    data_path,
    full_path,
    path_or_hub_name,
)
from shoal.training.evaluation import evaluate, in_eval_mode
from shoal.training.footprint import sample_lengths, surely_fits
from shoal.training.loop import train
from shoal.training.model import (
    built_model,
    constructed,
    placed_model,
    require_fit,
    require_layout,
    split_of,
    weight_dtype,
    with_precision,
)
from shoal.training.optimizer import OptimConfig
from shoal.training.options import checked, dotted, overlaid, to_table, updated
from shoal.training.progress import conclude, describe_length
from shoal.training.recipe import Exporting, Recipe, Sampling, short_name
from shoal.training.run_folder import RunFolder, read_options
from shoal.training.run_spec import (
    RunSpec,
    inherited_config,
    saved_config,
    specify_run,
)
from shoal.training.splits import samples_of, split_samples
from shoal.training.trainer import Trainer

__all__: list[str] = []
