"""Renders chats by a model's own template, and finds the tokens that its assistant wrote."""

import re
from bisect import bisect_right
from collections.abc import Collection, Sequence
from datetime import date
from functools import cached_property
from os.path import commonprefix
from typing import Any

from shoal.data._hub import import_transformers
from shoal.data.chat._shapes import Chat, Message
from shoal.data.text import Tokenizer
from shoal.errors import ShoalError

USUAL_TEMPLATE = """\
{%- if tools %}{{ '<|tools|>\\n' }}{{ tools | tojson }}{{ '\\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|' + message.role + '|>\\n' + message.content }}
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

_MARK = "\ue000\ue001"  # Of Unicode's private use, so that no chat has it.
_ASKING = Chat("a question", [{"role": "user", "content": "a"}], None, {})
_DATE = re.compile(r"""strftime_now\(\s*(['"])([^'"]*)\1\s*\)""")


def _alike(*sequences: Any) -> int:
    """The length of what they all begin with."""
    return len(commonprefix(sequences))  # noqa: RUF071


class ChatTemplate:
    """`stops` are the model's stop tokens. A template that tells the date tells `today`."""

    def __init__(self, tokenizer: Tokenizer, stops: Collection[int], today: date) -> None:
        def dated(source: str) -> str:
            return _DATE.sub(lambda call: repr(today.strftime(call[2])), source)

        self.tokenizer, self._stops = tokenizer, {*stops, tokenizer.end_id}
        self._roles, given = tokenizer.roles(), tokenizer.roles()["chat_template"]
        if isinstance(given, list):
            given = {each["name"]: each["template"] for each in given}
        named = given if isinstance(given, dict) else {"default": given}
        self._roles["chat_template"] = {name: dated(source) for name, source in named.items()}

    def key(self) -> object:
        """Equal for templates that give the same tokens and targets."""
        return [self.tokenizer.digest, self._roles, sorted(self._stops)]

    @cached_property
    def _renderer(self) -> Any:
        kind = import_transformers("reading chats").PreTrainedTokenizerFast
        return kind(tokenizer_object=self.tokenizer.backend, **self._roles)

    def render(self, chat: Chat, messages: Sequence[Message], asks: bool = False) -> str:
        """With `asks`, up to where the assistant begins."""
        render = self._renderer.apply_chat_template
        try:
            return render(
                list(messages),
                chat.tools,
                add_generation_prompt=asks,
                tokenize=False,
                **chat.options,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ShoalError(
                f"{chat.where} does not suit the chat template ({error!s:.200}); correct the "
                "record, or give another --chat-template."
            ) from None

    def question(self, text: str) -> list[int]:
        return self.tokenizer.encode(
            self.render(_ASKING, [{"role": "user", "content": text}], True)
        )

    def _token_after_answer(self, *later: Message) -> int | None:
        answer = {"role": "assistant", "content": _MARK}
        rest = self.render(_ASKING, [*_ASKING.messages, answer, *later]).rpartition(_MARK)[2]
        first = self.tokenizer.encode(rest.lstrip())[:1]
        return next(
            (t for t in first if t in self.tokenizer.backend.get_added_tokens_decoder()), None
        )

    @cached_property
    def end_of_turn(self) -> int:
        """The token with which the assistant ends a last answer."""
        return self.tokenizer.end_id if (token := self._token_after_answer()) is None else token

    @cached_property
    def _ends(self) -> set[int | None]:
        if (last := self._token_after_answer()) is None:  # What follows an earlier one is a header.
            return set(self._stops)
        return {*self._stops, last, self._token_after_answer(*_ASKING.messages)}

    def _whole(self, chat: Chat, messages: Sequence[Message]) -> str:
        text = self.render(chat, messages)
        if any("tool_calls" in message for message in messages):
            silent = [{k: v for k, v in turn.items() if k != "tool_calls"} for turn in messages]
            if text == self._attempt(chat, silent):
                raise ShoalError(
                    f"{chat.where} has a tool call, which the chat template leaves out; write the "
                    "call as the message's content, or give another --chat-template."
                )
        return text

    def _attempt(self, chat: Chat, messages: Sequence[Message], asks: bool = False) -> str:
        """Nothing, if the template refuses such a part of a chat."""
        try:
            return self.render(chat, messages, asks)
        except ShoalError:
            return ""

    def sequences(self, chat: Chat) -> list[list[int]]:
        """A chat's tokens, or a pair's two. A target `t` is given as `~t`."""
        if not chat.answers:
            return [self._with_targets(chat)]
        # As in TRL, a pair is scored on all that follows its prompt.
        prompt = self.tokenizer.encode(self.render(chat, chat.messages, asks=True))
        both = [self.tokenizer.encode(self._whole(chat, chat.messages + a)) for a in chat.answers]
        start = _alike(prompt, *both)
        return [tokens[:start] + [~token for token in tokens[start:]] for tokens in both]

    def _with_targets(self, chat: Chat) -> list[int]:
        messages = chat.messages
        text = self._whole(chat, messages)
        encoded = self.tokenizer.backend.encode(text, add_special_tokens=False)
        tokens, ends = encoded.ids, [end for _, end in encoded.offsets]
        marked = list(tokens)
        for turn, message in enumerate(messages):
            is_blank = not (message["content"].strip() or "tool_calls" in message)
            if message["role"] != "assistant" or message.get("weight") == 0 or is_blank:
                continue
            first = bisect_right(ends, self._start(chat, turn, text))
            is_last = turn == len(messages) - 1
            own = (text if is_last else self._attempt(chat, messages[: turn + 1])).rstrip()
            is_stable = bool(own) and text.startswith(own)
            own_end = bisect_right(ends, _alike(own, text))
            stop = self._turn_end(tokens, first, own_end) if is_stable else None
            if stop is None and not is_last:
                following = bisect_right(ends, self._content_start(chat, turn + 1, text))
                stop = self._turn_end(tokens, first, following)
            if stop is None and is_last:
                marked, own_end = [*marked[:own_end], self.tokenizer.end_id], own_end + 1
            stop = stop or own_end
            marked[first:stop] = [~t if t >= 0 else t for t in marked[first:stop]]
        return marked

    def _start(self, chat: Chat, turn: int, text: str) -> int:
        """Where the generation prompt of an assistant's turn ends in the whole chat's `text`."""
        asking = self._attempt(chat, chat.messages[:turn], asks=True)
        alike = _alike(asking, text)
        if asking and alike == len(asking):
            return alike
        # The prompt opens something that this turn lacks, such as thinking; or the template writes
        # earlier turns differently once there are later ones.
        before = _alike(asking, self._attempt(chat, chat.messages[:turn]))
        return alike if alike > before else self._content_start(chat, turn, text)

    def _content_start(self, chat: Chat, turn: int, text: str) -> int:
        messages = list(chat.messages)
        kept = {k: v for k, v in messages[turn].items() if k in ("role", "name", "tool_call_id")}
        messages[turn] = {**kept, "content": _MARK}
        if _MARK not in (other := self.render(chat, messages)):
            raise ShoalError(
                f"{chat.where} has a turn of the {kept['role']} that the chat template leaves out; "
                "remove it, or give another --chat-template."
            )
        return _alike(other, text)

    def _turn_end(self, tokens: list[int], first: int, bound: int) -> int | None:
        """Just after the last end-of-turn token before `bound`, or the first of a row of them."""
        found = None
        for place in reversed(range(first, bound)):
            if tokens[place] in self._ends:
                found = place + 1
            elif found and self.tokenizer.decode([tokens[place]]).strip():
                break
        return found
