"""Compiled CPU hot loops, each beside the plain torch version that specifies it."""

__all__: list[str] = []
