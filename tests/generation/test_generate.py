"""shoal generate, against transformers' own generate and its logits processors."""

import json
import shutil
from unittest import mock

import pytest
import torch
import transformers
from scipy.stats import chisquare

import shoal
from shoal import ops
from shoal.generation import CachedDecoder, Sampling
from shoal.generation.sampling import draw, penalized
from shoal.nn import Routing
from shoal.nn.transformers import has_indexer
from tests import families
from tests.runs import command, refusal, words
from tests.tiers import integration, slow
from tests.tuning import exported, load, tune

USUAL = ("qwen3_moe", "gpt_oss", "qwen3_next")
FAMILIES = [f if f in USUAL else slow(f) for f in [*families.moe_families(), "llama", "gemma2"]]
SAMPLED = "--samples 3 --temperature 1.3 --max-tokens 9 --precision fp64"


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def answers(source, root, out, *more, data="prompts"):
    command("generate", source, "--data", root / f"{data}.jsonl", "--out", out, *more)
    return [record["completion"] for record in records(out)] if out.exists() else None


def by_transformers(folder, chats, count, **options):
    """Greedy answers, one at a time. Only an indexer has a cache, as its ties go by the length."""
    model, tokenizer, texts = load(folder), families.tokenizer(), []
    model.config.output_router_logits = False
    stops = {3, *torch.tensor(model.generation_config.eos_token_id).flatten().tolist()}
    for chat in chats:
        asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        ids = asked["input_ids"]
        limits = {"max_new_tokens": count, "eos_token_id": list(stops), "pad_token_id": 0}
        new = model.generate(
            ids, do_sample=False, use_cache=has_indexer(model), **limits, **options
        )
        texts.append(
            tokenizer.decode([t for t in new[0, ids.shape[1] :].tolist() if t not in stops])
        )
    return texts


def questions(root):
    return [[{"role": "user", "content": r["prompt"]}] for r in records(root / "prompts.jsonl")]


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_answers_of_a_published_model_are_transformers(root, family, tmp_path):
    folder = families.publish(family, tmp_path / "model", torch.bfloat16)
    ours = answers(folder, root, tmp_path / "a.jsonl", "--max-tokens 12 --batch 4 --precision fp64")
    assert ours == by_transformers(folder, questions(root), 12)


@pytest.mark.parametrize("recipe", ["gpt", "lm"])
def test_a_run_answers_with_its_adapters_as_its_merged_export_does(root, recipe, tmp_path, capsys):
    run = tune(recipe, root / "model", tmp_path / "run", "--lora.rank 2 --precision fp64")
    expected = by_transformers(exported(run, "--dtype fp64"), questions(root), 12)
    assert answers(run, root, tmp_path / "a.jsonl", "--max-tokens 12 --batch 3") == expected
    assert expected != by_transformers(root / "model", questions(root), 12)
    capsys.readouterr()
    command("generate", run, "--max-tokens 12 --prompt", [questions(root)[0][0]["content"]])
    assert capsys.readouterr().out == expected[0] + "\n"


@pytest.mark.parametrize("start", ["gpt --preset tiny --tokenizer", "lm --architecture"])
def test_a_model_pretrained_on_text_continues_a_prompt(root, start, tmp_path, capsys):
    (data := tmp_path / "text.txt").write_text(" ".join(f"w{n % 37 + 1}" for n in range(4000)))
    run = tmp_path / "run"
    command("train", start, root / "model", "--data", data, "--steps 1 --seq-len 16 --out", run)
    capsys.readouterr()
    command("generate", run, "--max-tokens 4 --prompt", ["w5 w6"])
    assert capsys.readouterr().out.startswith("w5 w6")


@pytest.fixture(scope="module")
def sampled(root):
    return answers(root / "model", root, root / "sampled.jsonl", SAMPLED)


