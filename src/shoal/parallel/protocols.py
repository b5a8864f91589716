"""What a layer can tell the parallel machinery, which knows no layer by name."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from shoal.compat import base_of
from shoal.distributed import Layout, Mesh, tensors_in
from shoal.opaque import opaque

_autograd = ModuleTracker()


def recomputing() -> bool:
    """Say whether backward is under way, so that a forward pass repeats an earlier one."""
    return _autograd.is_bw


@opaque(torch.empty_like)
def counted_once(counts: Tensor) -> Tensor:
    """Return the counts, or zeros while recomputing, for which a compiled graph is the same."""
    return torch.zeros_like(counts) if recomputing() else counts.clone()


class MeshAware(nn.Module):
    """A layer that splits its own parameters, or talks to its peers on other ranks."""

    def _shard_dims(self, layout: Layout) -> Mapping[str, Mapping[str, int]]:
        """Return for each of its own parameters the dimension that each mesh axis splits.

        Raises a ShoalError for a layout that the layer cannot take.
        """
        return {}

    def _join(self, mesh: Mesh) -> None:
        """Take the groups that it needs, once the parameters are in place."""

    def _skip_step(self) -> None:
        """Forget what the forward passes gathered for an optimizer step that will not come."""


class RunsInHalf(nn.Module):
    """A layer that, under autocast, uses its parameters only in half precision."""


class RecomputesAlone(nn.Module):
    """A layer whose activations are worth dropping even where its block's are kept."""

    recomputes = False


class ScoresTargets(nn.Module):
    """A head that returns the summed cross-entropy when given targets, and a `ClassShare`."""


class AuxiliaryLoss(nn.Module):
    """A layer that adds a term to the loss."""

    _loss: Tensor | None = None

    def _auxiliary_loss(self) -> Tensor | None:
        """Return the weighted term of the latest forward pass, as a mean over its samples."""
        return self._loss


def aux_loss(model: nn.Module) -> Tensor:
    """Return the sum of the weighted balance and z-losses of each layer's latest forward."""
    terms = [m._auxiliary_loss() for m in model.modules() if isinstance(m, AuxiliaryLoss)]
    present = [term for term in terms if term is not None]
    return torch.stack(present).sum() if present else torch.zeros(())


def results_of_call(layers: Iterable[nn.Module], out: Any) -> list[Tensor]:
    """Return the tensors by which backward can enter a call: its output, and its layers' losses.

    For a view that is its base, as a change in place would drop a hook on the view itself.
    """
    if not torch.is_grad_enabled():
        return []
    losses = [m._loss for m in layers if isinstance(m, AuxiliaryLoss)]
    found = (x if base_of(x).is_leaf else base_of(x) for x in tensors_in([out, losses]))
    return [x for x in dict.fromkeys(found) if x.grad_fn is not None]
