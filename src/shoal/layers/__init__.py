"""A released path that has no public names. Its code is in `shoal.nn`."""

__all__: list[str] = []
