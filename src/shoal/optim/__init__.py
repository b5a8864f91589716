"""Optimizers for split models."""

from shoal.optim._offloaded import Offloaded
from shoal.optim._whole import Whole

__all__ = ["Whole"]
