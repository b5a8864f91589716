"""Which recipe a run may be opened with. Its folder may be a stranger's, and is only data."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from shoal._writing import own_json
from shoal.data import exported_files
from shoal.errors import ShoalError
from shoal.training import RunFolder


def _came_with_a_model(folder: Path) -> bool:
    other = RunFolder(folder)
    is_a_run = other.config.is_file() and bool(other.saved_steps())
    return (
        is_a_run or "column_keys" in own_json(folder / "model.json") or bool(exported_files(folder))
    )


def _objection(file: str, run: RunFolder) -> str | None:
    if not os.path.isabs(file) or os.path.normpath(file) != file:
        return "is not a plain absolute path"
    if not os.path.isfile(file):
        return "does not exist"
    folders = {Path(os.path.realpath(folder)) for folder in Path(file).parents}
    # /proc/self/cwd would make a path that is relative after all.
    if any(folder.is_relative_to("/proc") for folder in folders):
        return "is not a plain absolute path"
    folders.update(Path(os.path.realpath(file)).parents)
    if any(folder.samefile(run.path) for folder in folders):
        return "lies in the run folder"
    if any(map(_came_with_a_model, folders)):
        return "lies in another run folder or an export"
    return None


def require_trusted(name: str, run: RunFolder, command: Sequence[str]) -> None:
    """Refuse FILE.py:CLASS unless training on this machine could have recorded it."""
    file, _, attribute = name.rpartition(":")
    if not (name.isprintable() and file.endswith(".py") and attribute.isidentifier()):
        raise ShoalError(f"{run.config} names the recipe {name!r:.200}; give one with --recipe.")
    if objection := _objection(file, run):
        # A project that has moved keeps the file beside its runs, or above them.
        nearby = (folder / Path(file).name for folder in run.path.absolute().parents[:2])
        found = next((p for p in (Path(file), *nearby) if p.is_file()), f"PATH/{Path(file).name}")
        raise ShoalError(
            f"the recipe of {run.path} is the code in {file}, which {objection}; if you have read "
            f"and trust it, type: {shlex.join([*command, '--recipe', f'{found}:{attribute}'])}"
        )
