"""Starting and watching the processes of a run."""

__all__: list[str] = []
