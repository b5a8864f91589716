"""The recipe interface and the one loop that trains every recipe."""

__all__: list[str] = []
