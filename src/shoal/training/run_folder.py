"""The files of a run: its options, metrics and checkpoints."""

import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import count, filterfalse
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from shoal.checkpoint import Damaged, Manifest, is_checkpoint_file
from shoal.errors import ShoalError, _require_version
from shoal.training.options import read_toml
from shoal.writing import (
    NEEDED,
    flush,
    mark_needed,
    mark_over,
    replacing_folder,
    write_text,
    writing,
)

log = logging.getLogger("shoal")

_VERSION = 1
_WRITTEN = (
    *("config.toml", "metrics.jsonl", "checkpoints", "report.html", "report.json"),
    *("tokenizer.json", "tokenizer_config.json", "columns.json", "scales.json", "origin.json"),
    *("task-labels.json", "origin"),
)


def read_options(path: Path) -> tuple[str | None, dict[str, Any]]:
    """Return the recipe that a config file names, if any, and its options."""
    table = read_toml(path)
    if "format_version" in table and table.get("pipeline_schedule") == "zero-bubble":
        table["pipeline_schedule"] = (
            "interleaved"  # A stored run's. It has the same stages and result.
        )
    _require_version(path, table.pop("format_version", _VERSION), _VERSION)
    return table.pop("recipe", None), table


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.toml"
        self.metrics = self.path / "metrics.jsonl"
        self.namespace = self.path / ".namespace.json"
        self.origin = self.path / "origin"
        self._chosen: Path | None = None

    @classmethod
    def named(cls, path: str | Path) -> "RunFolder":
        """Return the run that a user means by its folder, or by one of its checkpoints' folders."""
        given = Path(os.path.abspath(Path(path).expanduser()))
        run = cls(given.parent.parent)
        if given.parent.name != "checkpoints" or not (given.is_dir() and run.config.is_file()):
            return cls(path)
        run._chosen = given
        return run

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06}"

    def saved_steps(self) -> list[int]:
        names = (re.fullmatch(r"step-([0-9]{6,})", p.name) for p in self.path.glob("checkpoints/*"))
        return sorted(int(name[1]) for name in names if name)

    def latest_checkpoint(self) -> Path:
        """Return the latest checkpoint, or the one that the run was named by."""
        if self._chosen:
            return self._chosen
        if steps := self.saved_steps():
            return self.checkpoint(steps[-1])
        if self.config.is_file():
            raise ShoalError(f"{self.path} has no checkpoint yet; train it further first.")
        raise ShoalError(f"{self.path} is not a run folder; give the --out folder of shoal train.")

    def best_step(self) -> int | None:
        """Return the step that --keep-best had chosen when the latest checkpoint was written."""
        match Manifest.read(self.latest_checkpoint()).extra.get("best"):
            case [_, int(step)]:
                return step
        return None

    def model_checkpoint(self) -> Path:
        """Return the checkpoint that the run was named by, or else its best, or else its latest."""
        if self._chosen or (step := self.best_step()) is None:
            return self.latest_checkpoint()
        if not (best := self.checkpoint(step)).is_dir():
            raise ShoalError(
                f"{best}, which --keep-best kept, is gone; restore it, or name another checkpoint, "
                f"such as {self.latest_checkpoint()}."
            )
        log.info(f"Taking the checkpoint with the best evaluation, {best}")
        return best

    def latest_manifest(self) -> Manifest:
        """Return the last one that can be read, in a run that has checkpoints."""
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
        for name in _WRITTEN:
            if (self.path / name).exists():
                raise ShoalError(
                    f"--out {self.path} is not a run folder, and a run would overwrite its {name}; "
                    "choose another folder."
                )

    def writing(self) -> AbstractContextManager[None]:
        return writing("to the run folder", self.path)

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
        write_text(self.config, tomli_w.dumps({**header, **table}))

    @contextmanager
    def replacing_origin(self) -> Iterator[Path]:
        """Return a folder to fill with what the run needs of the model that it begins with."""
        if os.path.lexists(self.origin) and not (self.origin / NEEDED).is_file():
            raise ShoalError(f"{self.origin} is in the way; move it, or choose another --out.")
        with replacing_folder(self.origin) as staging:
            yield staging
            mark_needed(staging, self.path)

    def rewind_metrics(self, step: int) -> None:
        """Drop the lines after `step`, which a resumed run writes again, and any torn last line."""
        with self.metrics.open("ab+") as file:
            file.seek(0)
            kept = 0
            for number, line in enumerate(file, 1):
                try:
                    is_torn = not line.endswith(b"\n") and line.startswith((b"{", b"\0"))
                    if is_torn or json.loads(line)["step"] > (step or -1):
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
        with self.writing():
            return self.checkpoint(step).rename(self._unused(f"damaged-{step:06}"))

    def _unused(self, name: str) -> Path:
        paths = (self.path / "checkpoints" / f"{name}{f'.{n}' * (n > 1)}" for n in count(1))
        return next(path for path in paths if not path.exists())

    def clear_leftovers(self) -> None:
        """Remove what a crash left half written or half deleted."""
        for folder in self.path.glob("checkpoints/.step-*.partial"):
            shutil.rmtree(folder)
        for folder in filter(Path.is_dir, self.path.glob(".origin.*.partial")):
            shutil.rmtree(folder)
        for folder in self.path.glob("checkpoints/.step-*.old"):
            self._delete(folder)
        for name in (*_WRITTEN, self.namespace.name):
            for file in self.path.glob(f".{name}.*.partial"):
                file.unlink(missing_ok=True)

    def prune(self, keep: int, is_kept: Callable[[int], bool] = lambda _: False) -> None:
        """Delete the checkpoints but for those kept, the `keep` latest, and other runs' bases."""
        for step in filterfalse(is_kept, self.saved_steps()[:-keep] if keep else ()):
            with self.writing():
                if not ((old := self.checkpoint(step)).is_symlink() or mark_over(old)):
                    # Renamed first, so that half of a checkpoint is never seen under its name.
                    self._delete(old.rename(old.with_name(f".{old.name}.old")))

    def _delete(self, folder: Path) -> None:
        """Delete a checkpoint, and keep whatever else the user has put in its folder."""
        for path in () if folder.is_symlink() else list(folder.iterdir()):
            if is_checkpoint_file(path.name):
                path.unlink()
        if folder.is_symlink() or any(folder.iterdir()):
            folder.rename(self._unused(folder.stem.replace(".step", "kept")))
        else:
            folder.rmdir()
