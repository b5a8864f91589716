"""Records of chats, and the tokens of them that are targets."""

import csv
import gzip
import json
from datetime import date

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from shoal import ShoalError
from shoal.data import PretrainedModel
from shoal.data.chat import USUAL_TEMPLATE, ChatTemplate, tokenized
from shoal.data.text import tokenizer_of_transformers
from tests.chats import EOS, files, lines, targets, template_of

USER, ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Just so."}
CALL = {"type": "function", "function": {"name": "add", "arguments": {}}}
TWO_TURNS = [USER, ANSWER, {**USER, "content": "Sure?"}, {**ANSWER, "content": "Yes."}]
WITH_TOOL = [
    USER,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "2"},
    ANSWER,
]

CALLS = "{% for c in m.tool_calls or [] %}call {{ c.function.name }}{% endfor %}"
ASK = "{% if add_generation_prompt %}<go>assistant\n{% endif %}"
TEMPLATES = {
    "marked": "{% for m in messages %}<go>{{ m.role }}\n{{ m.content }}"
    + CALLS
    + "<end>\n{% endfor %}"
    + ASK,
    "thinks in the last turn": (
        "{% for m in messages %}<go>{{ m.role }}\n"
        "{% if loop.last and m.role == 'assistant' %}(hm){% endif %}"
        "{{ m.content }}" + CALLS + "<end>\n{% endfor %}" + ASK
    ),
    "opens thinking in its prompt": (
        "{% for m in messages %}<go>{{ m.role }}\n{{ m.content }}" + CALLS + "<end>{% endfor %}"
        "{% if add_generation_prompt %}<go>assistant\n(thinking{% endif %}"
    ),
    "ends the document too": (
        "{% for m in messages %}<go>{{ m.role }}\n{{ m.content }}" + CALLS + "<end>\n{% endfor %}"
        "{% if add_generation_prompt %}<go>assistant\n{% else %}{{ eos_token }}{% endif %}"
    ),
    "moves its preamble": (
        "{% set ns = namespace(last=0) %}{% for m in messages %}{% if m.role == 'user' %}"
        "{% set ns.last = loop.index %}{% endif %}{% endfor %}{% for m in messages %}"
        "{% if m.role == 'assistant' %}{{ m.content }}" + CALLS + "<end>{% else %}"
        "[{{ 'Be kind. ' if loop.index == ns.last }}{{ m.content }}]{% endif %}{% endfor %}"
    ),
    "ends with the next header": (
        "{% for m in messages %}{{ '<go>' if m.role == 'assistant' else '<you>' }}{{ m.content }}"
        + CALLS
        + "{% endfor %}{{ '<go>' if add_generation_prompt }}"
    ),
    "closes the answer first": (
        "{% for m in messages %}<go>{{ m.role }}\n{{ m.content }}"
        + CALLS
        + "{{ '<|said|>' if m.role == 'assistant' }}<end>{% endfor %}"
        + ASK
    ),
    "usual": USUAL_TEMPLATE,
}


@pytest.mark.parametrize(
    ("name", "two_turns", "with_tool"),
    [
        ("marked", ["Just so.<end>", "Yes.<end>"], ["call add<end>", "Just so.<end>"]),
        (
            "thinks in the last turn",
            ["(hm)Just so.<end>", "(hm)Yes.<end>"],
            ["(hm)call add<end>", "(hm)Just so.<end>"],
        ),
        (
            "opens thinking in its prompt",
            ["Just so.<end>", "Yes.<end>"],
            ["call add<end>", "Just so.<end>"],
        ),
        (
            "ends the document too",
            ["Just so.<end>", "Yes.<end>"],
            ["call add<end>", "Just so.<end>"],
        ),
        ("moves its preamble", ["Just so.<end>", "Yes.<end>"], ["call add<end>", "Just so.<end>"]),
        (
            "ends with the next header",
            ["Just so.<you>", f"Yes.{EOS}"],
            ["call add<you>", f"Just so.{EOS}"],
        ),
        (
            "closes the answer first",
            ["Just so.<|said|><end>", "Yes.<|said|><end>"],
            ["call add<|said|><end>", "Just so.<|said|><end>"],
        ),
        (
            "usual",
            [f"Just so.{EOS}", f"Yes.{EOS}"],
            [f"<|call|>{json.dumps(CALL['function'])}{EOS}", f"Just so.{EOS}"],
        ),
    ],
)
def test_targets_are_the_assistants_turns_with_their_ends(name, two_turns, with_tool, tmp_path):
    template = template_of(TEMPLATES[name])
    path = lines(tmp_path / "a.jsonl", {"messages": TWO_TURNS}, {"messages": WITH_TOOL})
    found = [targets(template, chat) for chat in files(path)]
    assert found == [two_turns, with_tool]


