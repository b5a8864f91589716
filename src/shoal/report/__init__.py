"""Draws runs, from the files in their folders."""

__all__: list[str] = []
