"""Compares a few steps on a layout with the same steps on one process."""

__all__: list[str] = []