def test_real_chats_equal_transformers_with_a_template_that_marks_them(hub, shared_data):
    from transformers import AutoTokenizer

    hub(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    theirs, template = (
        AutoTokenizer.from_pretrained(name),
        ChatTemplate(tokenizer_of_transformers(PretrainedModel(name), []), [], date.today()),
    )
    plain = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    marking = theirs.chat_template.replace(
        plain,
        "{{'<|im_start|>' + message.role + '\n'}}"
        "{% if message.role == 'assistant' %}{% generation %}"
        "{{message.content + '<|im_end|>'}}{% endgeneration %}{% else %}"
        "{{message.content + '<|im_end|>'}}{% endif %}{{'\n'}}",
    )
    for chat in list(files(shared_data / "oasst-zh-chat.jsonl.gz"))[:100]:
        expected = theirs.apply_chat_template(
            chat.messages, chat_template=marking, return_assistant_tokens_mask=True
        )
        (ours,) = template.sequences(chat)
        assert [max(t, ~t) for t in ours] == theirs.apply_chat_template(chat.messages)["input_ids"]
        assert [int(t < 0) for t in ours] == expected["assistant_masks"]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [USER, ANSWER]},
        {"Messages": [{"Role": "USER", "Content": "Why?"}, ANSWER], "id": 3, "text": "other"},
        {"messages": json.dumps([USER, ANSWER])},
        {
            "messages": [
                {**USER, "content": [{"type": "text", "text": "Why?"}]},
                {**ANSWER, "tool_calls": None},
            ]
        },
        {
            "conversations": [
                {"from": "human", "value": "Why?"},
                {"from": "gpt", "value": "Just so."},
            ]
        },
        {"prompt": "Why?", "completion": "Just so."},
        {"prompt": [USER], "completion": [ANSWER]},
        {"instruction": "Why?", "input": "", "output": "Just so."},
    ],
)
def test_each_shape_gives_the_same_messages(record, tmp_path):
    assert [chat.messages for chat in files(lines(tmp_path / "a.jsonl", record))] == [
        [USER, ANSWER]
    ]


def test_an_instruction_is_joined_to_its_input_after_the_system(tmp_path):
    record = {"system": "Be brief.", "instruction": "Add.", "input": "1 2", "output": 3}
    (chat,) = files(lines(tmp_path / "a.jsonl", record))
    assert [turn["content"] for turn in chat.messages] == ["Be brief.", "Add.\n\n1 2", "3"]


def test_tool_calls_of_openai_and_of_sharegpt_are_alike(tmp_path):
    as_text = {"type": "function", "function": {"name": "add", "arguments": "{}"}}
    openai = [USER, {"role": "assistant", "content": None, "tool_calls": [as_text]}, *WITH_TOOL[2:]]
    turns = {
        "human": "Why?",
        "function_call": json.dumps(CALL["function"]),
        "observation": "2",
        "gpt": "Just so.",
    }
    sharegpt = [{"from": role, "value": value} for role, value in turns.items()]
    tools = [{"name": "add"}]
    wrapped = [{"type": "function", "function": tools[0]}]
    records = (
        {"messages": openai, "tools": tools},
        {"conversations": sharegpt, "tools": json.dumps(tools)},
    )
    chats = files(lines(tmp_path / "a.jsonl", *records))
    assert [(chat.messages, chat.tools) for chat in chats] == [(WITH_TOOL, wrapped)] * 2


@pytest.mark.parametrize("kind", ["list", "parquet", "csv", "gzip"])
def test_each_kind_of_file_gives_the_same_chats(kind, tmp_path):
    rows = [
        {"Question": "Why?", "Answer": "Just so."},
        {"Question": "Sure;\nreally?", "Answer": "Yes."},
    ]
    path = tmp_path / {"list": "a.json", "gzip": "a.jsonl.gz"}.get(kind, f"a.{kind}")
    if kind == "list":
        path.write_text(json.dumps(rows, indent=2), encoding="utf-16")
    elif kind == "parquet":
        parquet.write_table(pa.Table.from_pylist(rows), path)
    elif kind == "csv":
        with path.open("w", newline="") as file:
            table = [["My questions"], list(rows[0]), rows[0].values(), ["", ""], rows[1].values()]
            csv.writer(file, delimiter=";").writerows(table)
    else:
        path.write_bytes(gzip.compress("\r\n\r\n".join(map(json.dumps, rows)).encode()))
    found = [
        [turn["content"] for turn in chat.messages] for chat in files(path, ("question", "answer"))
    ]
    assert found == [list(row.values()) for row in rows]


