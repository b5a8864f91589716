"""Renders messages by a model's chat template, and finds what the assistant writes in a turn."""

import re
from collections.abc import Collection, Sequence
from datetime import date
from difflib import SequenceMatcher
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from shoal.data.chat.messages import (
    CLOSE_THINKING,
    CONTEXT,
    OPEN_THINKING,
    PARTS,
    Message,
    has_reasoning,
    inline_reasoning,
)
from shoal.data.chat.shapes import Chat
from shoal.data.hub import import_transformers
from shoal.data.text import Tokenizer

HIDES_THINKING = "\0hides thinking"
"""An option of a chat, by which the template is kept from cutting the answer's reasoning."""

_MARK, _HIDDEN = "\ue000\ue001", "\ue000\ue002"  # Of Unicode's private use, so no chat has them.
_QUESTION, _ANSWER = {"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}
_CALL = {"id": "call00000", "type": "function", "function": {"name": "a", "arguments": {}}}
_BARE = Chat("a question", [], None, {})
_DATE = re.compile(r"""strftime_now\(\s*(['"])([^'"]*)\1\s*\)""")
_MARKER = r"<[^<>\s]{1,60}>|\[[^\[\]\s]{2,60}\]"
_UNFINISHED_MARKER = re.compile(r"[<\[][^<>\[\]\s]*\Z")
_EMPTY_THINKING = re.compile(rf"\A\s*({OPEN_THINKING})?\s*{CLOSE_THINKING}\s*")
_HEADER_CHARS = 256


class Unfit(Exception):
    """Why a template cannot hold a chat, to follow the place of the chat."""

    lost = float("inf")
    """How many of the chat's pieces it leaves out, if that is the reason."""


class Turn(NamedTuple):
    prompt: str
    answer: str
    """What the assistant writes after the prompt, up to the token that stops generation."""
    rest: str
    """What the template puts after that."""
    is_verbatim: bool = False
    """Whether the three make up the text that the template writes for the whole chat."""


def alike(*sequences: Any) -> int:
    """Return the length of what they all begin with."""
    return len(commonprefix(sequences))  # noqa: RUF071


class Renderer:
    """Runs a chat template.

    `stops` are the model's stop tokens. A template that tells the date tells `today`.
    """

    def __init__(
        self, tokenizer: Tokenizer, given: Any, stops: Collection[int], today: date
    ) -> None:
        def dated(source: str) -> str:
            return _DATE.sub(lambda call: repr(today.strftime(call[2])), source)

        if isinstance(given, list):
            given = {each["name"]: each["template"] for each in given}
        named = given if isinstance(given, dict) else {"default": given}
        sources = {name: dated(source) for name, source in named.items()}
        self.roles = tokenizer.roles() | {"chat_template": sources}
        self.knows_thinking = any(OPEN_THINKING[1:] in source for source in sources.values())
        self._tokenizer, self._added = tokenizer, tokenizer.added_tokens()
        self._stops = {self._added[n] for n in (*stops, tokenizer.end_id) if n in self._added}
        self._read: dict[str, bool] = {}
        self._headers: dict[str, str | None] = {}

    @cached_property
    def _theirs(self) -> Any:
        kind = import_transformers("reading chats").PreTrainedTokenizerFast
        return kind(tokenizer_object=self._tokenizer.backend, **self.roles)

    def _apply(self, chat: Chat, messages: Sequence[Message], asks: bool, as_parts: bool) -> str:
        shown = [{k: v for k, v in turn.items() if k not in (CONTEXT, PARTS)} for turn in messages]
        for turn in shown if as_parts else ():
            turn["content"] = [{"type": "text", "text": turn["content"] or ""}]
        options = {name: value for name, value in chat.options.items() if name != HIDES_THINKING}
        render = self._theirs.apply_chat_template
        try:
            return render(shown, chat.tools, add_generation_prompt=asks, tokenize=False, **options)
        except Exception as error:  # A template is a program, and may raise anything.
            raise Unfit(
                f"does not suit the chat template ({error!s:.200}); correct the record, or give "
                "another --chat-template."
            ) from None

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether the template reads a content only as a list of parts."""
        for as_parts in (False, True):
            try:
                if _MARK in self._apply(_BARE, [_QUESTION, _ANSWER], False, as_parts):
                    return as_parts
            except Unfit:
                continue
        return False

    def render(self, chat: Chat, messages: Sequence[Message], asks: bool = False) -> str:
        """Write the messages by the template.

        With `asks`, the text goes up to where the assistant begins.
        """
        return self._apply(chat, messages, asks, self._takes_parts)

    def attempt(self, chat: Chat, messages: Sequence[Message]) -> str:
        """Render the messages, or return nothing if the template refuses them."""
        try:
            return self.render(chat, messages)
        except Unfit:
            return ""

    def question(self, text: str) -> str:
        return self.render(_BARE, [{"role": "user", "content": text}], asks=True)

    def reads(self, field: str) -> bool:
        """Return whether this field of a message changes the text."""
        if field not in self._read:
            plain, given = (
                self.attempt(_BARE, [_QUESTION | more, _ANSWER | more])
                for more in ({}, {field: _HIDDEN})
            )
            self._read[field] = plain != given
        return self._read[field]

    def _markers_after(self, *messages: Message) -> list[str]:
        """Return the added tokens, and what looks like one, that follow the marked content."""
        rest = self.attempt(_BARE, messages).partition(_MARK)[2]
        added = sorted((t for t in self._added.values() if t.strip() and t in rest), key=len)
        return re.findall("|".join([*map(re.escape, added[::-1]), _MARKER]), rest)

    @cached_property
    def end_marker(self) -> str | None:
        """What ends an answer, if anything does. The tokenizer may lack it."""
        last = self._markers_after(_QUESTION, _ANSWER)
        earlier = self._markers_after(_QUESTION, _ANSWER, _QUESTION)
        closing = last[: alike(last, earlier)] or last  # The end of the whole text is left out.
        of_question = self._markers_after(_QUESTION | {"content": _MARK})[:1]
        known = self._stops, of_question, self._added.values(), closing
        return next((marker for some in known for marker in closing if marker in some), None)

    @cached_property
    def end(self) -> str:
        """The token with which the assistant ends a last answer."""
        marker = self.end_marker
        return marker if marker and marker in self._added.values() else self._tokenizer.end_token

    @cached_property
    def _endings(self) -> re.Pattern[str]:
        """Matches a row of stop tokens, with the first as its group."""
        one = "|".join(map(re.escape, sorted({*self._stops, self.end}, key=len, reverse=True)))
        at_the_end = "" if self.end_marker else r"\s*\Z"  # Any other is part of the content.
        return re.compile(rf"({one})(?:\s*(?:{one}))*{at_the_end}")

    def _end_before(self, role: str | None) -> str:
        """Return the end of an unclosed answer: the next header, if the model stops there."""
        if role and role not in self._headers:
            asking = _ANSWER | {"tool_calls": [_CALL]} if role == "tool" else _ANSWER
            own = self._markers_after(_QUESTION, asking)
            later = self._markers_after(_QUESTION, asking, _QUESTION | {"role": role})[len(own) :]
            self._headers[role] = later[0] if later and later[0] in self._stops else None
        return self._headers.get(role or "") or self.end

    def turn(self, chat: Chat, messages: Sequence[Message], next_role: str | None) -> Turn:
        """Render the last of the `messages` as it would be generated after the others."""
        *before, message = messages
        whole = self._whole(chat, messages)
        if before:
            prompt = self.render(chat, before, asks=True)
        else:
            opening = self.render(chat, [_ANSWER]).partition(_MARK)[0]
            prompt = opening[: alike(opening, whole)]
        if whole.startswith(prompt):
            written, unwritten = whole[len(prompt) :], ""
        else:
            written, unwritten = self._apart(chat, messages)
        is_open = prompt.rstrip().endswith(OPEN_THINKING)
        if chat.options.get(HIDES_THINKING) and inline_reasoning(message)[0]:
            written = _EMPTY_THINKING.sub("", written)  # The template saw no reasoning.
        if has_reasoning(message):
            is_closed = unwritten.strip() or prompt.rstrip().endswith(CLOSE_THINKING)
            closings = max(1, (message["content"] or "").count(CLOSE_THINKING))
            if (is_closed and not is_open) or written.count(CLOSE_THINKING) > closings:
                raise Unfit(
                    "has reasoning, for which the chat template's prompt leaves no room; remove "
                    'it, correct "chat_template_kwargs", or give another --chat-template.'
                )
        if is_open and CLOSE_THINKING in written:
            written = re.sub(rf"\A\s*{OPEN_THINKING}\s*", "", written)
        elif is_open and unwritten:
            written = f"\n{CLOSE_THINKING}\n\n{written}"
        if endings := list(self._endings.finditer(written)):
            end = endings[-1].end(1)
            return Turn(prompt, written[:end], written[end:], prompt + written == whole)
        return Turn(prompt, written.rstrip() + self._end_before(next_role), "")

    def up_to_the_end(self, chat: Chat, messages: Sequence[Message]) -> str:
        """Return the prompt and the answer of a turn that `is_verbatim`, by a single rendering."""
        whole = self._whole(chat, messages)
        return whole[: max((ending.end(1) for ending in self._endings.finditer(whole)), default=0)]

    def _whole(self, chat: Chat, messages: Sequence[Message]) -> str:
        *before, message = messages
        if not (chat.options.get(HIDES_THINKING) and message["content"]):
            return self.render(chat, messages)
        hidden = message | {"content": message["content"].replace(CLOSE_THINKING, _HIDDEN)}
        return self.render(chat, [*before, hidden]).replace(_HIDDEN, CLOSE_THINKING)

    def _apart(self, chat: Chat, messages: Sequence[Message]) -> tuple[str, str]:
        """Align a chat with a prompt that it does not begin with, at the assistant's header.

        Return what each has after it: the answer, and such as the prompt's opening of reasoning.
        """
        *before, previous, message = messages
        before.append(previous | {"content": (previous["content"] or "") + _MARK})
        prompt, whole = self.render(chat, before, asks=True), self._whole(chat, [*before, message])
        if _MARK in prompt and _MARK in whole:
            prompt, whole = prompt.rpartition(_MARK)[2], whole.rpartition(_MARK)[2]
        skipped = max(0, alike(prompt, whole) - _HEADER_CHARS)
        prompt, whole = prompt[skipped:], whole[skipped:]
        matcher = SequenceMatcher(None, prompt, whole[: len(prompt) + _HEADER_CHARS], False)
        left, right, size = matcher.find_longest_match()
        unfinished = _UNFINISHED_MARKER.search(prompt, left, left + size)
        if unfinished and left + size < len(prompt):
            size -= len(unfinished[0])
        return whole[right + size :], prompt[left + size :]
