"""Optimizers for split models."""

from shoal.optim.muon import Muon, decay_groups, matrices_of
from shoal.optim.offloaded import Offloaded
from shoal.optim.whole import Whole

__all__ = ["Muon", "Whole"]
