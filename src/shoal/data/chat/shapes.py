"""Turns the shapes in which chats and pairs are published into one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from shoal.data.chat.messages import (
    CONTEXT,
    Message,
    Mistake,
    Record,
    messages_of,
    parsed,
    text_of,
    tidied,
    tools_of,
    truth_of,
)
from shoal.errors import ShoalError

WHOLE = ("messages", "conversations", "conversation")
_TURNS = (("prompt", "completion"), ("instruction", "output"))
_SIDES = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"))
_REJECTED = ("rejected_response", "rejected_messages")
"""In ms-swift's files, what stands against the chat's own last answer."""
_PROMPTS = ("prompt", "instruction", "question", "input", *WHOLE)
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
FIELDS = (*_SIDES[0], "input", *WHOLE, *(name for both in _TURNS for name in both))


@dataclass(frozen=True)
class Chat:
    """One record's messages.

    With `answers`, a pair: `messages` is the prompt, and they are chosen and rejected.
    """

    where: str
    messages: list[Message]
    tools: list[Any] | None
    options: Mapping[str, Any]
    """Further variables for the template."""
    answers: tuple[list[Message], ...] = ()
    is_text: bool = False
    """Whether it came as whole texts, which spell out their own roles and take no template."""
    is_bad: bool = False
    """Whether its label says that the answer is not to be taught."""
    unread: tuple[str, ...] = ()
    """The record's other fields."""


def is_pair(record: Record) -> bool:
    named = any(name in record for both in _SIDES for name in both)
    return named or any(record.get(name) for name in _REJECTED)


def is_chat(record: Record) -> bool:
    has_turns = any(all(name in record for name in both) for both in _TURNS)
    return has_turns or is_pair(record) or any(name in record for name in WHOLE)


def chat_of(record: Record, fields: tuple[str, str] | None, where: str) -> Chat:
    """Read a tidied record. `fields` are those of its prompt and completion, if they are named."""
    try:
        return _Fields(record).chat(fields, where)
    except Mistake as mistake:
        raise ShoalError(f"{where} {mistake}") from None


