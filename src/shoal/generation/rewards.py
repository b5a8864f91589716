"""Calls the user's reward functions as TRL calls them, and checks what they return."""

import asyncio
import inspect
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

from shoal.data.chat import Prompt
from shoal.distributed import Group, gather_json, keeping_in_touch
from shoal.errors import ShoalError

Score = float | None


class RewardError(ShoalError):
    """A reward failed. The model is sound, so a run saves it before it stops."""


class Rewards:
    """Reward functions, by their names as FILE.py:NAME."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        self._functions = functions
        names = [name.rpartition(":")[2] for name in functions]
        is_unique = len(set(names)) == len(names)
        self._keys = [f"reward_{x}" if is_unique else f"reward_{n}" for n, x in enumerate(names, 1)]

    def __call__(
        self, prompts: Sequence[Prompt], texts: Sequence[str], tokens: Sequence[list[int]],
        group: Group,
    ) -> dict[str, list[Score]]:  # fmt: skip
        """Score answers, each with its prompt: "reward" is the sum, and of several each has a key.

        Only the group's first rank calls the functions, so they see the same lists on any layout.
        """
        found: dict[str, Any] = {}
        with keeping_in_touch(group):
            try:
                for name in self._functions if group.rank == 0 else ():
                    found[name] = self._scores(name, prompts, texts, tokens)
            except RewardError as error:
                found = {"": str(error)}
        if "" in (found := gather_json(found, group)[0]):
            raise RewardError(found[""])
        given = ([x for x in row if x is not None] for row in zip(*found.values(), strict=True))
        each = dict(zip(self._keys, found.values(), strict=True)) if len(found) > 1 else {}
        return {"reward": [math.fsum(row) if row else None for row in given], **each}

    def _scores(
        self, name: str, prompts: Sequence[Prompt], texts: Sequence[str],
        tokens: Sequence[list[int]],
    ) -> list[Score]:  # fmt: skip
        function = self._functions[name]
        fields = dict.fromkeys(field for prompt in prompts for field in prompt.others)
        given = {field: [prompt.others.get(field) for prompt in prompts] for field in fields}
        given["prompts"] = [prompt.given for prompt in prompts]
        given["completions"] = [
            text if isinstance(prompt.given, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        if "completion_ids" in inspect.signature(function).parameters:
            given["completion_ids"] = list(tokens)
        try:
            out = function(**deepcopy(given))
            out = asyncio.run(out) if inspect.iscoroutine(out) else out
        except Exception as error:  # It is a user's program, and may raise anything.
            frames = traceback.extract_tb(error.__traceback__)
            own = [f" at line {f.lineno}" for f in frames if f.filename == name.rpartition(":")[0]]
            raise RewardError(
                f"the reward {name} raised {type(error).__name__}{''.join(own[-1:])}: "
                f"{error!s:.300}; correct it, and give the command again."
            ) from None
        return _checked(name, out, prompts)


def _checked(name: str, out: Any, prompts: Sequence[Prompt]) -> list[Score]:
    cure = "return a list with a number or None for each completion."
    out = out.tolist() if hasattr(out, "tolist") else out
    if not isinstance(out, list | tuple) or len(out) != len(prompts):
        what = f"{len(out)} value(s)" if isinstance(out, list | tuple) else f"{out!r:.50}"
        raise RewardError(
            f"the reward {name} returned {what} for {len(prompts)} completion(s); {cure}"
        )
    for value, prompt in zip(out, prompts, strict=True):
        try:
            is_sound = value is None or math.isfinite(value)
        except (TypeError, ValueError, OverflowError):
            is_sound = False
        if not is_sound:
            raise RewardError(
                f"the reward {name} returned {value!r:.50} for an answer to {prompt.where}; {cure}"
            )
    return [None if value is None else float(value) for value in out]


def mean_of(scores: Sequence[Score]) -> Score:
    """Return the mean of the scores that were given."""
    given = [score for score in scores if score is not None]
    return math.fsum(given) / len(given) if given else None
