"""Builds a recipe's model, checks a layout against it, and puts it on the mesh."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import nn

from shoal.distributed import DATA_AXES, Layout, Mesh
from shoal.errors import ShoalError, _one_of
from shoal.nn import TokenHead
from shoal.nn.transformers import adopt_experts, keep_double, pool_balance_loss, pretrained_parts
from shoal.parallel import (
    FIRST_STEPS,
    Options,
    Precision,
    RecomputesAlone,
    Schedule,
    Split,
    place,
    recomputed_modules,
    resolve,
)
from shoal.row_parameters import tables
from shoal.training.config import TrainConfig
from shoal.training.recipe import Config, Recipe

_SUGGESTED = 8
_MOST_CHOICES = 16


class ModelSize(NamedTuple):
    """What is worth knowing of a model before it is on its devices."""

    state: int
    """The bytes of all weights, a teacher's too, and of their gradients and moments."""
    widths: int
    """At most how many inputs and outputs its matmuls have for one token."""
    classes: int
    has_tables: bool
    is_complex: bool

    @classmethod
    def of(cls, model: nn.Module, frozen: Iterable[nn.Module] = ()) -> "ModelSize":
        parameters = list(model.parameters())
        beside = sum(p.numel() * p.itemsize for each in frozen for p in each.parameters())
        lookups = {m.weight for m in model.modules() if isinstance(m, nn.Embedding | TokenHead)}
        return cls(
            beside
            + sum(p.numel() * p.itemsize * (4 if p.requires_grad else 1) for p in parameters),
            sum(
                min(len(p), _MOST_CHOICES) * sum(p.shape[1:]) if p.dim() == 3 else sum(p.shape[:2])
                for p in parameters
                if p.dim() > 1 and p not in lookups
            ),
            max(map(len, lookups), default=0),
            bool(tables(model)),
            any(tensor.is_complex() for tensor in chain(parameters, model.buffers())),
        )


def weight_dtype(config: TrainConfig) -> torch.dtype:
    return torch.float64 if config.precision == "fp64" else torch.float32


def constructed(recipe: Recipe[Any], on_meta: bool) -> nn.Module:
    """Construct the model, on the meta device if asked or if the recipe gives it values."""
    in_parts = type(recipe).initial_value is not Recipe.initial_value
    try:
        with (
            torch.random.fork_rng([]),
            torch.device("meta") if in_parts or on_meta else nullcontext(),
        ):
            torch.manual_seed(recipe.config.seed)
            return recipe.build_model()
    except (RuntimeError, TypeError):
        if in_parts or not on_meta:
            raise
        return constructed(recipe, False)  # Its constructor reads values, which meta tensors lack.


def built_model(recipe: Recipe[Any], on_meta: bool = False) -> nn.Module:
    """Construct the model, and make it ready for the run."""
    model, real = constructed(recipe, on_meta), weight_dtype(recipe.config)
    for tensor in chain(model.parameters(), model.buffers()):
        # `Module.to` would make complex parameters real.
        if tensor.is_floating_point() or tensor.is_complex():
            tensor.data = tensor.data.to(real.to_complex() if tensor.is_complex() else real)
    # What from_pretrained returns is in eval mode, in which dropout would be off.
    for part in (model, *pretrained_parts(model)):
        if not part.training and any(parameter.requires_grad for parameter in part.parameters()):
            part.train()
    adopt_experts(model)
    for part in pretrained_parts(model) if real == torch.float64 else ():
        keep_double(part)
    recipe.adapt_model(model)
    return model


def placed_model(
    recipe: Recipe[Any], mesh: Mesh, *, initialise: bool, checked_steps: float = FIRST_STEPS
) -> nn.Module:
    """Return the model on the mesh. Unless `initialise`, a checkpoint is about to fill it."""
    model, config = built_model(recipe), recipe.config
    dtypes = {name: t.dtype for name, t in chain(model.named_parameters(), model.named_buffers())}
    saved = set() if initialise else set(model.state_dict(keep_vars=True))

    def init(name: str, shape: torch.Size, index: tuple[slice, ...]) -> torch.Tensor | float:
        return 0.0 if name in saved else recipe.initial_value(name, shape, index, dtypes[name])

    options = Options(
        recompute=config.recompute,
        sharding_stage=config.sharding_stage or 3,
        schedule=config.pipeline_schedule or "1f1b",
        precision=_policy(recipe),
        checked_steps=checked_steps,
        compile=config.compile,
        offloads_activations="activations" in config.offload,
    )
    pool_balance_loss(model, mesh)
    return place(model, mesh, recipe.plan(), init, options)


def split_of(recipe: Recipe[Any], model: nn.Module, layout: Layout) -> Split:
    schedule: Schedule = recipe.config.pipeline_schedule or "1f1b"
    return resolve(model, layout, recipe.plan(), schedule, _policy(recipe))


def _policy(recipe: Recipe[Any]) -> Precision:
    return recipe.config._policy(recipe.supports_half_weights)


def with_precision(
    config: Config, asked: TrainConfig, kind: type[Recipe[Any]], has_fast_bf16: bool
) -> Config:
    """Return `config` with what `asked` left open settled, for a device that has that or not."""
    precision = asked.precision
    if precision == "auto":
        precision = "bf16" if has_fast_bf16 or asked.half_weights else "fp32"
    suits = (
        precision == "bf16" and has_fast_bf16 and kind.supports_half_weights and not asked.deny_ops
    )
    half_weights = suits if asked.half_weights is None else asked.half_weights
    return replace(config, precision=precision, half_weights=half_weights)


def require_fit(recipe: Recipe[Any], model: nn.Module, layout: Layout) -> None:
    if (batch := recipe.config.batch) < (shares := layout.size(*DATA_AXES)):
        raise ShoalError(
            f"--batch {batch} leaves some of the {shares} processes of --layout {layout} "
            f"without a sample; use a batch of {shares} or more, or a smaller layout."
        )
    recipe.check_options(layout)
    if layout.ep > 1 and not any(isinstance(m, RecomputesAlone) for m in model.modules()):
        raise ShoalError(f"--layout {layout} shares out experts, and this model has none.")
    recomputed_modules(model, split_of(recipe, model, layout), recipe.config.recompute)


def require_layout(recipe: Recipe[Any], layout: Layout) -> nn.Module:
    """Return the model, or refuse a layout that it or the batch cannot take and name others."""
    model = built_model(recipe, on_meta=recipe.config.dry_run)
    check = partial(require_fit, recipe, model)
    check(Layout())

    def fits(other: Layout) -> bool:
        try:
            check(other)
        except ShoalError:
            return False
        return True

    try:
        check(layout)
    except ShoalError as error:
        for size in range(min(layout.size(), 1 << 14), 0, -1):
            if working := list(islice(filter(fits, Layout.every(size)), _SUGGESTED)):
                advice = _one_of(f"'{other}'" for other in working)
                raise ShoalError(f"{error} On {size} process(es), {advice} would work.") from None
        raise
    return model
