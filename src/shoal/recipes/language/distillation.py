"""Trains towards a teacher's distribution over the next token.

The teacher runs first, and leaves only its features. Both models' logits are then made a chunk at
a time, so each rank has a copy of the teacher's head. Shapes: B samples, S positions, T targets in
a chunk, H the teacher's width, V vocabulary.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.data import json_digest
from shoal.distributed import Layout, Mesh
from shoal.errors import ShoalError
from shoal.nn import Head, cross_entropies
from shoal.ops import IGNORED, linear
from shoal.parallel import RecomputesAlone
from shoal.recipes.language.objectives import Batch, Objective
from shoal.recipes.language.tokens import token_layers
from shoal.recipes.registry import is_published, recipe_for_model, recipe_of
from shoal.training import built_model, placed_model, require_fit, weight_dtype

if TYPE_CHECKING:
    from shoal.recipes.language.recipe import LanguageRecipe

# The teacher runs as the student does.
_SHARED = (
    *("precision", "half_weights", "allow_ops", "deny_ops", "layout", "batch", "seq_len"),
    "pipeline_schedule",
)


class Teacher:
    """A frozen model, which is split like the student."""

    def __init__(self, student: "LanguageRecipe[Any]") -> None:
        config = student.config
        self._name = name = config.teacher
        kind: Any = recipe_for_model(name) if is_published(name) else recipe_of(name, None, ())
        if not hasattr(kind, "decoder"):
            raise self.refusal("is no language model; name a run of gpt or lm, or a published one.")
        changes = {option: getattr(config, option) for option in _SHARED}
        if config.distill.quantize:
            if not hasattr(kind.config_type, "quantize"):
                raise self.refusal("is a gpt, which cannot be quantized; name its export.")
            changes["quantize"] = config.distill.quantize
        self.recipe: LanguageRecipe[Any] = kind.frozen(name, **changes)
        self.recipe.is_only_traced = student.is_only_traced
        self._is_traced = student.is_traced

    def refusal(self, problem: str) -> ShoalError:
        return ShoalError(f"--teacher {self._name} {problem}")

    @property
    def digest(self) -> str:
        origin = self.recipe.origin
        return json_digest([origin.digest, origin.model_digest, origin.adapter_digest])

    @cached_property
    def meta_model(self) -> nn.Module:
        return built_model(self.recipe, True)

    def require_fit(self, layout: Layout) -> None:
        if not any(isinstance(m, RecomputesAlone) for m in self.meta_model.modules()):
            layout = replace(layout, dp=layout.dp * layout.ep, ep=1)  # Each ep rank has a copy.
        try:
            require_fit(self.recipe, self.meta_model, layout)
        except ShoalError as error:
            raise self.refusal(f"does not suit the run: {error}") from None

    def require_vocabulary_of(self, student: "LanguageRecipe[Any]") -> None:
        ours, theirs = (
            recipe.tokenizer.backend.get_vocab() if recipe.tokenizer else recipe.vocab_size
            for recipe in (student, self.recipe)
        )
        if ours != theirs:
            raise self.refusal(
                "has another vocabulary than this run; choose a teacher of the same family, or "
                "give a new model its --tokenizer."
            )

    def placed(self, mesh: Mesh) -> tuple[nn.Module, list[Any]]:
        """Return the model on the mesh, and its head's full weight and bias."""
        recipe: Any = self.recipe
        if self._is_traced:
            recipe.initial_value = lambda *_: 0
        with torch.device("meta"):
            model = recipe.build_model()
        head = next(m for m in token_layers(model).values() if isinstance(m, nn.Linear))
        names = {parameter: name for name, parameter in model.named_parameters()}

        def full(parameter: Tensor) -> Tensor:
            stored = recipe.first_weight(names[parameter], parameter.shape)
            keeps = stored.dtype == torch.bfloat16 and parameter.dim() == 2
            dtype = stored.dtype if keeps else weight_dtype(recipe.config)
            if self._is_traced:
                return torch.zeros(stored.shape, dtype=dtype, device=mesh.device)
            return stored.read(tuple(slice(0, n) for n in stored.shape)).to(mesh.device, dtype)

        tensors = [None if x is None else full(x) for x in (head.weight, head.bias)]
        return placed_model(recipe, mesh, initialise=True).eval(), tensors


class Distillation(Objective):
    """The Kullback-Leibler divergence of the student from the teacher, at each target."""

    def __init__(self) -> None:
        self._placed: dict[nn.Module, tuple[nn.Module, list[Any]]] = {}

    def complete(self, recipe: "LanguageRecipe[Any]", model: nn.Module, batch: Batch) -> Batch:
        """Give the student, in place of each target, its place among the teacher's features."""
        if model not in self._placed:
            self._placed[model] = Teacher(recipe).placed(recipe.mesh_of(model))
        (teacher, (weight, bias)), (inputs, labels), heads = self._placed[model], batch, []

        def features_of(head: Head, rows: Tensor, _: Tensor) -> Tensor:
            if not isinstance(head.layer, nn.Module):
                raise ShoalError("--teacher multiplies by its head itself; choose another model.")
            heads.append(head)
            return rows

        features = recipe.outputs(teacher, inputs | {"readout": features_of}).flatten(0, 1)

        def logits_at(places: Tensor) -> Tensor:
            return heads[0].tail(linear(features[places][None], weight, bias))[0]

        config, flat = recipe.config.distill, labels.flatten().to(features.device)
        criterion = partial(_losses, config.temperature, config.weight, logits_at, flat)
        places = torch.arange(labels.numel()).view(labels.shape).where(labels != IGNORED, IGNORED)
        return inputs | {"targets": places, "readout": partial(_through, criterion)}, labels

    def loss(self, output: Tensor, targets: Tensor) -> Tensor:
        return output.sum()


def _through(criterion: Any, head: Head, rows: Tensor, places: Tensor) -> Tensor:
    return head.through(criterion, False, rows, places)


def _losses(
    temperature: float, weight: float, logits_at: Callable[[Tensor], Tensor], labels: Tensor,
    logits: Tensor, places: Tensor,
) -> Tensor:  # fmt: skip
    """Return (T,) losses for the student's logits (T, V). Either model may have spare rows."""
    theirs = logits_at(places)[:, : logits.shape[1]].to(logits.dtype)
    wanted, ours = ((each / temperature).log_softmax(1) for each in (theirs, logits))
    terms = F.kl_div(ours[:, : wanted.shape[1]], wanted, reduction="none", log_target=True)
    losses = weight * temperature**2 * terms.sum(1)
    return (
        losses if weight == 1 else losses + (1 - weight) * cross_entropies(logits, labels[places])
    )
