"""Real text that ships with Python: the language reference and the standard library."""

import json
import sys
import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path

from shoal.data.cache import cached
from shoal.errors import ShoalError

_PACKAGES = ("asyncio", "collections", "concurrent", "email", "http", "json", "logging", "urllib")


def _documents() -> Iterator[str]:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ShoalError(
            "this Python was installed without its language reference, which is the built-in "
            "data; give your own text with --data."
        ) from None
    # Several topics are the same page under different names.
    yield from dict.fromkeys(text for _, text in sorted(topics.items()))
    library = Path(sysconfig.get_path("stdlib"))
    for folder in (library, *(library / package for package in _PACKAGES)):
        for path in sorted(folder.glob("[a-z]*.py")):
            with tokenize.open(path) as source:
                yield source.read()


def python_text() -> Path:
    """Return a JSON Lines file of this Python's own text."""

    def write(folder: Path) -> None:
        with (folder / "python.jsonl").open("w") as out:
            out.writelines(json.dumps({"text": text}) + "\n" for text in _documents() if text)

    return cached("builtin", [sys.version, sysconfig.get_path("stdlib")], write) / "python.jsonl"
