"""A job's line to the Python program that called it: lines of JSON on an inherited socket.

`shoal.api` has the other end. The job's first process and its workers share this one, and only
rank 0 asks questions.
"""

import json
import os
import signal
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from shoal.children import CALLER_VARIABLE
from shoal.errors import ShoalError
from shoal.launch.job import Job
from shoal.launch.signals import requests

IN_CALLER = "<python>"
"""Stands for the file in FILE.py:NAME, if the reward is a function of the calling program."""
KEEP = "keep"
"""The command of a process that does whatever jobs its caller then hands it."""


def has_caller() -> bool:
    return CALLER_VARIABLE in os.environ


def caller_descriptors() -> list[int]:
    return [int(os.environ[CALLER_VARIABLE])] if has_caller() else []


def encoded(*message: Any, default: Callable[[Any], Any] = str) -> bytes:
    """Return the message as a line. The break before it ends any that a killed worker left torn."""
    return f"\n{json.dumps(message, default=default)}\n".encode()


def tell_caller(kind: str, content: Any, question: str = "") -> None:
    with suppress(OSError), open(caller_descriptors()[0], "wb", closefd=False) as line:
        line.write(encoded(kind, content, question))


def _ask(kind: str, content: Any) -> Any:
    """Return the caller's answer, or raise EOFError if it has hung up."""
    tell_caller(kind, content, question := uuid.uuid4().hex)
    with suppress(OSError), open(caller_descriptors()[0], "rb", closefd=False) as lines:
        for line in lines:
            if line.startswith(f'["{question}"'.encode()):  # Others were for an earlier attempt.
                return json.loads(line)[1]
    raise EOFError


def report_metrics(line: Mapping[str, Any]) -> None:
    """Wait until any caller has seen a line of metrics. One that hangs up stops the run."""
    try:
        if has_caller():
            _ask("metrics", line)
    except EOFError:
        requests.signal = requests.signal or signal.SIGTERM


def jobs_from_caller() -> Iterator[Job]:
    """Yield each job in the caller's working folder, until it hangs up."""
    with suppress(EOFError):
        while True:
            folder, job = _ask(KEEP, None)
            os.chdir(folder)
            yield Job(**job)


def reward_in_caller(name: str) -> Callable[..., Any]:
    def reward(completion_ids: list[list[int]], **fields: Any) -> Any:
        if not has_caller():
            raise LookupError("it is a function of a Python program; name its file with --reward")
        return _ask("reward", [name, {**fields, "completion_ids": completion_ids}])

    return reward


def print_result(text: str, end: str = "\n") -> None:
    """Print what a command is run for. Unlike a log, it may not be lost."""
    try:
        print(text, end=end, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python would try again.
        raise ShoalError(
            f"cannot write to standard output: {error.strerror}; send it somewhere else."
        ) from None


def give_result(result: Any) -> None:
    """Return a job's result to its caller, or else print it as JSON."""
    if has_caller():
        tell_caller("result", result)
    else:
        print_result(json.dumps(result))
