"""Turns the forms in which messages and tools are published into those that templates take."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from shoal.data.records import NESTING_CURE, is_too_deep
from shoal.errors import _one_of, _suggest

Message = dict[str, Any]
Record = Mapping[str, Any]

# Keys of a message that are for Shoal, and that no template sees.
CONTEXT = "\0context"
"""Set in an assistant's turn that is not to be learned."""
PARTS = "\0parts"
"""Each part of the content and whether it is learned, if only some are."""
REASONING = ("reasoning_content", "thinking", "reasoning")
"""The names that templates and data sets have for an assistant's reasoning."""
OPEN_THINKING, CLOSE_THINKING = "<think>", "</think>"

_CALLERS = ("function_call", "tool_call")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", *_CALLERS), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
    "tool_response": "tool",
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS, _CALL_PARTS = ("reasoning", "thinking"), ("tool_call", "tool_use")
_FLAGS = ("weight", "train", "training", "loss", "loss_weight", "loss_mask", "loss_scale")
_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_LITERALS = ("default", "const", "enum", "examples")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Mistake(Exception):
    """What is wrong with a record, to follow the place where it is."""


class Arguments(dict[str, Any]):
    """A call's arguments, with the `text` in which the file has them, if it does."""

    text: str | None = None


def field_name(name: object) -> str:
    return _spelled(str(name))


