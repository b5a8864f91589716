"""Turns chats into tokens by a model's own template, and marks those that are targets."""

import sys
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from datetime import date
from functools import partial
from typing import NamedTuple

from tokenizers import Encoding

from shoal.data.chat.mappings import THINKING_ON
from shoal.data.chat.messages import CONTEXT, PARTS, REASONING, has_surrogate
from shoal.data.chat.renderer import Renderer, Unfit, alike
from shoal.data.chat.shapes import Chat, as_context
from shoal.data.chat.turns import Layouts, Passage
from shoal.data.text import SHORT_TEXT, Tokenizer, leading_tokens
from shoal.errors import ShoalError

USUAL_TEMPLATE = """\
{%- if tools %}{{ '<|tools|>\\n' }}{{ tools | tojson }}{{ '\\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|' + message.role + '|>\\n' }}
    {%- set reasoning = message.reasoning_content or message.thinking or message.reasoning %}
    {{- '<think>' + reasoning + '</think>' if reasoning }}{{ message.content }}
    {%- for call in message.tool_calls or [] %}<|call|>{{ call.function | tojson }}{% endfor %}
    {{- eos_token if message.role == 'assistant' }}{{ '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"""
"""For a tokenizer that has none. It needs no new tokens."""
PLAIN_TEMPLATE = """\
{%- for message in messages %}
    {{- message.content }}
    {{- eos_token if message.role == 'assistant' and not message.content.endswith(eos_token) }}
{%- endfor %}"""

_READ = ("role", "content", "tool_calls", "tool_call_id", *REASONING, CONTEXT, PARTS)
_BLOCK_CHATS, _BLOCK_CHARS = 256, 1 << 18


class _Draft(NamedTuple):
    """A chat that is laid out, and has yet to be encoded."""

    chat: Chat
    passages: list[Passage]
    encodings: list[Encoding | None]
    """Those of the passages that cannot be encoded in a batch."""


