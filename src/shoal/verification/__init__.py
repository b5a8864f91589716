"""Compares a few steps on a layout with the same steps on one process."""

from shoal.verification._function import DIFFERS, verify
from shoal.verification._steps import compare, record

__all__: list[str] = []
