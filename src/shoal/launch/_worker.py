"""A worker's side of the launcher: it hands over its errors."""

import json
import os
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


def hand_over(failure: Failure) -> None:
    """Leave the failure for the launcher, which shows only the first of them."""
    path = Path(os.environ[FOLDER_VARIABLE], f"{time.time_ns()}-{os.getpid()}.partial")
    path.write_text(json.dumps(astuple(failure)))
    path.rename(path.with_suffix(".failure"))


def first_failure(folder: Path) -> Failure | None:
    paths = sorted(folder.glob("*.failure"))
    return Failure(*json.loads(paths[0].read_text())) if paths else None