class ChatTemplate:
    """A tokenizer's chat template, which gives a chat's tokens and targets.

    `stops` are the model's stop tokens. A template that tells the date tells `today`.
    """

    def __init__(self, tokenizer: Tokenizer, stops: Collection[int], today: date) -> None:
        self.tokenizer, self._stops = tokenizer, sorted({*stops, tokenizer.end_id})
        self._renderer = Renderer(tokenizer, tokenizer.kept["chat_template"], stops, today)
        plain = tokenizer.decode(tokenizer.opening) + PLAIN_TEMPLATE
        self._of_messages = Layouts(self._renderer)
        self._of_texts = Layouts(Renderer(tokenizer, plain, stops, today))

    def key(self) -> object:
        """Return a cache key, equal for templates that give the same tokens and targets."""
        return [self.tokenizer.digest, self._renderer.roles, self._stops]

    @property
    def end_marker(self) -> str | None:
        """What the template ends an answer with, if anything. The tokenizer may lack it."""
        return self._renderer.end_marker

    @property
    def end_of_turn(self) -> int:
        """The token with which the assistant ends a last answer."""
        return self.tokenizer.backend.token_to_id(self._renderer.end)

    def question(self, text: str) -> list[int]:
        try:
            return self.tokenizer.encode(self._renderer.question(text))
        except Unfit as unfit:
            raise ShoalError(f"a question {unfit}") from None

    def prompt(self, chat: Chat) -> list[int]:
        """Return the tokens of a chat, up to where the assistant begins its answer."""
        try:
            return self._encoded(self._renderer.render(chat, chat.messages, True), sys.maxsize).ids
        except Unfit as unfit:
            raise ShoalError(f"{chat.where} {unfit}") from None

    def unread(self, chat: Chat) -> Iterator[str]:
        """Name the fields of the record and of its messages that do not reach the model."""
        yield from chat.unread
        for messages in (chat.messages, *chat.answers):
            for message in messages:
                known = (*_READ, "name") if message["role"] == "tool" else _READ
                others = (name for name in message if name not in known)
                yield from (f"messages.{n}" for n in others if not self._renderer.reads(n))

    def sequences(self, chat: Chat, limit: int = sys.maxsize) -> list[list[int]]:
        """Return the tokens of a chat's samples, or of a pair's two. A target `t` is given as `~t`.

        A sequence that is over `limit` ends one token past it, and may be the last to be given.
        A chat whose answer is labelled bad has none.
        """
        ((_, sequences),) = self.sequences_of([chat], limit)
        return sequences

    def sequences_of(
        self, chats: Iterable[Chat], limit: int
    ) -> Iterator[tuple[Chat, list[list[int]]]]:
        """Give each chat with its `sequences`.

        The tokenizer needs no interpreter, so it encodes a block while the next one is laid out.
        """
        encode = partial(self.tokenizer.backend.encode_batch, add_special_tokens=False)
        earlier: Iterable[tuple[Chat, list[list[int]]]] = ()
        with ThreadPoolExecutor(1) as thread:
            for block in self._blocks(chats, limit):
                texts = [
                    passage.text
                    for draft in block
                    for passage, encoding in zip(draft.passages, draft.encodings, strict=True)
                    if encoding is None
                ]
                batch = thread.submit(encode, texts)
                yield from earlier
                earlier = _finished(block, batch, limit)
            yield from earlier

    def _blocks(self, chats: Iterable[Chat], limit: int) -> Iterator[list[_Draft]]:
        block, chars = list[_Draft](), 0
        for chat in chats:
            try:
                lay_out = self._pair if chat.answers else self._passages
                passages = [] if chat.is_bad else lay_out(chat, limit)
                encodings = [
                    self._encoded(text, limit)
                    if len(text := passage.text) > SHORT_TEXT or has_surrogate(text)
                    else None
                    for passage in passages
                ]
            except Unfit as unfit:
                raise ShoalError(f"{chat.where} {unfit}") from None
            block.append(_Draft(chat, passages, encodings))
            chars += sum(len(passage.text) for passage in passages)
            if len(block) == _BLOCK_CHATS or chars > _BLOCK_CHARS:
                yield block
                block, chars = [], 0
        yield block

    def _passages(self, chat: Chat, limit: int) -> list[Passage]:
        fitting = limit // 2

        def is_full(prompt: str) -> bool:
            nonlocal fitting
            if len(prompt) < 2 * fitting:  # Counting only as it doubles keeps the time linear.
                return False
            if len(self._encoded(prompt, limit)) > limit:
                return True
            fitting = len(prompt)
            return False

        return (self._of_texts if chat.is_text else self._of_messages).passages(chat, is_full)

    def _encoded(self, text: str, limit: int) -> Encoding:
        try:
            return leading_tokens(self.tokenizer.backend, text, limit)
        except TypeError:  # What the tokenizers library says of text that is not Unicode.
            raise Unfit("has half of a surrogate pair; mend its \\u escape.") from None

    def _pair(self, chat: Chat, limit: int) -> list[Passage]:
        """Lay out the two sides, and then their prompt, unless there is nothing to score."""
        both, prompts = [], set()
        for answer in chat.answers:
            side = replace(chat, messages=[*as_context(chat.messages), *answer])
            if not (passages := self._passages(side, limit)):
                return []
            if passages[1:]:
                raise Unfit(
                    "has an answer of several turns, which the chat template cannot write as one "
                    "text; move all its turns but the last into the prompt."
                )
            if not (passage := passages[0]).targets:
                return [passage] * 2
            ends_in_answer = answer[-1]["role"] == "assistant" and CONTEXT not in answer[-1]
            if ends_in_answer and not passage.is_cut:
                passage.targets[-1] = passage.targets[-1][0], len(passage.text)
            both.append(passage)
            prompts.add(passage.text[: passage.prompt_chars])
        if len(prompts) > 1:  # Only one side has reasoning, and has had the prompt for that.
            if (options := {**THINKING_ON, **chat.options}) == chat.options:
                raise Unfit("has answers for which the chat template writes two prompts; drop it.")
            return self._pair(replace(chat, options=options), limit)
        return [*both, Passage(prompts.pop())]


def _finished(
    block: list[_Draft], batch: Future[list[Encoding]], limit: int
) -> Iterator[tuple[Chat, list[list[int]]]]:
    encoded = iter(batch.result())
    for chat, passages, encodings in block:
        sequences = [
            _marked(next(encoded) if encoding is None else encoding, passage, limit)
            for passage, encoding in zip(passages, encodings, strict=True)
        ]
        yield chat, _scored(chat, *sequences) if chat.answers and sequences[2:] else sequences


def _marked(encoding: Encoding, passage: Passage, limit: int) -> list[int]:
    def end_of(place: int) -> int:
        return encoding.token_to_chars(place)[1]

    tokens, places = encoding.ids[: limit + 1], range(len(encoding))
    for start, end in passage.targets:
        first = bisect_right(places, start, key=end_of)
        stop = bisect_left(places, end, key=end_of) + 1
        tokens[first:stop] = [token if token < 0 else ~token for token in tokens[first:stop]]
    return tokens


def _scored(chat: Chat, *sequences: list[int]) -> list[list[int]]:
    """Score each side as TRL does, from where either leaves the prompt's tokens to its end."""
    both, start = [*sequences[:2]], alike(*sequences)
    for tokens, answer in zip(both, chat.answers, strict=True):
        if PARTS not in answer[0] and CONTEXT not in answer[0]:
            first = next((n for n, token in enumerate(tokens) if token < 0), start)
            tokens[start:first] = [~token for token in tokens[start:first]]
    return both
