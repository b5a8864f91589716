"""The Mixture-of-Experts layer: router, dispatch and experts."""

__all__: list[str] = []