def test_records_come_in_order_with_their_fields(root, sampled):
    given = [record for record in records(root / "prompts.jsonl") for _ in range(3)]
    expected = [r | {"completion": text} for r, text in zip(given, sampled, strict=True)]
    assert records(root / "sampled.jsonl") == expected
    assert len(set(sampled)) > 15
    assert len({len(text.split()) for text in sampled}) > 3


def test_an_answer_depends_on_the_seed_and_not_on_the_batch(root, sampled, tmp_path):
    for batch in (1, 5):
        assert (
            answers(root / "model", root, tmp_path / "a.jsonl", SAMPLED, "--batch", batch)
            == sampled
        )
    lines = (root / "prompts.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "prompts.jsonl").write_text(lines[4] + lines[1])
    ours = answers(root / "model", tmp_path, tmp_path / "a.jsonl", SAMPLED)
    assert ours == sampled[12:15] + sampled[3:6]
    assert answers(root / "model", tmp_path, tmp_path / "a.jsonl", SAMPLED, "--seed 1") != ours


@pytest.mark.parametrize(
    "layout",
    ["fsdp=2,ep=2", "tp=2,pp=2", integration("dp=2,cp=2"), integration("fsdp=2,pp=2")],
)
@pytest.mark.parametrize("recipe", ["lm", integration("gpt")])
def test_an_answer_does_not_depend_on_the_layout(on, root, sampled, recipe, layout, tmp_path):
    source = root / "model"
    if recipe == "gpt":
        source = tune("gpt", source, tmp_path / "run", "--optim.lr 0 --precision fp64")
    options = words("--data", root / "prompts.jsonl", SAMPLED, "--batch 4 --layout", layout)
    on(layout, command, "generate", source, options, "--out", tmp_path / "a.jsonl")
    assert records(tmp_path / "a.jsonl") == records(root / "sampled.jsonl")


@pytest.mark.parametrize(
    "family", [f if f == "minimax" else slow(f) for f in families.moe_families()]
)
def test_a_family_samples_alike_alone_and_among_others_that_end(root, family, tmp_path):
    folder = families.publish(family, tmp_path / "model")
    alone = answers(folder, root, tmp_path / "a.jsonl", SAMPLED, "--batch 1")
    assert answers(folder, root, tmp_path / "b.jsonl", SAMPLED, "--batch 7") == alone


def test_a_hybrid_family_samples_alike_in_any_batch_and_on_a_split(on, root, tmp_path):
    folder = families.publish("qwen3_next", tmp_path / "model")
    alone = answers(folder, root, tmp_path / "a.jsonl", SAMPLED, "--batch 1")
    options = words("generate", folder, "--data", root / "prompts.jsonl", SAMPLED, "--batch 7")
    on(2, command, options, "--layout ep=2 --out", tmp_path / "b.jsonl")
    assert [record["completion"] for record in records(tmp_path / "b.jsonl")] == alone
    assert "pp cannot split" in on(2, refusal, options, "--layout pp=2 --out", tmp_path / "c")[0]


def test_a_prompt_is_computed_once_and_an_ended_answer_makes_room(root, sampled, tmp_path):
    real = CachedDecoder.step
    with mock.patch.object(CachedDecoder, "step", autospec=True, side_effect=real) as step:
        answers(root / "model", root, tmp_path / "a.jsonl", SAMPLED, "--batch 7")
    calls = [call.args[1:5] for call in step.call_args_list]
    assert sum(len(prompts) for _, _, prompts, _ in calls) == 7
    assert any(kept and prompts for kept, _, prompts, _ in calls)
    read = sum(len(tokens) for _, tokens, _, _ in calls)
    assert read == sum(min(len(text.split()), 8) for text in sampled)


def replays_in(root, source, folder, more="", notes_routes=True):
    """Compare each step's logits and routes with and without graphs, and count the replays."""
    real, replayed, found = CachedDecoder.step, ops.Graph.replay, []

    def noted(*args):
        routing = Routing()
        logits, places = real(*args[:-1], routing if notes_routes else None)
        found[-1].append([logits.clone(), *(each.clone() for each in routing.choices.values())])
        return logits, places

    options = "--samples 3 --temperature 1.3 --max-tokens 75 --batch 7 --precision fp32"
    for records_steps in (lambda forward: (forward(), None), ops.record):
        found.append([])
        with (
            mock.patch.object(CachedDecoder, "step", noted),
            mock.patch("shoal.generation.cache.record", records_steps),
            mock.patch.object(ops.Graph, "replay", autospec=True, side_effect=replayed) as replay,
        ):
            answers(source, root, folder / f"{len(found)}.jsonl", options, more)
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
    return replay.call_count


@pytest.mark.parametrize("family", FAMILIES)
def test_replayed_steps_give_the_logits_of_the_models_own_code(root, family, tmp_path):
    source = families.publish(family, tmp_path / "model", torch.bfloat16)
    assert replays_in(root, source, tmp_path) or family not in ("qwen3_moe", "gpt_oss", "llama")


@pytest.mark.parametrize(
    ("recipe", "trained", "asked"),
    [("gpt", "", ""), ("lm", "--quantize nf4", ""), ("lm", "", "--precision bf16")],
)
def test_steps_with_adapters_are_replayed(root, recipe, trained, asked, tmp_path):
    run = tune(recipe, root / "model", tmp_path / "run", "--lora.rank 2", trained)
    assert replays_in(root, run, tmp_path, asked, notes_routes=recipe == "lm")


def test_steps_of_several_ranks_are_not_replayed(on, root, tmp_path):
    assert on(2, replays_in, root, root / "model", tmp_path, "--layout ep=2") == [0, 0]


@pytest.mark.parametrize("recipe", ["lm", "gpt"])
def test_the_padded_steps_of_a_gpu_give_the_same_answers(root, sampled, recipe, tmp_path):
    source = root / "model"
    if recipe == "gpt":
        source = tune("gpt", source, tmp_path / "run", "--optim.lr 0 --precision fp64")
    with mock.patch("shoal.generation.cache._pads_steps", return_value=True):
        assert answers(source, root, tmp_path / "a.jsonl", SAMPLED, "--batch 7") == sampled


def test_the_generation_config_gives_the_defaults(root, tmp_path):
    folder = shutil.copytree(root / "model", tmp_path / "model")
    config = {"eos_token_id": 2, "repetition_penalty": 1.5}
    (folder / "generation_config.json").write_text(json.dumps(config))
    ours = answers(folder, root, tmp_path / "a.jsonl", "--max-tokens 12 --precision fp64")
    assert ours == by_transformers(folder, questions(root), 12)
    assert ours != by_transformers(folder, questions(root), 12, repetition_penalty=1.0)
    config = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
    assert Sampling.of(config, False, {"top_k": 7}) == Sampling(200, 0.6, 7, top_p=0.9)
    assert Sampling.of({}, True, {}).temperature == 1


@pytest.mark.parametrize(
    "filters", [{"top_k": 0}, {"top_k": 9}, {"top_k": 20, "top_p": 0.7}, {"top_k": 0, "min_p": 0.2}]
)
def test_draws_follow_the_distribution_that_transformers_samples_from(filters):
    logits, seen, count = torch.randn(1, 31, dtype=torch.float64), [3, 8, 8, 30], 40_000
    sampling = Sampling(temperature=1.4, **filters)
    scores = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.7),
            transformers.TemperatureLogitsWarper(1.4),
            transformers.TopKLogitsWarper(sampling.top_k or 31),
            transformers.TopPLogitsWarper(sampling.top_p),
            transformers.MinPLogitsWarper(sampling.min_p),
        ]
    )(torch.tensor([seen]), logits)
    expected, sites = scores.softmax(1)[0] * count, torch.arange(count)
    drawn = draw(
        penalized(logits, [seen], 1.7).expand(count, -1), sites // 200, sites % 200, sampling
    )
    counts = drawn.bincount(minlength=31)
    assert not counts[expected == 0].any()
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.001


