"""Reads records of prompts, which a model is to answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shoal.data.chat.messages import field_name, tidied
from shoal.data.chat.shapes import WHOLE, Chat, chat_of, is_chat
from shoal.data.files import plain_suffix
from shoal.data.text import has_records, records, text_files
from shoal.errors import ShoalError

_FIELDS = ("prompt", *WHOLE, "instruction", "question")
_RATINGS = ("label", "kto_tag")
_ANSWER = "\0"


@dataclass(frozen=True)
class Prompt:
    chat: Chat
    """Its messages, up to where the assistant is to answer."""
    given: Any
    """The text or the messages, as a reward gets them."""
    record: dict[str, Any]
    """Its own `completion`, if it has one, is called `reference`."""

    @property
    def where(self) -> str:
        return self.chat.where

    @property
    def others(self) -> dict[str, Any]:
        """The further fields that a reward gets. One that --prompt-field names is among them."""
        return {name: value for name, value in self.record.items() if name != "prompt"}


def _records(paths: Sequence[str], encoding: str | None) -> Iterator[tuple[dict[str, Any], str]]:
    for file in text_files([Path(path) for path in paths]):
        if has_records(file):
            yield from (each for each in records(file, [""], encoding) if tidied(each[0]))
        elif str(file) in map(str, map(Path, paths)):
            raise ShoalError(
                f"{file} is a {plain_suffix(file) or 'text'} file, and prompts are records; give "
                'JSON Lines or Parquet, with objects like {"prompt": "..."}.'
            )


def _prompt_of(record: dict[str, Any], field: str | None, where: str) -> Prompt:
    fields = {name: value for name, value in tidied(record).items() if name not in _RATINGS}
    names = [field_name(field)] if field else _FIELDS
    if (name := next((name for name in names if name in fields), None)) is None:
        raise ShoalError(
            f'{where} has no "{names[0]}" (it has {", ".join(record):.200}); name the field with '
            "--prompt-field."
        )
    # A chat's reader knows all the shapes of a prompt, and needs an answer after it.
    chat = chat_of(fields | {_ANSWER: "-"}, (name, _ANSWER), where)
    messages, given = chat.messages[:-1], fields[name]
    if "completion" in record:
        record = {"reference" if n == "completion" else n: value for n, value in record.items()}
    while messages and messages[-1]["role"] == "assistant":
        record = {**record, "reference": messages.pop()["content"]} | record
        given = given[:-1] if isinstance(given, list) else given
    if not any(message["role"] != "system" and message["content"].strip() for message in messages):
        raise ShoalError(f'{where} has nothing to answer in its "{name}"; remove the record.')
    return Prompt(replace(chat, messages=messages), given, record)


def read_prompts(paths: Sequence[str], field: str | None, encoding: str | None) -> list[Prompt]:
    """Read every record's prompt. A chat's own last answer is left out of it."""
    if not (found := [_prompt_of(r, field, where) for r, where in _records(paths, encoding)]):
        raise ShoalError(f"{' '.join(paths)} has no records; give a file of prompts.")
    return found


def has_only_prompts(paths: Sequence[str], encoding: str | None) -> bool:
    """Return whether the first record is a prompt, without an answer to learn."""
    if not any(map(has_records, text_files([Path(path) for path in paths]))):
        return False
    record, where = next(_records(paths, encoding), ({}, ""))
    if not is_chat(fields := tidied(record)):
        return bool(fields)
    chat = chat_of(fields, None, where)
    return not chat.answers and chat.messages[-1]["role"] != "assistant"
