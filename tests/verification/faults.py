"""Recipes for the tests of shoal verify: a sound one, and some with a planted fault."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shoal
from shoal.parallel.hooks import hooks_of


class Sound(shoal.Recipe):
    def samples(self, paths):
        x = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
        return torch.utils.data.TensorDataset(x, x.sin())

    def build_model(self):
        return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))

    def plan(self):
        return {"0": shoal.Columns(), "2": shoal.Rows()}

    def loss(self, output, targets):
        return F.mse_loss(output, targets)


class Scaled(Sound):
    def build_model(self):
        model = super().build_model()
        model[0].bias = None
        model[0].register_forward_hook(self.scale_the_gradient)
        return model

    def scale_the_gradient(self, _, __, out):
        if out.requires_grad and dist.is_initialized():
            out.register_hook(lambda grad: grad * dist.get_world_size())


class Unreduced(Sound):
    def build_model(self):
        model = super().build_model()
        model.register_forward_pre_hook(self.forget_to_reduce)
        return model

    def forget_to_reduce(self, model, _):
        for hooks in hooks_of(model):
            hooks.reduces = False


class PerRank(Sound):
    def initial_value(self, name, shape, index, dtype):
        seed = int(os.environ.get("RANK", 0)) if name == "2.weight" else 0
        return shoal.random.normal(seed, name, shape, index, dtype=dtype)


class Noisy(Sound):
    def build_model(self):
        return super().build_model().append(nn.Dropout(0.5))
