"""Expert MLPs, stacked on dimension 0."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.devices import matmul_dtype
from shoal.distributed import Group, Layout, Mesh, chunk
from shoal.errors import ShoalError, _one_of
from shoal.nn.frozen import MayBeQuantized
from shoal.nn.lora import Adapter, factors_of
from shoal.nn.moe.dispatch import dispatch_and_combine
from shoal.ops import (
    GELU,
    SWIGLU,
    Activation,
    ExpertWeights,
    Lora,
    Routed,
    Weight,
    as_frozen,
    gradient_sum_of,
    grouped_experts,
    rounded,
    uses_bf16_matmul,
)
from shoal.parallel import MeshAware, RecomputesAlone, RunsInHalf, recomputed

ActivationName = Literal["swiglu", "gelu"]


def require_even_split(experts: int, layout: Layout) -> None:
    if experts % layout.ep:
        sizes = [size for size in range(2, experts + 1) if experts % size == 0] or [1]
        raise ShoalError(
            f"--layout ep={layout.ep} cannot split {experts} experts; use ep={_one_of(sizes)}."
        )


class GroupedExperts(MeshAware, RecomputesAlone, RunsInHalf, MayBeQuantized):
    """Runs stacked MLPs, whatever their parameters are called. `ep_group` holds the others."""

    ep_group = Group((0,), 0)
    is_transposed = False
    """Whether the matrices are stored as (experts, inputs, outputs)."""

    def matrix_names(self) -> dict[str, str]:
        """Return the parameters that hold up, down and any gate."""
        return {name: name for name in ("up", "down", "gate") if getattr(self, name) is not None}

    def _weights(self) -> ExpertWeights:
        raise NotImplementedError

    def _activation(self) -> Activation:
        raise NotImplementedError

    def adapt(self, rank: int, scale: float, slot: str = "lora") -> None:
        """Give each expert an adapter. Its gate and up projections share one A, as if joined."""
        stacks, dims = self._weights(), self._shard_dims(Layout())
        (count, width, hidden), inner = stacks.up.shape, stacks.down.shape[2]
        shapes = {"in_a": (rank, hidden), "up_b": (width, rank), "down_a": (rank, inner)}
        shapes["down_b"] = hidden, rank
        if stacks.gate is not None:
            shapes["gate_b"] = width, rank
        axes = {axis for each in dims.values() for axis in each}
        along = {"up_b": 1, "gate_b": 1, "down_a": 2} if "tp" in axes else {}
        splits = {name: {"ep": 0} if "ep" in axes else {} for name in shapes}
        for name in along.keys() & shapes:
            splits[name]["tp"] = along[name]
        whole = {name: (count, *shape) for name, shape in shapes.items()}
        like = getattr(self, self.matrix_names()["up"])
        setattr(self, slot, Adapter(whole, splits, scale, like))

    def _multiplications(self, tokens: Tensor, choices: Tensor, *_: object) -> int:
        stacks = (stack for stack in self._weights()[:3] if stack is not None)
        return int((choices >= 0).sum()) * sum(math.prod(stack.shape[1:]) for stack in stacks)

    def _run(
        self, stacks: ExpertWeights, lora: Lora | None, tokens: Tensor, choices: Tensor,
        weights: Tensor, routes: int | None = None,
    ) -> Tensor:  # fmt: skip
        settings = routes, self._activation(), lora.scale if lora else 1.0
        inputs: Any = *settings, tokens, choices, weights, *stacks, *(lora[:5] if lora else ())
        return recomputed(_apply, *inputs) if self.recomputes else _apply(*inputs)

    def _route(
        self,
        tokens: Tensor,
        choices: Tensor,
        weights: Tensor,
        shared: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        """Sum the outputs for tokens (T, hidden) of experts choices (T, K) by weights (T, K).

        What `shared` gives is added. Under `tp` the result is this rank's share of the sum.
        """
        stacks, (factors, scale) = self._weights(), factors_of(self)
        lora = Lora(**factors, scale=scale) if factors else None
        if self.ep_group.size == 1:
            out = self._run(stacks, lora, tokens, choices, weights)
            return out if shared is None else out + shared()
        if not uses_bf16_matmul(tokens):
            matrices = [_cast_once(stack, matmul_dtype(tokens)) for stack in stacks[:3]]
            stacks = ExpertWeights._make([*matrices, *stacks[3:]])
        run, held = partial(self._run, stacks, lora), len(stacks.up)
        return dispatch_and_combine(tokens, choices, weights, held, run, self.ep_group, shared)


def _cast_once(stack: Weight | None, dtype: torch.dtype) -> Weight | None:
    """Return the stack so that the pieces of a dispatch share one cast, and add to one gradient."""
    if (
        not isinstance(stack, Tensor)
        or as_frozen(stack, dtype) is not None
        or gradient_sum_of(stack)
    ):
        return stack
    if not stack.is_contiguous() and stack.mT.is_contiguous():
        return rounded(stack.mT, stack.mT.detach().to(dtype)).mT
    return rounded(stack, stack.detach().to(dtype))


def _apply(
    routes: int | None, activation: Activation, scale: float,
    tokens: Tensor, choices: Tensor, weights: Tensor, *stacks: Any,
) -> Tensor:  # fmt: skip
    """Run the experts on tensors given one by one, as a checkpoint in a graph wants them."""
    routed, experts = Routed(choices, weights, routes), ExpertWeights(*stacks[:5])
    lora = Lora._make([*stacks[5:], scale]) if stacks[5:] else None
    return grouped_experts(tokens, routed, experts, activation, lora)


class Experts(GroupedExperts):
    """`count` MLPs: SwiGLU without biases, or GELU with them."""

    def __init__(self, count: int, hidden: int, width: int, activation: ActivationName) -> None:
        super().__init__()
        self.hidden, gated = hidden, activation == "swiglu"
        self.up = nn.Parameter(torch.empty(count, width, hidden))
        self.down = nn.Parameter(torch.empty(count, hidden, width))
        self.gate = nn.Parameter(torch.empty(count, width, hidden)) if gated else None
        self.up_bias = None if gated else nn.Parameter(torch.empty(count, width))
        self.down_bias: Tensor | None = None if gated else nn.Parameter(torch.empty(count, hidden))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Matrices start as `nn.Linear`'s do, and biases at zero."""
        for parameter in self.parameters():
            bound = parameter.shape[2] ** -0.5 if parameter.dim() == 3 else 0.0
            nn.init.uniform_(parameter, -bound, bound)

    def _shard_dims(self, layout: Layout) -> Mapping[str, Mapping[str, int]]:
        return {name: {"tp": 2 if name == "down" else 1} for name in ExpertWeights._fields}

    def _join(self, mesh: Mesh) -> None:
        self._outputs = chunk(self.hidden, mesh.group("tp"))

    forward = GroupedExperts._route

    def _activation(self) -> Activation:
        return GELU if self.gate is None else SWIGLU

    def _weights(self) -> ExpertWeights:
        last_bias = self.down_bias
        if last_bias is not None and last_bias.shape[1] < self.hidden:
            last_bias = F.pad(last_bias, (self._outputs.start, self.hidden - self._outputs.stop))
        return ExpertWeights(self.up, self.down, self.gate, self.up_bias, last_bias)


class RoutedExperts(Experts):
    """Experts that the `ep` axis shares out."""

    def _shard_dims(self, layout: Layout) -> Mapping[str, Mapping[str, int]]:
        require_even_split(len(self.up), layout)
        return {name: {"ep": 0, **dims} for name, dims in super()._shard_dims(layout).items()}

    def _join(self, mesh: Mesh) -> None:
        super()._join(mesh)
        self.ep_group = mesh.group("ep")
