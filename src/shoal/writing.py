"""Writes files so that each appears whole or not at all, even across a power cut."""

import filecmp
import json
import os
import secrets
import shutil
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from safetensors import SafetensorError

from shoal.errors import ShoalError
from shoal.exhaustion import disk_was_full

_LONGEST_JSON = 1 << 24
NEEDED = ".needed-by.json"


@contextmanager
def writing(what: object, folder: Path, otherwise: str = "choose another --out") -> Iterator[None]:
    """Turn a failure to write `what`, which is in `folder`, into a message."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cure = "make room in" if disk_was_full(error) else "check that Shoal may write in"
        raise ShoalError(
            f"cannot write {what}: {getattr(error, 'strerror', None) or error}; {cure} "
            f"{folder.absolute()}{f', or {otherwise}' if otherwise else ''}."
        ) from None


def cache_root() -> Path:
    if chosen := os.environ.get("SHOAL_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shoal")


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.partial")


def _put_in_place(whole: Path, path: Path) -> None:
    flush(whole)
    if path.is_file() and not path.is_symlink():
        shutil.copymode(path, whole)
    whole.replace(path)
    flush(path.parent)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Return a file that takes the name in one step.

    A link is not followed: it may be a stranger's.
    """
    partial = _partial(path)
    try:
        with partial.open("xb") as file:
            yield file
        _put_in_place(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="replace"))


def opened_for_user(path: Path) -> AbstractContextManager[BinaryIO]:
    """Open a user's path as `replacing` does, but write through a link, pipe or device."""
    if path.exists():
        for stream in (1, 2):
            if os.path.samestat(path.stat(), os.fstat(stream)):
                return open(os.dup(stream), "wb")
        if not path.is_file():
            return path.open("wb")
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    return replacing(target)


@contextmanager
def usual_mode(path: Path) -> Iterator[Path]:
    """Give a file the umask's mode, since safetensors makes its files private."""
    path.touch()
    mode = stat.S_IMODE(path.stat().st_mode)
    yield path
    path.chmod(mode)


def own_json(path: Path) -> dict[str, Any]:
    """Return the file's object if it is laid out to the byte as Shoal does it, and otherwise
    nothing.
    """
    with suppress(OSError, ValueError, TypeError, RecursionError):
        if path.is_file() and path.stat().st_size < _LONGEST_JSON:
            fields = dict(json.loads(data := path.read_bytes()))
            return fields if data == json.dumps(fields, indent=1).encode() else {}
    return {}


def require_ours(paths: Iterable[Path], ours: Collection[Path]) -> None:
    for path in paths:
        if os.path.lexists(path) and path not in ours:
            raise ShoalError(
                f"{path} is in the way, and is not from an earlier use of this command; move it, "
                "or choose another --out."
            )


def mark_needed(folder: Path, run: Path) -> None:
    """Keep exports and the pruning of checkpoints away from all that is in `folder`."""
    runs = dict.fromkeys([*own_json(folder / NEEDED).get("runs", []), os.path.abspath(run)])
    write_text(folder / NEEDED, json.dumps({"version": 1, "runs": [*runs]}, indent=1))


def mark_over(path: Path) -> Path | None:
    """Return the file that says that a run needs `path`, if one does."""
    real = Path(os.path.realpath(path))
    return next((p / NEEDED for p in (real, *real.parents) if os.path.isfile(p / NEEDED)), None)


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """Return a folder to fill, which takes the place of `folder` and all that it holds."""
    staging, old = _partial(folder), _partial(folder)
    try:
        staging.mkdir()
        yield staging
        for path in (*staging.rglob("*"), staging):
            flush(path)
        if os.path.lexists(folder):
            folder.rename(old)
        staging.rename(folder)
        flush(folder.parent)
    finally:
        for leftover in (staging, old):
            shutil.rmtree(leftover, ignore_errors=True)


@contextmanager
def replacing_files(folder: Path, ours: Collection[Path], last: str) -> Iterator[Path]:
    """Return a folder to fill, whose files take the place of `ours` in `folder` once all are whole.

    No other file is touched. The one called `last` goes first and comes last, to mark a whole set.
    """
    for mark in filter(None, map(mark_over, ours)):
        runs = ", ".join(map(str, own_json(mark).get("runs", ["another"])))
        raise ShoalError(
            f"--out {folder} holds weights that the run {runs} needs; choose another folder, or if "
            f"that run is gone, delete {mark}."
        )
    is_new, staging = not folder.exists(), _partial(folder / "shoal")
    try:
        staging.mkdir(parents=True)
        yield staging
        made = {folder / p.relative_to(staging): p for p in staging.rglob("*") if p.is_file()}
        others = (path for path in made if path not in ours and path.is_file())
        same = [path for path in others if filecmp.cmp(path, made[path], shallow=False)]
        require_ours(sorted(made), {*ours, *same})
        for new in made.values():
            flush(new)
        for path in ours:
            if path not in made or (path == folder / last and not path.is_symlink()):
                path.unlink(missing_ok=True)
        for path in sorted(made, key=lambda path: path == folder / last):
            if path.resolve() != folder.resolve() / path.relative_to(folder):
                with made[path].open("rb") as source, opened_for_user(path) as out:
                    shutil.copyfileobj(source, out)
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                _put_in_place(made[path], path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        with suppress(OSError):
            if is_new:
                folder.rmdir()
