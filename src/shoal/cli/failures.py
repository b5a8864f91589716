"""The message and the exit code for whatever ended a command."""

import os
import shutil
import traceback
from contextlib import suppress
from pathlib import Path

from shoal.errors import PeerError, ShoalError
from shoal.exhaustion import disk_was_full, memory_ran_out
from shoal.launch import Failure, has_caller, has_launcher

_SMALLER_STEP = "lower --micro-batch, add --recompute, or ask shoal plan what fits"
_LESS_MEMORY = {
    "train": _SMALLER_STEP,
    "verify": _SMALLER_STEP,
    "generate": "lower --batch, or split the model with --layout",
    "eval": "lower --micro-batch, or split the model with --layout",
}
_NEXT_TO_NOTHING = 1 << 20


def _full_folder(error: BaseException) -> str:
    """Find the full folder. Libraries write temporary files, and seldom say where."""
    if isinstance(name := getattr(error, "filename", None), str):
        return str(Path(name).absolute().parent)
    temporary = os.environ.get("TMPDIR", "/tmp")
    compiled = os.environ.get("NUMBA_CACHE_DIR", Path(__file__).parents[1])
    for folder in (temporary, compiled, Path.home(), Path.cwd()):
        with suppress(OSError):
            if shutil.disk_usage(folder).free < _NEXT_TO_NOTHING:
                return str(folder)
    return f"{temporary} or in the folder that the output goes to"


def failure_of(error: BaseException, command: str) -> Failure | None:
    """Turn an error into an exit code and a message; None for a fault in the code."""
    if isinstance(error, ShoalError):
        return Failure(1 if isinstance(error, PeerError) else 2, str(error))
    if isinstance(error, KeyboardInterrupt):
        return Failure(130, "interrupted; a run resumes from its last checkpoint, if it has one.")
    if memory_ran_out(error):
        where = "a device's" if "OutOfMemory" in type(error).__name__ else "the"
        cure = _LESS_MEMORY.get(command, "free some, or use a larger machine")
        return Failure(2, f"{where} memory ran out; {cure}.")
    if disk_was_full(error):
        cure = f"make room in {_full_folder(error)}, and give the command again"
        return Failure(2, f"there is no space left on a disk; {cure}.")
    if has_launcher() or has_caller():
        who = f"rank {os.environ['RANK']}" if has_launcher() else f"shoal {command}"
        return Failure(1, f"{who} failed:\n{''.join(traceback.format_exception(error))}")
    return None