class _Fields:
    """Reads a record's fields, and notes which."""

    def __init__(self, record: Record) -> None:
        self._record, self._read = dict(record), set[str]()
        if "preferred_output" in record and isinstance(record.get("input"), dict):  # OpenAI's
            self._record |= tidied(self._record.pop("input"))

    def _get(self, name: str) -> Any:
        self._read.add(name)
        return self._record.get(name)

    def _field(self, name: str) -> Any:
        if name not in (record := self._record):
            others = f"has {', '.join(record):.200}" if record else "is empty"
            raise Mistake(f'has no "{name}" (it {others}); add it, or remove the record.')
        return self._get(name)

    def _first(self, names: tuple[str, ...]) -> str | None:
        return next((name for name in names if name in self._record), None)

    def chat(self, fields: tuple[str, str] | None, where: str) -> Chat:
        if fields is None and is_pair(self._record):
            chat = self._pair(where)
        else:
            messages = self._conversation(fields)
            chat = Chat(where, messages, None, {}, is_bad=self._is_bad(messages[-1]["content"]))
        for name in (name for name in _MEDIA if name not in self._read and self._record.get(name)):
            raise Mistake(f'has "{name}", and only text can be trained on; remove the field.')
        messages, tools, options = chat.messages, chat.tools, chat.options
        if not chat.is_text:
            system = {"role": "system", "content": text_of(self._get("system"), "system")}
            if system["content"].strip() and system != messages[0]:
                messages = [system, *messages]
            tools = tools_of(self._get("tools") or self._get("functions"))
            options = parsed(self._get("chat_template_kwargs") or {}, "chat_template_kwargs", dict)
        filled = (name for name, value in self._record.items() if value not in ("", [], {}))
        unread = tuple(name for name in filled if name not in self._read)
        return replace(chat, messages=messages, tools=tools, options=options, unread=unread)

    def _is_bad(self, answer: str) -> bool:
        """Read the rating of TRL's, ms-swift's and LLaMA-Factory's unpaired preferences."""
        name = self._first(("kto_tag", "label")) or "label"
        label = str(self._record.get(name)).strip().casefold()
        if name in self._read or label == answer.strip().casefold():  # It is what is answered.
            return False
        if name == "label" and label in ("0", "0.0", "-1"):
            raise Mistake(
                f'has the "label" {label}, which may be a class or mark a bad answer; write false '
                "for a bad answer, or rename the field."
            )
        is_bad = truth_of(label) is False or label in ("bad", "undesirable", "rejected")
        if is_bad or truth_of(label) or label in ("good", "desirable", "chosen"):
            self._read.add(name)
        return is_bad

    def _conversation(self, fields: tuple[str, str] | None) -> list[Message]:
        if fields is None:
            if whole := self._first(WHOLE):
                return messages_of(parsed(self._get(whole), whole, list), whole)
            fields = max(_TURNS, key=lambda both: sum(name in self._record for name in both))
            if not self._first(fields):
                self._field("messages")
        answer = self._turns(fields[1], "assistant")
        return [*self._prompt(fields[0]), *answer]

    def _prompt(self, name: str) -> list[Message]:
        """Read the prompt.

        Alpaca's `history` is learned, as in LLaMA-Factory; other turns are not.
        """
        prompt = self._turns(name, "user")
        if name == "instruction" and (more := text_of(self._get("input"), "input")).strip():
            prompt[-1]["content"] += f"\n\n{more}"
        earlier = parsed(self._get("history") or [], "history", list)
        if not all(isinstance(turn, list) and len(turn) == 2 for turn in earlier):
            raise Mistake('has a "history" that is not a list of [question, answer]; correct it.')
        history = [
            {"role": role, "content": text_of(text, "history")}
            for turn in earlier
            for role, text in zip(("user", "assistant"), turn, strict=True)
        ]
        return [*history, *as_context(prompt)]

    def _turns(self, name: str, role: str) -> list[Message]:
        """Read text as one turn of `role`, unless it is the JSON of a list of messages."""
        value = self._field(name)
        if isinstance(value, list | dict):
            return messages_of(value if isinstance(value, list) else [value], name)
        if name in (*WHOLE, "rejected_messages"):
            return messages_of(parsed(value, name, list), name)
        return [{"role": role, "content": text_of(value, name)}]

    def _pair(self, where: str) -> Chat:
        names = next((both for both in _SIDES if self._first(both)), None)
        asking = self._first(_PROMPTS)
        if names is None:
            chosen, name = self._conversation(None), self._first(_REJECTED) or ""
            rejected = self._turns(name, "assistant")
            if name == "rejected_response":
                asked = (n for n, turn in enumerate(chosen, 1) if turn["role"] == "user")
                start = len(chosen) - 1 if len(rejected) == 1 else max(asked, default=0)
                rejected = [*chosen[:start], *rejected]
            prompt, both = _parted(chosen, rejected)
        elif asking is None and all(isinstance(self._field(name), str) for name in names):
            return _of_texts(where, *(text_of(self._get(name), name) for name in names))
        else:
            both = [self._turns(name, "assistant") for name in names]
            if both[0][0]["role"] == "assistant":
                prompt = self._prompt(asking or "prompt")
            else:
                prompt, both = _parted(*both)
        if not prompt or any(answer[0]["role"] != "assistant" for answer in both):
            raise Mistake(
                "has a chosen and a rejected answer that do not follow one prompt; correct them."
            )
        return Chat(where, prompt, None, {}, tuple(both))


def as_context(messages: list[Message]) -> list[Message]:
    return [turn | {CONTEXT: True} if turn["role"] == "assistant" else turn for turn in messages]


def _parted(
    chosen: list[Message], rejected: list[Message]
) -> tuple[list[Message], list[list[Message]]]:
    """Split two whole conversations into the turns that they begin with, and the rest of each."""
    turns = zip(chosen[:-1], rejected[:-1], strict=False)
    prompt = [message for message, _ in takewhile(lambda two: two[0] == two[1], turns)]
    return prompt, [chosen[len(prompt) :], rejected[len(prompt) :]]


def _of_texts(where: str, chosen: str, rejected: str) -> Chat:
    """Split two whole texts where they part, with a space going to the answers as in TRL."""
    prompt = commonprefix([chosen, rejected]).removesuffix(" ")  # noqa: RUF071
    if not prompt.strip():
        raise Mistake('has no "prompt", and its two answers do not begin with one; add it.')
    answers = ([{"role": "assistant", "content": x[len(prompt) :]}] for x in (chosen, rejected))
    return Chat(where, [{"role": "user", "content": prompt}], None, {}, tuple(answers), True)
