"""ERNIE: pretraining with masked words, phrases and names, and two sentence tasks."""

__all__: list[str] = []
