"""Atomic, checksummed checkpoints that load on any layout."""

__all__: list[str] = []