def test_an_interrupted_file_is_finished_by_the_same_command(root, sampled, tmp_path, monkeypatch):
    shutil.copy(root / "rewards.py", tmp_path)
    options = words("generate", root / "model", "--data", root / "prompts.jsonl", SAMPLED, "--out")
    options = words(
        options, out := tmp_path / "a.jsonl", f"--reward {tmp_path}/rewards.py:fails_later"
    )
    monkeypatch.setenv("FAILING_CALL", "5")
    assert "rewards.py:fails_later raised ZeroDivisionError at line 16" in refusal(options)
    out.write_bytes(out.read_bytes().replace(b'"reward"', b'"Reward"', 1)[:-20])
    assert "has unfinished answers" in refusal(options, "--seed 1")
    command(options)
    first, *rest = records(out)
    assert "Reward" in first
    assert [(r["completion"], r["reward"]) for r in rest] == [
        (x, len(x.split())) for x in sampled[1:]
    ]
    assert not list(tmp_path.glob(".*"))


def test_rewards_get_the_records_fields_and_add_up(root, tmp_path):
    names = [f"{root}/rewards.py:{name}" for name in ("matches", "odd_only")]
    answers(root / "model", root, out := tmp_path / "a.jsonl", SAMPLED, "--reward", names)
    found = records(out)
    for record in found:
        matches = record["completion"].count(record["answer"]) - 0.1 * len(record["prompt"])
        assert record["reward_matches"] == matches
        assert record["reward"] == pytest.approx(matches + (record["reward_odd_only"] or 0))
    assert {record["reward_odd_only"] is None for record in found} == {True, False}


