"""Picks the command, and turns whatever goes wrong into one message and an exit code."""

import gc
import importlib
import logging
import os
import signal
import sys
import time
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from shoal import __version__
from shoal.children import follow_parent, leave_at_once, name_process
from shoal.cli.allocator import restart_with_them
from shoal.cli.failures import failure_of
from shoal.errors import ShoalError, _suggest
from shoal.launch import (
    STOPPED,
    Failure,
    Job,
    as_log,
    hand_over,
    has_caller,
    has_launcher,
    ignore_signals,
    interrupt_on_signals,
    listen_for_signals,
    save_as_an_orphan,
    tell_caller,
    warm,
)

# Commands import torch, so each is loaded only when it is called: --help must be quick.
_COMMANDS = {
    "train": (
        "train",
        "train RECIPE",
        "train or resume gpt, lm, ernie, ctr, rec, fno or FILE.py:CLASS",
    ),
    "plan": (
        "plan",
        "plan RECIPE",
        "estimate which layouts fit some GPUs, and how fast they are",
    ),
    "verify": ("verify", "verify RECIPE", "check that a layout trains as one process does"),
    "prepare": ("prepare", "prepare FILE...", "tokenize text into a token store"),
    "eval": ("trained", "eval RUN", "print a run's validation metrics as JSON"),
    "generate": (
        "trained",
        "generate RUN",
        "answer a prompt or a file of them, or fill in [MASK]",
    ),
    "predict": ("trained", "predict RUN", "score the rows of a file"),
    "export": ("trained", "export RUN", "write the model for use elsewhere"),
    "score": ("score", "score RUN", "serve a click model or a recommender over HTTP"),
    "report": ("report", "report RUN...", "draw a run, or compare several, as HTML"),
    "serve": ("serve", "serve", "run a parameter server for embedding tables"),
    "doctor": ("doctor", "doctor", "show which devices are usable, and check them"),
}
_ECHO_SECONDS = 15


def _usage() -> str:
    rows = "\n".join(f"  {call:<18}{purpose}" for _, call, purpose in _COMMANDS.values())
    return (
        "usage: shoal COMMAND [options]\n\nDistributed training of sparse models.\n\n"
        f"{rows}\n\nshoal COMMAND --help lists a command's options. Try: shoal train gpt --nproc 2"
    )


def run(arguments: Sequence[str]) -> Failure | None:
    """Run a command line. A ShoalError that it raises is the user's mistake."""
    if arguments[1:] and arguments[0] == "help":
        arguments = [*arguments[1:], "--help"]
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        print(_usage())
        return None
    if job := Job.among(arguments):
        from shoal.jobs import perform

        return perform(job)
    name = arguments[0]
    if name == "--version":
        print(f"shoal {__version__}")
        return None
    if name not in _COMMANDS:
        raise ShoalError(f"there is no command {name!r}; {_suggest(name, _COMMANDS)}")
    return getattr(_module_of(name), f"{name}_command")(list(arguments[1:]))


def _module_of(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"shoal.cli.{_COMMANDS[name][0]}")
    except RuntimeError as error:
        if "backend extension" not in str(error):
            raise
        raise ShoalError("torch cannot load one of its backends; shoal doctor says why.") from None


def _load(command: str) -> None:
    """Import without the collector, since imports make many objects and next to no garbage."""
    gc.disable()
    _module_of(command)
    gc.freeze()
    gc.enable()


class _Notes(logging.Handler):
    """Looks up the stream each time, because the live display swaps it to stay below the text."""

    def __init__(self, to_stdout: bool) -> None:
        super().__init__()
        self._to_stdout = to_stdout

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stdout if self._to_stdout else sys.stderr, flush=True)


def _prepare_process(command: str, leads: bool) -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    follow_parent(save_as_an_orphan if command == "train" else None)
    if command == "train":
        listen_for_signals(deferred=has_launcher())
    elif command != "serve" and "RANK" not in os.environ:
        interrupt_on_signals()
    # The other commands keep standard output for their result.
    logs_to_stdout = command in ("train", "prepare", "report", "serve", "score")
    sys.stderr = as_log(sys.stderr)
    is_help = command not in _COMMANDS or {"-h", "--help"} & set(sys.argv)
    if logs_to_stdout or is_help or command == "doctor":
        sys.stdout = as_log(sys.stdout)
    if has_launcher():
        name_process(f"shoal-rank-{os.environ['RANK']}")
    log = logging.getLogger("shoal")
    log.handlers[:] = [_Notes(logs_to_stdout)] if leads else []
    log.setLevel(logging.INFO if leads else logging.NOTSET)
    log.propagate = not leads


def main() -> None:
    arguments, leads = sys.argv[1:], os.environ.get("RANK", "0") == "0"
    if (command := "".join(arguments[:1])) == "train":
        restart_with_them()
    _prepare_process(command, leads)
    try:
        if command in _COMMANDS or Job.among(arguments):
            _load(command if command in _COMMANDS else "eval")
        if command == "train" and "RANK" not in os.environ and warm.split_off():
            arguments, leads = sys.argv[1:], os.environ["RANK"] == "0"
            _prepare_process(command, leads)
        failure = run(arguments)
    except (Exception, KeyboardInterrupt) as error:
        if (failure := failure_of(error, command)) is None:
            raise
    ignore_signals()
    if failure is not None:
        _leave(failure, leads)
    gc.freeze()  # The collections at exit would look through all the libraries.


def _leave(failure: Failure, leads: bool) -> NoReturn:
    if has_launcher():
        hand_over(failure)
    elif has_caller():
        tell_caller("failure", [failure.code, failure.message])
    elif leads or failure.code != STOPPED:
        if failure.code == 2 and not leads:
            # If rank 0 has met the same mistake, it says so, and torchrun ends us before we do.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(_ECHO_SECONDS)
        print(f"shoal: {failure.message}", file=sys.stderr)
    if has_launcher() or failure.code in (1, 130):
        sys.stdout.flush()
        leave_at_once(failure.code)  # Closing the process group would wait for stuck peers.
    sys.exit(failure.code)
