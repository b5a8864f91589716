"""Shoal's experts and dispatch, behind transformers' interface for experts."""

import copy
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shoal.distributed import Layout, Mesh
from shoal.nn.frozen import parameter_count
from shoal.nn.moe import GroupedExperts, require_even_split
from shoal.nn.transformers.activations import activation_of
from shoal.nn.transformers.parts import pretrained_parts
from shoal.ops import Activation, ExpertWeights
from shoal.parallel import MeshAware
from shoal.subclass import extend

NAME = "shoal"
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "top_k_experts")
_FLAGS = ("has_gate", "has_bias", "is_transposed", "_apply_gate")


class _ByExpert(MeshAware):
    """A layer whose own parameters have a row for each expert."""

    def _shard_dims(self, layout: Layout) -> Mapping[str, Mapping[str, int]]:
        for parameter in self.parameters(recurse=False):
            require_even_split(len(parameter), layout)
        return {name: {"ep": 0} for name, _ in self.named_parameters(recurse=False)}


class TransformersExperts(_ByExpert, GroupedExperts):
    """Mixed into the class of a model's experts, which keeps its `forward` and its names."""

    _found: Activation
    """What kernels need to know of the activation."""

    def _join(self, mesh: Mesh) -> None:
        self.ep_group = mesh.group("ep")

    def matrix_names(self) -> dict[str, str]:
        return {"up": "gate_up_proj" if self.has_gate else "up_proj", "down": "down_proj"}

    def _weights(self) -> ExpertWeights:
        names = self.matrix_names().values()
        up, down = (
            self.matrix(name).mT
            if self.is_transposed and name not in self.formats
            else self.matrix(name)
            for name in names
        )
        biases = (getattr(self, f"{name}_bias") if self.has_bias else None for name in names)
        return ExpertWeights(up, down, None, *biases)

    def _activation(self) -> Activation:
        own: Any = self
        finish = (
            own._apply_post_expert_norm if getattr(self, "has_post_expert_norm", False) else None
        )
        return Activation(self._found.formula, self._found.interleaved, _own_function(self), finish)


def _own_function(experts: Any) -> Callable[[Tensor], Tensor]:
    return experts._apply_gate if experts.has_gate else experts.act_fn


def _run(
    experts: TransformersExperts, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    wide = torch.promote_types(hidden_states.dtype, torch.float32)
    return experts._route(hidden_states, top_k_index, top_k_weights.to(wide))


def foreign_experts(model: nn.Module) -> dict[str, Any]:
    """Return the modules that use transformers' interface for experts, by name."""
    return {
        name: module
        for name, module in model.named_modules()
        if type(module).__module__.startswith("transformers.models.")
        and all(hasattr(module, flag) for flag in _FLAGS)
        and not isinstance(module, GroupedExperts)
    }


def adopt_experts(model: nn.Module) -> None:
    for experts in foreign_experts(model).values():
        from transformers.integrations import moe

        moe.ALL_EXPERTS_FUNCTIONS.register(NAME, _run)
        # An activation with tensors of its own may change, and has no values yet.
        act_fn = getattr(experts, "act_fn", None)
        experts._found = Activation(None)
        if not (isinstance(act_fn, nn.Module) and act_fn.state_dict()):
            found = activation_of(_own_function(experts), experts.has_gate)
            experts._found = found._replace(function=None)
        for child in experts.children():
            if next(child.parameters(), None) is not None:
                extend(child, _ByExpert)
        extend(experts, TransformersExperts)
        experts.config = copy.deepcopy(experts.config)  # Another model may have the same one.
        experts.config._experts_implementation = NAME


def share_experts(model: nn.Module) -> None:
    """Adopt them, or say that they cannot be."""
    adopt_experts(model)
    for part in pretrained_parts(model):
        has_experts = any("expert" in name for name, _ in part.named_parameters())
        if has_experts and not any(isinstance(module, GroupedExperts) for module in part.modules()):
            logging.getLogger("shoal").warning(
                f"Every process keeps all the experts of {type(part).__name__}, which does not use "
                "transformers' interface for experts; fsdp would shard them."
            )


def idle_parameters(model: nn.Module) -> int:
    """Count the parameters of transformers' experts that one token does not use."""
    idle = 0
    for experts in (
        module for module in model.modules() if isinstance(module, TransformersExperts)
    ):
        count, config = len(experts.get_parameter("down_proj")), experts.config
        used = next(filter(None, (getattr(config, name, None) for name in _TOP_K)), count)
        idle += parameter_count(experts) // count * max(0, count - used)
    return idle
