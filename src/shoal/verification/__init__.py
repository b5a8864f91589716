"""Compares a few steps on a layout with the same steps on one process."""

from shoal.verification.function import DIFFERS, verify
from shoal.verification.steps import compare, record

__all__: list[str] = []
