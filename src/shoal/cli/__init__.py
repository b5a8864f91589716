"""The shoal command: parses options, prints results and errors."""

__all__: list[str] = []
