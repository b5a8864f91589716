"""Distributed training of sparse models, where the layout is not a hyperparameter.

Names load on first use, so importing the package neither imports torch nor changes the process.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

__all__ = [
    "ClickPredictor",
    "Columns",
    "Device",
    "ExpertLoad",
    "Group",
    "Mesh",
    "MoE",
    "PeerError",
    "Recipe",
    "Rows",
    "ShoalError",
    "Stage",
    "TrainConfig",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "aux_loss",
    "broadcast",
    "clip_grad_norm_",
    "expert_load",
    "fft",
    "forward_backward",
    "full_state_dict",
    "init",
    "load",
    "no_sync",
    "parallelize",
    "random",
    "reduce_scatter",
    "reshard",
    "save",
    "shard",
    "sparse",
    "verify",
]

if TYPE_CHECKING:
    from shoal import fft, random, sparse
    from shoal.checkpoint._load import load
    from shoal.checkpoint._save import save
    from shoal.devices._device import Device
    from shoal.errors import PeerError, ShoalError
    from shoal.moe._layer import MoE
    from shoal.moe._load import ExpertLoad, expert_load
    from shoal.parallel._clip import clip_grad_norm_
    from shoal.parallel._collectives import (
        all_gather,
        all_reduce,
        all_to_all,
        broadcast,
        reduce_scatter,
    )
    from shoal.parallel._dtensors import reshard, shard
    from shoal.parallel._gradients import no_sync
    from shoal.parallel._group import Group
    from shoal.parallel._mesh import Mesh, init
    from shoal.parallel._modules import aux_loss
    from shoal.parallel._parallelize import parallelize
    from shoal.parallel._placement import full_state_dict
    from shoal.parallel._plan import Columns, Rows, Stage
    from shoal.parallel._step import forward_backward
    from shoal.recipes.ctr._predictor import ClickPredictor
    from shoal.training._config import TrainConfig
    from shoal.training._recipe import Recipe
    from shoal.verification._function import verify

_HOMES = {
    "ClickPredictor": "recipes.ctr._predictor",
    "Columns": "parallel._plan",
    "Device": "devices._device",
    "ExpertLoad": "moe._load",
    "Group": "parallel._group",
    "Mesh": "parallel._mesh",
    "MoE": "moe._layer",
    "PeerError": "errors",
    "Recipe": "training._recipe",
    "Rows": "parallel._plan",
    "ShoalError": "errors",
    "Stage": "parallel._plan",
    "TrainConfig": "training._config",
    "all_gather": "parallel._collectives",
    "all_reduce": "parallel._collectives",
    "all_to_all": "parallel._collectives",
    "aux_loss": "parallel._modules",
    "broadcast": "parallel._collectives",
    "clip_grad_norm_": "parallel._clip",
    "expert_load": "moe._load",
    "forward_backward": "parallel._step",
    "full_state_dict": "parallel._placement",
    "init": "parallel._mesh",
    "load": "checkpoint._load",
    "no_sync": "parallel._gradients",
    "parallelize": "parallel._parallelize",
    "reduce_scatter": "parallel._collectives",
    "reshard": "parallel._dtensors",
    "save": "checkpoint._save",
    "shard": "parallel._dtensors",
    "verify": "verification._function",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        value = getattr(importlib.import_module(f"shoal.{_HOMES[name]}"), name)
    elif name in __all__:
        value = importlib.import_module(f"shoal.{name}")
    else:
        raise AttributeError(f"module 'shoal' has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return list(__all__)
