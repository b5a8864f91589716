"""Other ways to write a chat with the same meaning, for a template that cannot hold it."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shoal.data.chat.messages import (
    CLOSE_THINKING,
    OPEN_THINKING,
    REASONING,
    Message,
    has_reasoning,
    inline_reasoning,
    reasoning_field,
)
from shoal.data.chat.renderer import HIDES_THINKING
from shoal.data.chat.shapes import Chat

Mapping = Callable[[Chat], Chat]

THINKING_ON = {"enable_thinking": True, "thinking": True}
"""The variables by which templates leave room for reasoning."""


def _of_messages(change: Callable[[Message], Message]) -> Mapping:
    return lambda chat: replace(chat, messages=[change(message) for message in chat.messages])


def _when_reasoning(**options: Any) -> Mapping:
    def mapping(chat: Chat) -> Chat:
        reasons = any(map(has_reasoning, chat.messages))
        return replace(chat, options={**options, **chat.options}) if reasons else chat

    return mapping


@_of_messages
def _developer_as_system(message: Message) -> Message:
    return message | {"role": "system"} if message["role"] == "developer" else message


def _instructions_joined(chat: Chat) -> Chat:
    messages: list[Message] = []
    for message in chat.messages:
        if messages and {messages[-1]["role"], message["role"]} <= {"system", "developer"}:
            earlier = messages.pop()
            message = earlier | {"content": f"{earlier['content']}\n\n{message['content']}"}
        messages.append(message)
    return replace(chat, messages=messages)


@_of_messages
def _arguments_as_text(message: Message) -> Message:
    def written(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = getattr(arguments, "text", None)
        text = text or json.dumps(arguments, ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": text}}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(written, calls))} if calls else message


def _calls_numbered(chat: Chat) -> Chat:
    """Give each call and its result an id of nine characters, as Mistral's templates demand."""
    messages, waiting, count = [], list[tuple[Any, str]](), 0
    for message in chat.messages:
        if calls := message.get("tool_calls"):
            waiting = [(call.get("id"), f"call{n:05}") for n, call in enumerate(calls, count)]
            numbered = [call | {"id": new} for call, (_, new) in zip(calls, waiting, strict=True)]
            message, count = message | {"tool_calls": numbered}, count + len(calls)
        elif message["role"] == "tool" and waiting:
            own = (n for n, (old, _) in enumerate(waiting) if old == message.get("tool_call_id"))
            message = message | {"tool_call_id": waiting.pop(next(own, 0))[1]}
        messages.append(message)
    return replace(chat, messages=messages)


@_of_messages
def _reasoning_in_its_field(message: Message) -> Message:
    reasoning, answer = inline_reasoning(message)
    if not reasoning or reasoning_field(message):
        return message
    return message | {"content": answer, **dict.fromkeys(REASONING, reasoning)}


@_of_messages
def _reasoning_in_content(message: Message) -> Message:
    if (name := reasoning_field(message)) is None:
        return message
    block = f"{OPEN_THINKING}\n{message[name].strip()}\n{CLOSE_THINKING}\n\n"
    rest = {key: value for key, value in message.items() if key not in REASONING}
    return rest | {"content": block + message["content"]}


@_of_messages
def _no_content_beside_calls(message: Message) -> Message:
    is_silent = "tool_calls" in message and not message["content"]
    return message | {"content": None} if is_silent else message


def mappings_for(chat: Chat, knows_thinking: bool) -> list[Mapping]:
    """List those that change the chat, in the order in which they apply.

    Reasoning goes into the content only for a template that knows the tags around it.
    """
    every = [
        _instructions_joined,
        _developer_as_system,
        _arguments_as_text,
        _calls_numbered,
        _when_reasoning(**THINKING_ON),
        _reasoning_in_its_field,
        *[_reasoning_in_content] * knows_thinking,
        _when_reasoning(**{HIDES_THINKING: True}),
        _no_content_beside_calls,
    ]
    return [mapping for mapping in every if mapping(chat) != chat]
