"""A worker's side of the launcher: it leaves when the launcher does, and hands over its errors."""

import json
import os
import signal
import threading
import time
from dataclasses import astuple, dataclass
from pathlib import Path

FOLDER_VARIABLE = "SHOAL_LAUNCH_FOLDER"


@dataclass(frozen=True)
class Failure:
    code: int
    message: str


def has_launcher() -> bool:
    """Whether Shoal's own launcher started this process."""
    return FOLDER_VARIABLE in os.environ


def follow_launcher() -> None:
    """End this process as soon as the launcher ends, even by kill -9."""

    def wait_for_the_end() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    # Ctrl-C reaches every process in the terminal, and the launcher speaks for all of them.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait_for_the_end, daemon=True).start()


def hand_over(failure: Failure) -> None:
    """Leave the failure for the launcher, which shows only the first of them."""
    path = Path(os.environ[FOLDER_VARIABLE], f"{time.time_ns()}-{os.getpid()}.partial")
    path.write_text(json.dumps(astuple(failure)))
    path.rename(path.with_suffix(".failure"))


def first_failure(folder: Path) -> Failure | None:
    paths = sorted(folder.glob("*.failure"))
    return Failure(*json.loads(paths[0].read_text())) if paths else None
