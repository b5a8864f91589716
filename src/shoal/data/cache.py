"""The folder where parsed data is kept, so that each input is read only once."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock

from shoal.writing import cache_root, flush, writing

# Part of every key. Raise it when the same input should give other contents.
_VERSION = 4


def stamps(files: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """Return what tells that a file has changed, even if a copy has kept its modification time."""
    return [
        (str(f.resolve()), (s := f.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for f in files
    ]


def cached(kind: str, key: object, build: Callable[[Path], None]) -> Path:
    """Return the folder for `key`, which `build` fills the first time.

    Other processes wait for it.
    """
    digest = hashlib.sha256(json.dumps([_VERSION, key]).encode()).hexdigest()[:24]
    folder = cache_root() / f"{kind}-{digest}"
    if folder.is_dir():
        return folder
    partial = folder.with_suffix(".partial")
    with writing("to the data cache", folder.parent, "set SHOAL_CACHE to another folder"):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                try:
                    build(partial)
                    for path in partial.iterdir():
                        flush(path)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    return folder