def test_a_chats_last_answer_is_left_out_of_its_prompt(root, tmp_path):
    ours = answers(
        root / "model", root, out := tmp_path / "a.jsonl", "--max-tokens 4", data="chats"
    )
    chats = [record["messages"] for record in records(root / "chats.jsonl")]
    assert ours == by_transformers(root / "model", [chat[:-1] for chat in chats], 4)
    assert [record["reference"] for record in records(out)] == [c[-1]["content"] for c in chats]


def test_a_prompt_streams_and_may_be_continued_as_text(root, capsys):
    recipe, model, _ = shoal.recipes.open_run(root / "model", "cpu", kind=shoal.recipes.lm.LMRecipe)
    pieces = list(recipe.generate_text(model, "w1 w2", Sampling(4, temperature=0)))
    expected = load(root / "model").generate(torch.tensor([[8, 9]]), max_new_tokens=4)[0].tolist()
    assert pieces == ["w1 w2", *(f" {families.WORDS[token]}" for token in expected[2:])]
    command("generate", root / "model", "--no-chat --max-tokens 4 --prompt", ["w1 w2"])
    assert capsys.readouterr().out == "".join(pieces) + "\n"


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"text": "w1"}, "", 'line 1 has no "prompt" (it has text); name the field'),
        ({"prompt": " "}, "", "line 1 has nothing to answer"),
        ({"prompt": "w1 " * 130}, "", "line 1 has 137 tokens, and the model takes 127"),
        ({"prompt": "w1"}, "--top-p 0", "--top-p is a share above 0"),
        ({"prompt": "w1"}, "--out a.csv", "end it in .jsonl"),
        ({"prompt": "w1"}, "--reward rewards.py:lenght", "did you mean length"),
        ({"prompt": "w1"}, "--reward rewards.py:short --samples 2", "1 value(s) for 2 completion"),
        ({"prompt": "w1"}, "--reward rewards.py:nan", "nan returned nan for an answer to"),
    ],
)
def test_a_mistake_is_named(root, record, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(root / "rewards.py", tmp_path)
    (tmp_path / "p.jsonl").write_text(json.dumps(record))
    usual = "--data p.jsonl --max-tokens 2 --out a.jsonl"
    assert message in refusal("generate", root / "model", usual, options)
