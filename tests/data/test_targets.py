"""What of a record is a target, what is left out, and what the run says of that."""

import json

import numpy as np
import pyarrow as pa
import pytest
import trl
from pyarrow import parquet

from shoal import ShoalError
from shoal.data import evenly, hold_out, training_order
from shoal.data.chat import USUAL_TEMPLATE, tokenized
from shoal.data.text import SHORT_TEXT
from tests.chats import (
    EOS,
    TRL_TEMPLATES,
    assistant,
    call,
    files,
    learned,
    lines,
    targets,
    template_of,
    user,
)

USUAL = template_of(USUAL_TEMPLATE)
QWEN3 = template_of((TRL_TEMPLATES / "qwen3.jinja").read_text())
ASKED = [user("Why?"), assistant("Just so.")]


@pytest.fixture
def read(tmp_path):
    def one(record):
        (chat,) = files(lines(tmp_path / "a.jsonl", record))
        return chat

    return one


def their_tokenizer(template):
    import transformers

    tokenizer = template.tokenizer
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend, **tokenizer.roles()
    )


def test_only_the_completion_is_learned_as_in_trl(read):
    record = {"prompt": [*ASKED, user("Sure?")], "completion": [assistant("Yes.")]}
    theirs = trl.apply_chat_template(record, their_tokenizer(USUAL))
    assert learned(USUAL, read(record)) == [(theirs["prompt"], theirs["completion"].rstrip())]


@pytest.mark.parametrize(
    "flag", ["weight", "train", "training", "loss", "loss_weight", "loss_mask"]
)
@pytest.mark.parametrize(("off", "on"), [(False, True), (0, 1), (0.0, 1.0), ("false", "True")])
def test_a_turn_that_is_flagged_off_is_context(read, flag, off, on):
    turns = [assistant("No.", **{flag: off}), user("Sure?"), assistant("Yes.", **{flag: on})]
    ((before, target),) = learned(USUAL, read({"messages": [user("Why?", **{flag: off}), *turns]}))
    assert target == f"Yes.{EOS}" and f"No.{EOS}" in before


@pytest.mark.parametrize(
    "answer",
    [
        assistant([{"text": "Hm, ", "weight": 0}, {"text": "yes"}, {"text": "?", "train": False}]),
        assistant("Hm, yes?", train_detail=[{"begin_offset": 4, "end_offset": 6, "train": True}]),
    ],
)
def test_a_part_that_is_flagged_off_is_context(read, answer):
    assert targets(USUAL, read({"messages": [user("Why?"), answer]})) == ["yes", EOS]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": [user("a"), assistant("b", loss_weight=0.5)]}, "give 1 or 0"),
        ({"messages": [user("a", train=True), assistant("b")]}, "only an assistant's turn"),
        ({"messages": ASKED, "label": 0}, "write false for a bad answer"),
        ({"messages": ASKED, "images": ["a.png"]}, "only text"),
        ({"messages": [user("a"), assistant("", tool_calls=[{"name": "f", "with": 1}])]}, '"with"'),
        ({"messages": ASKED, "tools": "[" * 101 + "]" * 101}, "over 100 deep"),
        ({"messages": ASKED, "note": json.loads("[" * 100 + "]" * 100)}, "over 100 deep"),
        ({"messages": ASKED, "tools": [{"name": "\ud800"}]}, "surrogate"),
        ({"messages": [user([{"type": "image", "text": None}]), ASKED[1]]}, "only text"),
        ({"chosen": "Yes.", "rejected": "No."}, 'no "prompt"'),
    ],
)
def test_what_is_unclear_is_refused_with_its_line(record, words, tmp_path):
    path = lines(tmp_path / "a.jsonl", record)
    with pytest.raises(ShoalError) as caught:
        tokenized(files(path), USUAL, 256)
    assert str(caught.value).startswith(f"{path}, line 1 ") and words in str(caught.value)


ARGUMENTS = {"town": "Oslo", "day": None}


