"""Optimizers for split models."""

from shoal.optim._muon import Muon, decay_groups, matrices_of
from shoal.optim._offloaded import Offloaded
from shoal.optim._whole import Whole

__all__ = ["Muon", "Whole"]
