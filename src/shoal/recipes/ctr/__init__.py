"""Click-through prediction on tabular data, with unbounded embedding tables."""

__all__: list[str] = []
