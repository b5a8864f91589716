"""`shoal verify` for a test suite."""

import inspect
import os
import subprocess
import sys

from shoal.children import environment_of_one
from shoal.errors import PeerError, ShoalError

DIFFERS = "does not follow one process"


def verify(recipe: str | type, layout: str, *options: str | os.PathLike[str]) -> str:
    """Assert that a few steps on `layout` equal those on one process, and return the table.

    `recipe` is a built-in one's name, "FILE.py:CLASS", or a `Recipe` class at the top level of a
    file, and `options` are those of `shoal train`. It starts the processes itself.
    """
    if isinstance(recipe, type):
        if "<locals>" in recipe.__qualname__:
            raise ShoalError(
                f"other processes cannot find {recipe.__name__}; move it out of its function."
            )
        recipe = f"{inspect.getfile(recipe)}:{recipe.__name__}"
    command = [sys.executable, "-P", "-m", "shoal", "verify", recipe, "--layout", layout, *options]
    environment = environment_of_one() | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "PYTHONUTF8": "1",
    }
    done = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")
    message = done.stderr.strip().removeprefix("shoal: ")
    if done.returncode == 0:
        return done.stdout
    if DIFFERS in message:
        raise AssertionError(f"{message}\n\n{done.stdout}")
    raise (ShoalError if done.returncode == 2 else PeerError)(message)
