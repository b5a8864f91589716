"""A released path that has no public names. Its code is in `shoal.ops`."""

__all__: list[str] = []