def test_a_space_after_a_separator_is_dropped_and_indentation_kept(tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt, completion\nWhy?, Just so.\nif x:,    pass\n")
    assert [chat.messages[1]["content"] for chat in files(path)] == ["Just so.", "    pass"]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": []}, "not a list of messages"),
        ({"messages": "hello"}, "not a list"),
        ({"messages": [USER, {"role": "asistant", "content": "a"}]}, "did you mean assistant?"),
        ({"messages": [USER, {"role": "assistant"}]}, 'no "content" in message 2'),
        ({"messages": [{**USER, "content": [{"type": "image"}]}, ANSWER]}, "other than text"),
        (
            {
                "messages": [
                    USER,
                    {**ANSWER, "tool_calls": [{"function": {"name": "a", "arguments": "{"}}]},
                ]
            },
            "arguments",
        ),
        ({"messages": [USER, {**ANSWER, "content": "\ud800"}]}, "surrogate"),
        ({"messages": WITH_TOOL}, "tool call (message 2), which the chat template leaves out"),
        ({"messages": [USER, USER, ANSWER]}, "take turns"),
        ({"prompt": "Why?"}, 'no "completion"'),
        ({"question": "Why?"}, 'no "messages"'),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "one kind at a time"),
    ],
)
def test_a_bad_record_gets_its_file_and_line(record, words, tmp_path):
    strict = (
        "{% for m in messages %}{% if loop.index0 and m.role == loop.previtem.role %}"
        "{{ raise_exception('take turns') }}{% endif %}{{ m.content }}<end>{% endfor %}"
    )
    path = lines(tmp_path / "a.jsonl", {"messages": [USER, ANSWER]}, record)
    with pytest.raises(ShoalError) as caught:
        tokenized(files(path), template_of(strict), 64)
    assert str(caught.value).startswith(f"{path}, line 2 ")
    assert words in str(caught.value)


def test_a_bad_object_in_a_list_gets_its_line(tmp_path):
    path = tmp_path / "a.json"
    path.write_text('[\n {"prompt": "a",\n "completion": "b"},\n {"prompt":\n "a" "b"}\n]')
    with pytest.raises(ShoalError, match=r"a\.json, line 5 is not valid JSON"):
        list(files(path))


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Why?", "chosen": "Just so.", "rejected": "No."},
        {"prompt": [USER], "chosen": "Just so.", "rejected": [{**ANSWER, "content": "No."}]},
        {
            "prompt": "Why?",
            "chosen": [USER, ANSWER],
            "rejected": [USER, {**ANSWER, "content": "No."}],
        },
    ],
)
def test_a_pair_is_scored_on_all_that_follows_its_prompt(record, tmp_path):
    template, (pair,) = template_of(TEMPLATES["marked"]), files(lines(tmp_path / "a.jsonl", record))
    assert targets(template, pair) == ["Just so.<end>\n", "No.<end>\n"]


def test_what_is_cut_or_left_out_is_counted_and_a_sample_is_shown(tmp_path):
    chats = [[USER, ANSWER], TWO_TURNS, [{**USER, "content": "a" * 50}, ANSWER], [USER]]
    path = lines(tmp_path / "a.jsonl", *({"messages": chat} for chat in chats), {})
    template = template_of(TEMPLATES["marked"])
    samples = tokenized(files(path), template, 40)
    assert [*samples.describe_counts(), *samples.describe_first(template.tokenizer)] == [
        "2 chat(s) of 73 tokens; cut 1 to --seq-len 40, and left out 1 with no answer within "
        "--seq-len 40, 1 with no answer, 1 with nothing",
        "A cut chat may lack its end; raise --seq-len, or add --drop-long",
        "The first chat, with its targets in «»:",
        r"  <go>user\nWhy?<end>\n<go>assistant\n«Just so.<end>»\n",
    ]
    inputs, wanted = samples.batch(np.array([0]))
    assert inputs["lengths"].tolist() == [33]
    assert template.tokenizer.decode(inputs["tokens"][wanted >= 0].tolist()) == "\nJust so."
    assert template.tokenizer.decode(wanted[wanted >= 0].tolist()) == "Just so.<end>"


def test_a_template_tells_the_date_that_it_is_given():
    template = template_of("{{ strftime_now('%d %b %Y') }}", date(2001, 2, 3))
    assert template.tokenizer.decode(template.question("a")) == "03 Feb 2001"