@pytest.mark.parametrize(
    "turns",
    [
        [assistant("", tool_calls=[call("f", json.dumps(ARGUMENTS)), call("g", {})])],
        [assistant(None, tool_calls=[{"name": "f", "parameters": ARGUMENTS}, {"name": "g"}])],
        [assistant("", tool_calls=[{"name": "f", "args": ARGUMENTS}, {"name": "g", "args": {}}])],
        [
            {"role": "tool_call", "content": json.dumps({"name": name, "arguments": arguments})}
            for name, arguments in (("f", ARGUMENTS), ("g", {}))
        ],
        [
            assistant(
                [
                    {"type": "tool_call", "value": json.dumps(call("f", ARGUMENTS)["function"])},
                    {"type": "tool_use", "name": "g", "input": {}},
                ]
            )
        ],
    ],
)
def test_each_spelling_of_calls_is_rendered_as_transformers_renders_its_own(read, turns):
    schema = {"name": "f", "parameters": {"properties": {"day": {"default": None}}}}
    asking = user([{"type": "text", "value": "Why?"}])
    ours = [asking, *turns, {"role": "tool_response", "content": "2"}, ASKED[1]]
    calls = assistant("", tool_calls=[call("f", ARGUMENTS), call("g", {})])
    expected = their_tokenizer(QWEN3).apply_chat_template(
        [ASKED[0], calls, {"role": "tool", "content": "2"}, ASKED[1]],
        [{"type": "function", "function": schema}],
        tokenize=False,
    )
    found = learned(QWEN3, read({"messages": ours, "tools": json.dumps([schema])}))
    assert "".join(found[-1]) == expected.rstrip() and '"day": null' in found[0][1]


def test_a_result_that_is_a_list_of_objects_is_kept_whole(read):
    found = [{"title": "Oslo", "text": "A town."}]
    chat = read({"messages": [ASKED[0], {"role": "tool", "content": found}, ASKED[1]]})
    assert json.dumps(found) in learned(USUAL, chat)[0][0]


def test_the_nulls_with_which_parquet_pads_arguments_are_not_learned(tmp_path):
    calls = [call("f", {"a": 1}), call("g", {"b": 2})]
    rows = [{"messages": [ASKED[0], assistant("", tool_calls=[each])]} for each in calls]
    parquet.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet")
    assert [chat.messages[1]["tool_calls"][0] for chat in files(path)] == calls


def test_a_template_that_prints_arguments_gets_the_files_own_text(read):
    template = template_of(
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{{ c.function.name }}{{ c.function.arguments }}{% endfor %}<end>{% endfor %}"
    )
    chat = read({"messages": [ASKED[0], assistant("", tool_calls=[call("f", '{"a":true}')])]})
    assert targets(template, chat) == ['f{"a":true}<end>']


@pytest.mark.parametrize(
    "record",
    [
        {"messages": ASKED, "rejected_response": "No."},
        {"messages": ASKED, "rejected_messages": [ASKED[0], assistant("No.")]},
        {"conversations": ASKED[:1], "chosen": ASKED[1], "rejected": assistant("No.")},
        {
            "input": {"messages": ASKED[:1]},
            "preferred_output": ASKED[1:],
            "non_preferred_output": [assistant("No.")],
        },
    ],
)
def test_each_shape_of_a_pair_is_split_as_trl_splits_its_own(read, record):
    usual = {"prompt": ASKED[:1], "chosen": ASKED[1:], "rejected": [assistant("No.")]}
    theirs = trl.apply_chat_template(usual, their_tokenizer(QWEN3))
    expected = [(theirs["prompt"], theirs[side]) for side in ("chosen", "rejected")]
    assert learned(QWEN3, read(record)) == expected


def test_two_whole_texts_are_split_as_in_trl_and_take_no_template(read):
    start = "\n\nHuman: Why?\n\nAssistant:"
    record = {"chosen": f"{start} Just so.", "rejected": f"{start} No."}
    theirs = trl.extract_prompt(record)
    expected = [(theirs["prompt"], theirs[side] + EOS) for side in ("chosen", "rejected")]
    assert learned(QWEN3, read(record)) == expected


