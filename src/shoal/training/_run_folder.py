"""The files of a run: its options, metrics and checkpoints."""

import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from shoal.checkpoint import Damaged, Manifest, flush, write_atomically
from shoal.errors import ShoalError, _require_version
from shoal.training._options import read_toml

_VERSION = 1


def read_options(path: Path) -> tuple[str | None, dict[str, Any]]:
    """The recipe that a config file names, if any, and its options."""
    table = read_toml(path)
    _require_version(path, table.pop("format_version", _VERSION), _VERSION)
    return table.pop("recipe", None), table


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.toml"
        self.metrics = self.path / "metrics.jsonl"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06}"

    def saved_steps(self) -> list[int]:
        names = (re.fullmatch(r"step-([0-9]{6,})", p.name) for p in self.path.glob("checkpoints/*"))
        return sorted(int(name[1]) for name in names if name)

    def latest_checkpoint(self) -> Path:
        if steps := self.saved_steps():
            return self.checkpoint(steps[-1])
        if self.config.is_file():
            raise ShoalError(f"{self.path} has no checkpoint yet; train it further first.")
        raise ShoalError(f"{self.path} is not a run folder; give the --out folder of shoal train.")

    def latest_manifest(self) -> Manifest:
        """The last one that can be read, in a run that has checkpoints."""
        problems = []
        for step in reversed(self.saved_steps()):
            try:
                return Manifest.read(self.checkpoint(step))
            except Damaged as damage:
                problems.append(damage.problem)
        raise self.without_sound_checkpoint(problems[0])

    def without_sound_checkpoint(self, problem: str) -> ShoalError:
        return ShoalError(
            f"{problem}, and no checkpoint before it is sound; restore one, or move "
            f"{self.path / 'checkpoints'} away to train from the start."
        )

    def require_ours(self) -> None:
        """Refuse a folder where starting a run could overwrite somebody's files."""
        if self.path.exists() and not self.path.is_dir():
            raise ShoalError(f"--out {self.path} is a file; name a folder.")
        if self.config.exists() and "format_version" in read_toml(self.config):
            return
        for name in (self.config.name, self.metrics.name, "tokenizer.json", "checkpoints"):
            if (self.path / name).exists():
                raise ShoalError(
                    f"--out {self.path} is not a run folder, and a run would overwrite its {name}; "
                    "choose another folder."
                )

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ShoalError(
                f"cannot write to the run folder {self.path}: {error.strerror}; make room there, "
                "or choose another --out."
            ) from None

    def lock(self) -> Any:
        """Claim the folder until the returned context ends, or this process does."""
        with self.writing():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                return FileLock(self.path / ".lock").acquire(timeout=0)
            except Timeout:
                raise ShoalError(
                    f"another run is training in {self.path}; wait for it, or choose another --out."
                ) from None

    def require_idle(self) -> None:
        with self.lock():
            pass

    def write_config(self, recipe: str, table: Mapping[str, Any]) -> None:
        header = {"format_version": _VERSION, "recipe": recipe}
        write_atomically(self.config, tomli_w.dumps({**header, **table}))

    def rewind_metrics(self, step: int) -> None:
        """Drop the lines after `step`, which a resumed run writes again, and any torn last line."""
        with self.metrics.open("ab+") as file:
            file.seek(0)
            kept = 0
            for number, line in enumerate(file, 1):
                try:
                    if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                        break
                except (ValueError, KeyError, TypeError):
                    raise ShoalError(
                        f"{self.metrics}, line {number} is damaged; delete that line."
                    ) from None
                kept += len(line)
            file.truncate(kept)

    def append_metrics(self, line: Mapping[str, Any]) -> None:
        with self.writing(), self.metrics.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def flush(self, *paths: Path) -> None:
        """Put the metrics on disk, or `paths`, so that no checkpoint is ever ahead of them."""
        with self.writing():
            for path in paths or [self.metrics]:
                flush(path)

    def set_aside(self, step: int) -> Path:
        old = self.checkpoint(step)
        names = (old.with_name(f"damaged-{step:06}{f'.{n}' * (n > 1)}") for n in count(1))
        with self.writing():
            return old.rename(next(name for name in names if not name.exists()))

    def clear_leftovers(self) -> None:
        """Remove what a crash left half written or half deleted."""
        for ending in ("partial", "old"):
            for folder in self.path.glob(f"checkpoints/.step-*.{ending}"):
                shutil.rmtree(folder)

    def prune(self, keep: int) -> None:
        for step in self.saved_steps()[:-keep] if keep else ():
            # Renamed first, so that half of a checkpoint is never seen under its name.
            old = self.checkpoint(step)
            with self.writing():
                shutil.rmtree(old.rename(old.with_name(f".{old.name}.old")))
