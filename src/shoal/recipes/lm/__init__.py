"""The lm recipe."""

__all__: list[str] = []