def test_both_sides_of_a_pair_get_one_prompt_if_only_one_has_reasoning(read):
    template = template_of((TRL_TEMPLATES / "qwen3_5_nothink.jinja").read_text())
    chosen = assistant("Just so.", reasoning_content="Hm.")
    chat = read({"prompt": ASKED[:1], "chosen": [chosen], "rejected": "No."})
    expected = their_tokenizer(template).apply_chat_template(
        ASKED[:1], add_generation_prompt=True, tokenize=False, enable_thinking=True
    )
    assert [before for before, _ in learned(template, chat)] == [expected] * 2


def test_the_run_counts_bad_answers_and_names_unread_fields(tmp_path):
    path = lines(
        tmp_path / "a.jsonl",
        {"messages": [user("Why?", name="Ann"), ASKED[1]], "label": True, "id": 1},
        {"messages": ASKED, "label": False, "id": 2},
        {"messages": ASKED, "kto_tag": False},
        {"prompt": "Is it?", "completion": "False", "label": False},
    )
    counts, unread = tokenized(files(path), USUAL, 64).describe_counts()
    assert counts.startswith("2 chat(s)") and "2 with an answer that is labelled bad" in counts
    assert unread.endswith('"id" (2), "messages.name" (1), "label" (1)')


def test_a_pair_that_is_equal_once_cut_is_left_out(tmp_path):
    pairs = ({"prompt": "a", "chosen": "b" * n + "c", "rejected": "b" * n + "d"} for n in (1, 50))
    samples = tokenized(files(lines(tmp_path / "a.jsonl", *pairs)), USUAL, 48)
    assert len(samples) == 1 and "1 with equal answers" in next(samples.describe_counts())


def test_a_long_chat_is_cut_as_transformers_cuts_it_or_dropped(tmp_path):
    long = [user("Why?"), assistant("word " * SHORT_TEXT)]
    chats = files(lines(tmp_path / "a.jsonl", {"messages": long}, {"messages": ASKED}))
    expected = their_tokenizer(USUAL).apply_chat_template(long, truncation=True, max_length=64)
    USUAL.tokenizer.backend.no_truncation()
    inputs, _ = tokenized(chats, USUAL, 64).batch(np.array([0]))
    assert inputs["tokens"][0].tolist() == expected["input_ids"]
    assert len(tokenized(chats, USUAL, 64, drops_long=True)) == 1


def test_many_chats_keep_their_order_and_their_own_tokens_among_long_ones(tmp_path):
    answers = [f"{n} " * (SHORT_TEXT if n % 290 == 5 else 1 + n % 7) for n in range(600)]
    chats = [[user("Why?"), assistant(answer)] for answer in answers]
    path = lines(tmp_path / "a.jsonl", *({"messages": chat} for chat in chats))
    inputs, _ = tokenized(files(path), USUAL, 64).batch(np.arange(600))
    texts = their_tokenizer(USUAL).apply_chat_template(chats, tokenize=False)
    for row, length, text in zip(inputs["tokens"], inputs["lengths"], texts, strict=True):
        assert row[:length].tolist() == USUAL.tokenizer.encode(text[:200])[:64]


def test_the_samples_of_a_chat_stay_together_in_training_and_when_held_out(tmp_path):
    chats = ({"messages": [user(letter), assistant("a")] * 3} for letter in "bcdefghi")
    samples = tokenized(files(lines(tmp_path / "a.jsonl", *chats)), QWEN3, 256).by_chat()

    def letters(some, indices):
        rows = some.batch(indices)[0]["tokens"]
        return "".join(QWEN3.tokenizer.decode(row[6:7].tolist()) for row in rows)

    rest, held = hold_out(samples, 7, evenly)
    assert letters(held, np.arange(len(held))) == "eeeiii"
    order = letters(rest, training_order(rest, 0, 36, seed=0)[0])
    assert order == "".join(3 * letter for letter in order[::3]) and order[:18] != order[18:]
    assert sorted(order[:18:3]) == sorted(order[18::3]) == [*"bcdfgh"]
    assert letters(rest, training_order(rest, 16, 20, seed=0)[0]) == order[16:20]
