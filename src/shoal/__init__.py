"""Distributed training of sparse models, where the layout is not a hyperparameter.

Names load on first use, so importing the package neither imports torch nor changes the process.
"""

from typing import TYPE_CHECKING

from shoal.lazy import on_first_use

__version__ = "0.2.0"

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
    "Recommender",
    "Router",
    "Rows",
    "Run",
    "ShoalError",
    "Stage",
    "TrainConfig",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "aux_loss",
    "broadcast",
    "clip_grad_norm_",
    "distribute",
    "expert_load",
    "fft",
    "forward_backward",
    "full_state_dict",
    "init",
    "load",
    "no_sync",
    "open_run",
    "optim",
    "random",
    "recipes",
    "reduce_scatter",
    "reshard",
    "save",
    "shard",
    "sparse",
    "train",
    "verify",
    "whole",
]

if TYPE_CHECKING:
    from shoal import fft, optim, random, recipes, sparse
    from shoal.api import Run, open_run, train
    from shoal.checkpoint import load, save
    from shoal.devices import Device
    from shoal.distributed import (
        Group,
        Mesh,
        all_gather,
        all_reduce,
        all_to_all,
        broadcast,
        init,
        reduce_scatter,
        reshard,
        shard,
        whole,
    )
    from shoal.errors import PeerError, ShoalError
    from shoal.nn.moe import ExpertLoad, MoE, Router, expert_load
    from shoal.parallel import (
        Columns,
        Rows,
        Stage,
        aux_loss,
        clip_grad_norm_,
        forward_backward,
        full_state_dict,
        no_sync,
    )
    from shoal.recipes.ctr import ClickPredictor
    from shoal.recipes.rec import Recommender
    from shoal.splitting import distribute
    from shoal.training import Recipe, TrainConfig
    from shoal.verification import verify

_HOMES = {
    "ClickPredictor": "recipes.ctr",
    "Columns": "parallel",
    "Device": "devices",
    "ExpertLoad": "nn.moe",
    "Group": "distributed",
    "Mesh": "distributed",
    "MoE": "nn.moe",
    "PeerError": "errors",
    "Recipe": "training",
    "Recommender": "recipes.rec",
    "Router": "nn.moe",
    "Rows": "parallel",
    "Run": "api",
    "ShoalError": "errors",
    "Stage": "parallel",
    "TrainConfig": "training",
    "all_gather": "distributed",
    "all_reduce": "distributed",
    "all_to_all": "distributed",
    "aux_loss": "parallel",
    "broadcast": "distributed",
    "clip_grad_norm_": "parallel",
    "distribute": "splitting",
    "expert_load": "nn.moe",
    "forward_backward": "parallel",
    "full_state_dict": "parallel",
    "init": "distributed",
    "load": "checkpoint",
    "no_sync": "parallel",
    "open_run": "api",
    "reduce_scatter": "distributed",
    "reshard": "distributed",
    "save": "checkpoint",
    "shard": "distributed",
    "train": "api",
    "verify": "verification",
    "whole": "distributed",
}


__getattr__ = on_first_use(__name__, dict.fromkeys(__all__, "") | _HOMES)


def __dir__() -> list[str]:
    return list(__all__)
