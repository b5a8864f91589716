"""Pretraining a GPT, dense or Mixture-of-Experts."""

__all__: list[str] = []