@lru_cache(256)
def _spelled(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def has_surrogate(text: str) -> bool:
    return not text.isascii() and _SURROGATE.search(text) is not None


def tidied(record: Record) -> dict[str, Any]:
    """Spell the fields' names alike, and leave out those that are null."""
    return {field_name(name): value for name, value in record.items() if value is not None}


def truth_of(value: Any) -> bool | None:
    """Read true, false, 1 or 0, also as a table's cell has it. Anything else gives None."""
    return _TRUTHS.get(str(value).strip().casefold())


def reasoning_field(message: Message) -> str | None:
    """Return the name of the field that holds the turn's reasoning, if one does."""
    for name in REASONING:
        if name in message and message[name].strip():
            return name
    return None


def inline_reasoning(message: Message) -> tuple[str, str]:
    """Split an assistant's content into the reasoning that it opens with, and the rest."""
    content = message["content"] or ""
    reasoning, closed, answer = content.partition(CLOSE_THINKING)
    if message["role"] != "assistant" or not closed:
        return "", content
    return reasoning.strip().removeprefix(OPEN_THINKING).strip(), answer.lstrip()


def has_reasoning(message: Message) -> bool:
    return bool(reasoning_field(message) or inline_reasoning(message)[0])


def messages_of(turns: list[Any], name: str) -> list[Message]:
    """Read the list of messages in the field `name`."""
    if not turns or not all(isinstance(turn, dict) for turn in turns):
        example = '[{"role": "user", "content": "..."}, ...]'
        raise Mistake(f'has a "{name}" that is not a list of messages; write it like {example}.')
    messages: list[Message] = []
    for number, given in enumerate(turns, 1):
        turn, which = tidied(given), f'message {number} of "{name}"'
        if (named := turn.pop("role", turn.pop("from", None))) is None:
            roles = _one_of(dict.fromkeys(_ROLES.values()))
            raise Mistake(f'has no "role" in {which}; give {roles}.')
        message = _message(turn, named, which)
        # ms-swift writes each call of one turn as a message of its own.
        if field_name(named) == "tool_call" and messages and messages[-1]["role"] == "assistant":
            if (CONTEXT in message) != (CONTEXT in messages[-1]):
                raise Mistake(f"marks {which} unlike the rest of its turn; mark them alike.")
            messages[-1].setdefault("tool_calls", []).extend(message.get("tool_calls", ()))
        else:
            messages.append(message)
    return messages


def _message(turn: dict[str, Any], named: Any, which: str) -> Message:
    if (role := _ROLES.get(field_name(named))) is None:
        cure = _suggest(field_name(named), dict.fromkeys(_ROLES.values()))
        raise Mistake(f"has the role {named!r:.40} in {which}; {cure}")
    content = turn.pop("content", turn.pop("value", None))
    if type(content) is str and not turn and field_name(named) not in _CALLERS:
        return {"role": role, "content": text_of(content, which)}  # The usual turn, in short.
    calls = _calls(turn.pop("tool_calls", None)) or _calls(turn.pop("function_call", None))
    if field_name(named) in _CALLERS:
        content, calls = None, _calls(content)
    turn |= {name: text_of(turn[name], which) for name in REASONING if name in turn}
    if content is None and not (calls or reasoning_field(turn)):
        raise Mistake(f'has no "content" in {which}; add it, or remove the message.')
    if role == "tool" and isinstance(content, dict | list):  # A result may be any JSON.
        is_text = content and _are_parts(content) and all(part.get("type") for part in content)
        content = content if is_text else json.dumps(content, ensure_ascii=False, default=str)
    is_learned = _flag(turn, role, which) is not False
    parts = []
    for part in map(tidied, content if _are_parts(content) else [{"text": content}]):
        kind, flag = part.get("type"), _flag(part, role, which)
        value = next((part[key] for key in ("text", "value", kind) if key in part), None)
        if kind is None or kind in _TEXT_PARTS:
            parts.append((text_of(value, which), is_learned if flag is None else flag))
        elif flag not in (None, is_learned):
            raise Mistake(f"marks a {kind} part of {which} unlike its turn; mark the whole turn.")
        elif kind in _REASONING_PARTS:
            turn[REASONING[0]] = turn.get(REASONING[0], "") + text_of(value, which)
        else:
            calls += _calls(value or part)
    if details := turn.pop("train_detail", None):
        parts = _detailed("".join(text for text, _ in parts), details, which)
    message = {"role": role, "content": "".join(text for text, _ in parts), **turn}
    flags = {flag for text, flag in parts if text.strip()}
    if calls or reasoning_field(turn) or not flags:
        flags.add(is_learned)
    if calls:
        message["tool_calls"] = calls
    if role == "assistant" and False in flags:
        message |= {PARTS: parts} if True in flags else {CONTEXT: True}
    return message


def _are_parts(content: Any) -> bool:
    def is_part(part: Any) -> bool:
        if not isinstance(part, dict):
            return False
        if (kind := part.get("type")) in _TEXT_PARTS:
            return "text" in part or "value" in part
        return kind in (*_REASONING_PARTS, *_CALL_PARTS) or (kind is None and "text" in part)

    return isinstance(content, list) and all(map(is_part, content))


def _flag(fields: dict[str, Any], role: str, which: str) -> bool | None:
    """Take the flags out of a turn or a part, and return whether it is learned, if they say."""
    truths = []
    for name, value in ((name, fields.pop(name)) for name in _FLAGS if name in fields):
        if role != "assistant":
            # Some data sets give every turn a weight, and mean only the assistant's.
            if name != "weight" and truth_of(value) is not False:
                raise Mistake(
                    f'has "{name}" on in {which}, and only an assistant\'s turn can be learned; '
                    "turn it off, or remove it."
                )
        elif (truth := truth_of(value)) is None:
            raise Mistake(
                f'has the "{name}" {value!r:.40} in {which}, and a turn is either learned or not; '
                "give 1 or 0."
            )
        else:
            truths.append(truth)
    return all(truths) if truths else None


def _detailed(content: str, details: Any, which: str) -> list[tuple[str, bool]]:
    """Cut a content at Axolotl's `train_detail`, whose ends are inclusive."""
    parts, done = [], 0
    for detail in parsed(details, "train_detail", list):
        match detail:
            case {"begin_offset": int(start), "end_offset": int(last), "train": bool(flag)} if (
                done <= start <= last
            ):
                parts += [(content[done:start], False), (content[start : last + 1], flag)]
                done = last + 1
            case _:
                raise Mistake(
                    f'has a broken "train_detail" in {which}; give each range, in order, a '
                    '"begin_offset", an "end_offset" and "train".'
                )
    return [*parts, (content[done:], False)]


def _calls(given: Any) -> list[dict[str, Any]]:
    calls = parsed(given or [], "tool_calls", list | dict)
    return [_call(call) for call in (calls if isinstance(calls, list) else [calls])]


def _call(given: Any) -> dict[str, Any]:
    call = tidied(parsed(given, "tool_calls", dict))
    function = tidied(parsed(call.pop("function", None) or call, "tool_calls", dict))
    if not isinstance(function.get("name"), str):
        raise Mistake('has a tool call without a "name"; add it.')
    others = [name for name in {**call, **function} if name not in ("name", "id", "type", "index")]
    names = [name for name in _ARGUMENTS if name in function]
    if len(names) > 1 or (others and not names):
        raise Mistake(
            f'has a tool call with "{[*names[1:], *others][0]:.40}"; put all that the tool takes '
            'under "arguments".'
        )
    written = function[names[0]] if names else None
    arguments = Arguments(parsed(written or {}, "arguments", dict))
    arguments.text = written if isinstance(written, str) else None
    known = {"id": call["id"]} if "id" in call else {}
    function = {"name": function["name"], "arguments": arguments}
    return {**known, "type": "function", "function": function}


def tools_of(given: Any) -> list[Any] | None:
    """Read a list of tools, and wrap a bare schema as transformers has it."""
    tools = []
    for each in parsed(given or [], "tools", list):
        tool = without_nulls(parsed(each, "tools", dict), _LITERALS)
        if "function" not in tool and "name" in tool and tool.pop("type", "function") == "function":
            tool = {"type": "function", "function": tool}
        tools.append(tool if "function" in tool else parsed(each, "tools", dict))
    return tools or None


def text_of(value: Any, name: str) -> str:
    if _are_parts(value) and all("text" in part for part in value):
        return "".join(text_of(part["text"], name) for part in value)
    if isinstance(value, bool) or not isinstance(value, str | int | float | None):
        raise Mistake(f"has something other than text in {name}; only text can be trained on.")
    if isinstance(value, str) and has_surrogate(value):
        raise Mistake("has half of a surrogate pair; mend its \\u escape.")
    return "" if value is None else str(value)


def parsed(value: Any, name: str, kind: Any) -> Any:
    """Return a list or an object, which tables and some data sets keep as its JSON."""
    try:
        is_deep = isinstance(value, str) and is_too_deep(value := json.loads(value, strict=False))
    except ValueError:
        value, is_deep = None, False
    except RecursionError:
        is_deep = True
    if is_deep:
        raise Mistake(f'has a "{name}" that {NESTING_CURE}')
    if not isinstance(value, kind):
        wanted = "an object" if kind is dict else "a list"
        raise Mistake(f'has a "{name}" that is not {wanted} in JSON; correct it.')
    return value


def without_nulls(value: Any, kept: tuple[str, ...] = ()) -> Any:
    """Take the null fields out of all objects, except in and under the fields `kept`."""
    if isinstance(value, list):
        return [without_nulls(item, kept) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        name: item if name in kept else without_nulls(item, kept)
        for name, item in value.items()
        if item is not None or name in kept
    }
