"""Transformer parts that recipes share."""

__all__: list[str] = []
