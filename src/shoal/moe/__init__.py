"""A released path that has no public names. Its code is in `shoal.nn.moe`."""

__all__: list[str] = []
