"""Which code a run may be opened with. Its folder may be a stranger's, and is only data.

So what a user has trained with is noted in that user's home. There are two notes for a recipe's
file: one with its content, for any run, and one with the run, so that the file may be edited.
"""

import hashlib
import json
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from shoal.data import file_digest
from shoal.errors import ShoalError
from shoal.launch import IN_CALLER, has_caller
from shoal.training import RunFolder, full_path
from shoal.writing import write_text

_VERSION = 1


def reward_path(name: str) -> str:
    """Return FILE.py:NAME with the file's full path."""
    return name if name.startswith(f"{IN_CALLER}:") else full_path(name)


def _notes(file: str, run: RunFolder) -> dict[Path, str]:
    """Return the path and the text of each note that would vouch for the file."""
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    facts = ({"sha256": file_digest(Path(file))}, {"run": os.path.realpath(run.path)})
    texts = (json.dumps({"version": _VERSION, "file": file, **fact}) for fact in facts)
    folder = home / "shoal" / "recipes"
    return {folder / f"{hashlib.sha256(text.encode()).hexdigest()}.json": text for text in texts}


def note_training(name: str, run: RunFolder) -> None:
    """Note that this user trains `run` with the recipe or the reward FILE.py:NAME."""
    with suppress(OSError, RuntimeError):  # Without a home, opening the run takes --recipe.
        file = name.rpartition(":")[0]
        for path, text in _notes(file, run).items() if file.endswith(".py") else ():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, text)


def _is_noted(file: str, run: RunFolder) -> bool:
    with suppress(OSError, RuntimeError):
        return os.path.isfile(file) and any(map(Path.is_file, _notes(file, run)))
    return False


def require_trusted(
    name: str, run: RunFolder, command: Sequence[str], what: str = "recipe"
) -> None:
    """Refuse a recipe or a reward, as FILE.py:NAME, unless this user has trained with that file."""
    file, _, attribute = name.rpartition(":")
    if file == IN_CALLER and what == "reward":
        cure = "give it again as reward=" if has_caller() else "name its file with --reward"
        raise ShoalError(
            f"the reward {attribute!r:.50} of {run.path} is a Python function; {cure}."
        )
    if not (name.isprintable() and file.endswith(".py") and attribute.isidentifier()):
        raise ShoalError(f"{run.config} names the {what} {name!r:.200}; give one with --{what}.")
    if not _is_noted(file, run):
        objection = "you have not trained with" if os.path.isfile(file) else "does not exist"
        # A project that has moved keeps the file beside its runs, or above them.
        nearby = (folder / Path(file).name for folder in run.path.absolute().parents[:2])
        found = next((p for p in (Path(file), *nearby) if p.is_file()), f"PATH/{Path(file).name}")
        named = f"{found}:{attribute}"
        typed = f"type: {shlex.join([*command, '--' + what, named])}"
        raise ShoalError(
            f"the {what} of {run.path} is the code in {file}, which {objection}; if you have read "
            f"and trust it, {f'give {what}={named!r}.' if has_caller() else typed}"
        )
