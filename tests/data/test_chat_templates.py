"""Every chat template that TRL ships, against what transformers renders for each turn."""

import json
from datetime import date
from itertools import product

import pytest
import transformers

from shoal import ShoalError
from shoal.data.chat.renderer import Renderer
from tests.chats import (
    TRL_TEMPLATES,
    assistant,
    call,
    files,
    learned,
    lines,
    template_of,
    user,
)

SCHEMA = {"type": "object", "properties": {"Xtown": {"type": "string", "description": "Where."}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": about, "parameters": SCHEMA}}
    for name, about in (("Xclock", "Xtells"), ("Xsky", "Xlooks"))
]


def calling(*names):
    calls = [call(name, {"Xtown": f"{name}town"}, id=f"{name:09}") for name in names]
    results = [{"role": "tool", "content": f"{n}says", "tool_call_id": f"{n:09}"} for n in names]
    return [user("Xq1"), assistant("", tool_calls=calls), *results, assistant("Xa1")]


def two_turns(first, second):
    return [user("Xq1"), first, user("Xq2"), second]


PLAIN = two_turns(assistant("Xa1"), assistant("Xa2"))
# Each word that begins with X is a piece that has to reach the model.
CHATS = [
    {"messages": PLAIN},
    {"messages": [{"role": "developer", "content": "Xrules"}, *PLAIN]},
    {"messages": two_turns(*(assistant(f"Xa{n}", reasoning_content=f"Xw{n}") for n in "12"))},
    {"messages": calling("Xclock"), "tools": TOOLS},
    {"messages": calling("Xclock", "Xsky")},
]


def pieces_in(value):
    return {word for word in json.dumps(value).split('"') if word.startswith("X")}


def spellings(messages):
    """The ways in which users of transformers write this chat, for one template or another."""

    def spelled(message, renames, as_text, silent, inline, as_parts):
        message = dict(message)
        if renames and message["role"] == "developer":
            message["role"] = "system"
        if as_text and (calls := message.get("tool_calls")):
            texts = (json.dumps(each["function"]["arguments"]) for each in calls)
            message["tool_calls"] = [
                call(each["function"]["name"], text, id=each["id"])
                for each, text in zip(calls, texts, strict=True)
            ]
        if silent and not message["content"]:
            message["content"] = None
        if inline and (reasoning := message.pop("reasoning_content", None)):
            message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
        if as_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    every = ([spelled(m, *choice) for m in messages] for choice in product((0, 1), repeat=5))
    return [json.loads(each) for each in dict.fromkeys(map(json.dumps, every))]


def references(theirs, record):
    """For each spelling that renders, each turn's prompt, and the chat up to that turn's end."""
    thinking = [{}, {"enable_thinking": True, "thinking": True}]
    for messages, options in product(spellings(record["messages"]), thinking):
        options = {"tools": record.get("tools"), "tokenize": False, **options}
        try:
            yield [
                (
                    theirs.apply_chat_template(messages[:n], add_generation_prompt=True, **options),
                    theirs.apply_chat_template(messages[: n + 1], **options),
                )
                for n, message in enumerate(messages)
                if message["role"] == "assistant"
            ]
        except Exception:
            continue


def holds_all(record, turns):
    """Whether each answer has its pieces, and each prompt all that came since the last one."""
    waiting, turns = pieces_in(record.get("tools")), iter(turns)
    for message in record["messages"]:
        own = pieces_in({**message, "tool_call_id": None, "tool_calls": None})
        own |= pieces_in([each["function"] for each in message.get("tool_calls", ())])
        if message["role"] == "assistant":
            prompt, answer = next(turns)
            if not (all(p in prompt for p in waiting) and all(p in answer for p in own)):
                return False
        waiting = set() if message["role"] == "assistant" else waiting | own
    return True


def is_as_generated(ours, prompt, whole, stops):
    before, answer = ours
    stop = next((stop for stop in stops if answer.endswith(stop)), None)
    if before != prompt or stop is None:
        return False
    # Some templates cut the turn's reasoning, or write a second block for it.
    is_marred = ("Xw" in answer and "Xw" not in whole[len(prompt) :]) or "think><think>" in whole
    is_comparable = whole.startswith(prompt) and not is_marred
    return not is_comparable or whole.startswith(prompt + answer.removesuffix(stop))


@pytest.mark.parametrize("path", sorted(TRL_TEMPLATES.glob("*.jinja")), ids=lambda path: path.stem)
def test_each_turn_is_learned_after_its_own_prompt_or_the_chat_is_refused(path, tmp_path):
    stops = ["<|call|>", "<|tool_response>"] + ["<|user|>", "<|observation|>"] * (
        "glm" in path.name
    )
    template = template_of(path.read_text(), date.today(), stops)
    if marker := template.end_marker:
        template = template_of(path.read_text(), date.today(), [*stops, marker])
    tokenizer = template.tokenizer
    stops += [tokenizer.decode([template.end_of_turn]), tokenizer.end_token]
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend, **tokenizer.roles()
    )
    for record, chat in zip(CHATS, files(lines(tmp_path / "a.jsonl", *CHATS)), strict=True):
        try:
            ours = learned(template, chat)
        except ShoalError as error:
            assert record is not CHATS[0] and "chat template" in str(error)
            if "<think>" in path.read_text() or record is not CHATS[2]:  # No tags are made up.
                lossless = [t for t in references(theirs, record) if holds_all(record, t)]
                assert all("'type': 'text'" in turns[-1][1] for turns in lossless)
            continue
        assert holds_all(record, ours)
        assert any(
            all(is_as_generated(a, *b, stops) for a, b in zip(ours, turns, strict=True))
            for turns in references(theirs, record)
        )


def numbered(turns):
    return [(user, assistant)[n % 2](f"Turn {n}.") for n in range(turns)]


@pytest.mark.parametrize(
    "source",
    [
        *((TRL_TEMPLATES / f"{name}.jinja").read_text() for name in ("smollm2", "qwen3")),
        "{% for m in messages %}{{ loop.index }} {{ m.content }}<end>{% endfor %}"
        "{{ messages | length + 1 if add_generation_prompt }}",
    ],
    ids=["stable", "unstable", "counts its turns"],
)
def test_a_long_chat_has_the_prompts_of_transformers(source, tmp_path):
    template, messages = template_of(source), numbered(40)
    (chat,) = files(lines(tmp_path / "a.jsonl", {"messages": messages}))
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=template.tokenizer.backend, chat_template=source
    )
    assert [before for before, _ in learned(template, chat)] == [
        theirs.apply_chat_template(messages[:n], add_generation_prompt=True, tokenize=False)
        for n in range(1, 40, 2)
    ]


@pytest.mark.parametrize(("name", "limit"), [("smollm2", 10**6), ("qwen3", 256)])
def test_the_messages_rendered_grow_no_faster_than_the_turns(name, limit, tmp_path, monkeypatch):
    template = template_of((TRL_TEMPLATES / f"{name}.jinja").read_text())
    render, counts = Renderer.render, []

    def counted(self, chat, messages, asks=False):
        counts[-1] += len(messages)
        return render(self, chat, messages, asks)

    monkeypatch.setattr(Renderer, "render", counted)
    for chat in files(
        lines(tmp_path / "a.jsonl", *({"messages": numbered(n)} for n in (200, 800)))
    ):
        counts.append(0)
        assert template.sequences(chat, limit)
    assert counts[1] < 4.5 * counts[0]
