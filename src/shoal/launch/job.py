"""A command whose options have been parsed, as one process hands it to another."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from shoal.children import SHOAL

_MARK = "--job-as-json"
_LONGEST_ARGUMENT = 1 << 16  # Linux allows twice that.


@dataclass(frozen=True)
class Job:
    command: str
    subject: str
    """The recipe to train or to plan for, or the run or model to use."""
    options: dict[str, Any]
    """Only those that were given, in a table like a config file's."""
    typed: Sequence[str] = ()
    """The command line that it came from, if any, for messages to repeat."""

    def with_options(self, **options: Any) -> Self:
        return replace(self, options=self.options | options)

    def arguments(self) -> list[str]:
        """Return the arguments with which Python does the job."""
        text = json.dumps(asdict(self))
        starts = range(0, len(text), _LONGEST_ARGUMENT)
        return [*SHOAL, self.command, _MARK, *(text[n : n + _LONGEST_ARGUMENT] for n in starts)]

    @classmethod
    def among(cls, arguments: Sequence[str]) -> Self | None:
        """Return the job that these arguments of the shoal command hold, if they hold one."""
        return cls(**json.loads("".join(arguments[2:]))) if _MARK in arguments[1:2] else None
