"""Text readers, tokenizers, token stores and the sample order."""

__all__: list[str] = []
