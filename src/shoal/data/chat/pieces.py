"""Checks that a template writes every piece of a chat, whatever the template.

A piece's own text proves nothing: a template may escape it, or have the same words elsewhere. So
the chat is rendered once more, with a tag of its own at both ends of each piece.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shoal.data.chat.messages import (
    CLOSE_THINKING,
    OPEN_THINKING,
    REASONING,
    Message,
    inline_reasoning,
    reasoning_field,
)
from shoal.data.chat.renderer import Unfit
from shoal.data.chat.shapes import Chat

_TAG = re.compile(r"zqx(\d+)xqz")
_OWNERS = {"user": "a user's", "assistant": "an assistant's", "tool": "a tool's"}


class Pieces:
    """Tags a chat's texts, so that they can be found in what a template writes.

    `tagged` is the chat with its tags. `learned` are the places of the turns to be learned.
    """

    def __init__(self, chat: Chat, learned: Sequence[int]) -> None:
        self._names: list[str] = []
        self._keys: set[int] = set()
        self._ends = [0]
        """How many tags there are up to the end of each learned turn."""
        tools, messages, places = chat.tools and list(map(self._tool, chat.tools)), [], {*learned}
        for place, message in enumerate(chat.messages):
            messages.append(self._message(message, place + 1, place in places))
            if place in places:
                self._ends.append(len(self._names))
        self.tagged = replace(chat, messages=messages, tools=tools)

    def require(self, text: str, first: int, last: int) -> None:
        """Require in `text` the learned turns `first` to `last`, and what leads up to them."""
        wanted = range(self._ends[first], self._ends[last + 1])
        found = set(map(int, _TAG.findall(text)))
        # A template that expects arguments as text prints an object as Python does.
        found -= self._keys & set(map(int, re.findall(rf"\{{'{_TAG.pattern}", text)))
        if lost := list(dict.fromkeys(self._names[tag] for tag in wanted if tag not in found)):
            unfit = Unfit(
                f"has {lost[0]}, which the chat template leaves out; write it into a content that "
                "the template keeps, remove it, or give another --chat-template."
            )
            unfit.lost = len(lost)
            raise unfit

    def _tagged(self, text: Any, name: str) -> Any:
        if not isinstance(text, str) or not text.strip():
            return text
        self._names += [name, name]
        return f"zqx{len(self._names) - 2}xqz{text}zqx{len(self._names) - 1}xqz"

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(function := tool.get("function"), dict):
            return tool | {"type": self._tagged(tool.get("type"), 'a tool in "tools"')}
        name = f'the tool {function.get("name")!s:.40} in "tools"'
        named = {
            k: self._tagged(function[k], name) for k in ("name", "description") if k in function
        }
        match function:
            case {"parameters": {"properties": dict(properties)} as schema}:
                own = {self._tagged(key, name): value for key, value in properties.items()}
                named["parameters"] = {**schema, "properties": own}
        return tool | {"function": function | named}

    def _message(self, message: Message, number: int, is_learned: bool) -> Message:
        """Word the refusal of a template that drops what an earlier turn said on its way."""
        tagged, (reasoning, content) = dict(message), inline_reasoning(message)
        role, where = message["role"], f"(message {number})"
        owner = _OWNERS.get(role, f"a {role}")
        if is_learned or "tool_calls" not in message:
            tagged["content"] = self._tagged(content, f"{owner} message {where}")
        if is_learned and reasoning:
            reasoning = self._tagged(reasoning, f"reasoning {where}")
            tagged["content"] = f"{OPEN_THINKING}{reasoning}{CLOSE_THINKING}{tagged['content']}"
        if is_learned and (field := reasoning_field(message)):
            reasoning = self._tagged(message[field], f"reasoning {where}")
            tagged |= {name: reasoning for name in REASONING if name in message}
        if calls := message.get("tool_calls"):
            tagged["tool_calls"] = [
                self._call(call, f"{'a further' if place else 'a'} tool call {where}")
                for place, call in enumerate(calls)
            ]
        return tagged

    def _call(self, call: dict[str, Any], name: str) -> dict[str, Any]:
        function = {"name": self._tagged(call["function"]["name"], name)}
        self._keys.add(len(self._names))
        arguments, name = call["function"]["arguments"].items(), f"arguments of {name}"
        function["arguments"] = {self._tagged(k, name): self._tagged(v, name) for k, v in arguments}
        return call | {"function": function}
