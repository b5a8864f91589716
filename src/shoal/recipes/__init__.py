"""The built-in recipes, one folder each."""

__all__: list[str] = []
