"""What a layer can tell the parallel machinery, which knows no layer by name."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from shoal.distributed import Layout, Mesh


class MeshAware(nn.Module):
    """A layer that splits its own parameters, or talks to its peers on other ranks."""

    def _shard_dims(self, layout: Layout) -> Mapping[str, Mapping[str, int]]:
        """For its own parameters by name, the dimension that each mesh axis splits.

        Raises a ShoalError for a layout that the layer cannot take.
        """
        return {}

    def _join(self, mesh: Mesh) -> None:
        """Called once the parameters are in place."""

    def _skip_step(self) -> None:
        """Forget what the forward passes gathered for an optimizer step that will not come."""


class RecomputesAlone(nn.Module):
    """A layer whose activations are worth dropping even where its block's are kept."""

    recomputes = False


class ScoresTargets(nn.Module):
    """A head that returns the summed cross-entropy when it is given targets as well."""


class AuxiliaryLoss(nn.Module):
    """A layer that adds a term to the loss."""

    def _auxiliary_loss(self) -> Tensor | None:
        """The weighted term of the latest forward pass, as a mean over its samples."""
        raise NotImplementedError


def aux_loss(model: nn.Module) -> Tensor:
    """The sum of the weighted balance and z-losses from each layer's latest forward pass."""
    terms = [m._auxiliary_loss() for m in model.modules() if isinstance(m, AuxiliaryLoss)]
    present = [term for term in terms if term is not None]
    return torch.stack(present).sum() if present else torch.zeros(())
