"""The shoal command: parses options, prints results and errors."""

from shoal.cli._main import main

__all__: list[str] = []
