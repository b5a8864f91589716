"""Training and using runs from Python. It imports no torch: each call has a process of its own."""

from shoal.api.run import Run, open_run, train

__all__: list[str] = []
