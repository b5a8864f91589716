"""Turns the shapes in which chats are published into messages, as chat templates take them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from shoal.errors import ShoalError, _one_of, _suggest

Message = dict[str, Any]
Record = Mapping[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
_WHOLE = ("messages", "conversations", "conversation")
_TURNS = (("prompt", "completion"), ("instruction", "output"))
FIELDS = ("chosen", "rejected", "input", *_WHOLE, *(name for both in _TURNS for name in both))


@dataclass(frozen=True)
class Chat:
    """With `answers`, a pair: `messages` is the prompt, and they are chosen and rejected."""

    where: str
    messages: list[Message]
    tools: list[Any] | None
    options: Mapping[str, Any]
    """Further variables for the template."""
    answers: tuple[list[Message], ...] = ()


class _Mistake(Exception):
    """What is wrong with a record, to follow the place where it is."""


def field_name(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def tidied(record: Record) -> dict[str, Any]:
    """Parquet gives each record every field, with nothing in those that it lacks."""
    return {field_name(name): value for name, value in record.items() if value is not None}


def is_pair(record: Record) -> bool:
    return "chosen" in record or "rejected" in record


def is_chat(record: Record) -> bool:
    has_turns = any(all(name in record for name in both) for both in _TURNS)
    return has_turns or is_pair(record) or any(name in record for name in _WHOLE)


def chat_of(record: Record, fields: tuple[str, str] | None, where: str) -> Chat:
    """For a tidied record. `fields` are those of its prompt and completion, if they are named."""
    try:
        json.dumps(record, ensure_ascii=False, default=str).encode()
        answers: tuple[list[Message], ...] = ()
        if fields is None and is_pair(record):
            messages, answers = _pair(record)
        else:
            messages = _conversation(record, fields)
        if _text(record.get("system"), "system").strip() and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": record["system"]}, *messages]
        tools = _parsed(record.get("tools") or record.get("functions") or [], "tools", list)
        options = _parsed(record.get("chat_template_kwargs") or {}, "chat_template_kwargs", dict)
        return Chat(where, messages, _without_nulls(tools) or None, options, answers)
    except _Mistake as mistake:
        raise ShoalError(f"{where} {mistake}") from None
    except UnicodeEncodeError:
        raise ShoalError(f"{where} has half of a surrogate pair; mend its \\u escape.") from None


def _field(record: Record, name: str) -> Any:
    if name not in record:
        others = f"has {', '.join(record):.200}" if record else "is empty"
        raise _Mistake(f'has no "{name}" (it {others}); add it, or remove the record.')
    return record[name]


def _conversation(record: Record, fields: tuple[str, str] | None) -> list[Message]:
    if fields is None:
        if whole := next((name for name in _WHOLE if name in record), None):
            return _messages(_parsed(record[whole], whole, list), whole)
        turns = sorted(_TURNS, key=lambda both: -sum(name in record for name in both))[0]
        if not any(name in record for name in turns):
            _field(record, "messages")
    prompt, completion = fields or turns
    answer = _turns(_field(record, completion), completion, "assistant")
    return [*_prompt(record, prompt), *answer]


def _prompt(record: Record, name: str) -> list[Message]:
    prompt = _field(record, name)
    if name == "instruction" and (more := _text(record.get("input"), "input")).strip():
        prompt = f"{_text(prompt, name)}\n\n{more}"
    earlier = _parsed(record.get("history") or [], "history", list)
    if not all(isinstance(turn, list) and len(turn) == 2 for turn in earlier):
        raise _Mistake('has a "history" that is not a list of [question, answer]; correct it.')
    history = [
        {"role": role, "content": _text(text, "history")}
        for turn in earlier
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]
    return [*history, *_turns(prompt, name, "user")]


def _pair(record: Record) -> tuple[list[Message], tuple[list[Message], ...]]:
    both = [_turns(_field(record, name), name, "assistant") for name in ("chosen", "rejected")]
    if both[0][0]["role"] != "assistant":  # Each is a whole conversation.
        alike = takewhile(
            lambda two: two[0] == two[1], zip(both[0][:-1], both[1][:-1], strict=False)
        )
        prompt = [message for message, _ in alike]
        both = [answer[len(prompt) :] for answer in both]
    else:
        names = ("prompt", "instruction", "question", "input", *_WHOLE)
        prompt = _prompt(record, next((name for name in names if name in record), "prompt"))
    if not prompt or any(answer[0]["role"] != "assistant" for answer in both):
        raise _Mistake(
            'has a "chosen" and a "rejected" that do not answer one prompt; correct them.'
        )
    return prompt, tuple(both)


def _turns(value: Any, name: str, role: str) -> list[Message]:
    """Text is one turn of `role`."""
    if isinstance(value, list | dict):
        return _messages(value if isinstance(value, list) else [value], name)
    return [{"role": role, "content": _text(value, name)}]


def _messages(turns: list[Any], name: str) -> list[Message]:
    if not turns or not all(isinstance(turn, dict) for turn in turns):
        example = '[{"role": "user", "content": "..."}, ...]'
        raise _Mistake(f'has a "{name}" that is not a list of messages; write it like {example}.')
    return [_message(turn, f'message {n} of "{name}"') for n, turn in enumerate(turns, 1)]


def _message(given: Record, which: str) -> Message:
    turn = tidied(given)
    named, content = turn.pop("role", turn.pop("from", None)), turn.pop("value", None)
    if named is None:
        raise _Mistake(f'has no "role" in {which}; give {_one_of(dict.fromkeys(_ROLES.values()))}.')
    if (role := _ROLES.get(field_name(named))) is None:
        cure = _suggest(field_name(named), dict.fromkeys(_ROLES.values()))
        raise _Mistake(f"has the role {named!r:.40} in {which}; {cure}")
    content, calls = turn.pop("content", content), turn.pop("tool_calls", None)
    calls = calls or turn.pop("function_call", None)
    if field_name(named) == "function_call":
        content, calls = "", content
    if content is None and not calls:
        raise _Mistake(f'has no "content" in {which}; add it, or remove the message.')
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    message = {"role": role, "content": _text(content, which), **turn}
    if calls:
        calls = _parsed(calls, "tool_calls", list | dict)
        message["tool_calls"] = [_call(c) for c in (calls if isinstance(calls, list) else [calls])]
    return message


def _call(given: Any) -> dict[str, Any]:
    """Templates take the arguments as an object, where OpenAI's files have them as text."""
    call = _without_nulls(_parsed(given, "tool_calls", dict))
    function = _parsed(call.pop("function", None) or dict(call), "tool_calls", dict)
    if not isinstance(function.get("name"), str):
        raise _Mistake('has a tool call without a "name"; add it.')
    arguments = _parsed(function.get("arguments") or {}, "arguments", dict)
    known = {"id": call["id"]} if "id" in call else {}
    return {
        **known,
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _text(value: Any, name: str) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and "text" in part for part in value):
        return "".join(_text(part["text"], name) for part in value)
    if isinstance(value, bool) or not isinstance(value, str | int | float | None):
        raise _Mistake(f"has something other than text in {name}; only text can be trained on.")
    return "" if value is None else str(value)


def _parsed(value: Any, name: str, kind: Any) -> Any:
    """Tables and some data sets keep a list or an object as its JSON."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind):
        wanted = "an object" if kind is dict else "a list"
        raise _Mistake(f'has a "{name}" that is not {wanted} in JSON; correct it.')
    return value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
