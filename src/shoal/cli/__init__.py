"""The shoal command: parses options, prints results and errors."""

from shoal.cli.entry import main

__all__: list[str] = []
