"""shoal.train and a run's methods give what the commands give for the same data in files."""

import json
import os
import shutil
from functools import partial

import numpy as np
import pandas
import pytest
from safetensors.torch import load_file

import shoal
from shoal.children import started
from tests import clicks, events, families
from tests.closeness import assert_tensors_equal
from tests.runs import TINY_GPT, assert_identical, assert_same_curve, command, refusal

GPT = {"seq_len": 16, "vocab_size": 300, "batch": 8}
GPT["model"] = {"hidden": 16, "layers": 2, "heads": 2, "experts": 4, "expert_hidden": 24}


def written(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def evaluated(capsys, *parts):
    capsys.readouterr()
    command("eval", *parts)
    return json.loads(capsys.readouterr().out)


def test_texts_train_as_their_file_does_and_the_moved_run_resumes(text, tmp_path, capsys):
    texts, seen = text.read_text(encoding="utf-8").splitlines(), []
    file = written(tmp_path / "texts.jsonl", ({"text": each} for each in texts))
    options = {"steps": 4, "precision": "fp64", "device": "cpu", "on_metrics": seen.append}
    run = shoal.train("gpt", data=texts, out=tmp_path / "a", stop_at=2, **GPT, **options)
    assert seen == run.metrics == lines_of(tmp_path / "a" / "metrics.jsonl")
    assert [line["step"] for line in seen] == [0, 1, 2]
    assert "step 2/4" in capsys.readouterr().out

    moved = shutil.move(tmp_path / "a", tmp_path / "moved")
    command("train gpt --device cpu --out", moved)
    usual = TINY_GPT, "--steps 4 --precision fp64 --device cpu --data", file
    command("train gpt", *usual, "--out", tmp_path / "b")
    assert_same_curve(moved, tmp_path / "b", 1e-10)

    prompts = written(tmp_path / "prompts.jsonl", [{"prompt": "The cat"}, {"prompt": "A"}])
    out = tmp_path / "answers.jsonl"
    command("generate", moved, "--data", prompts, "--max-tokens 5 --samples 2 --out", out)
    answers = shoal.open_run(moved).generate(["The cat", "A"], max_tokens=5, samples=2)
    assert answers == [line["completion"] for line in lines_of(out)]


@pytest.mark.integration
def test_calls_in_a_with_block_share_a_process_and_follow_the_run(text, tmp_path, monkeypatch):
    run, usual = tmp_path / "run", (TINY_GPT, "--steps 40 --optim.lr 0.03 --data", text)

    def by_command(prompt):
        prompts, out = written(tmp_path / "p.jsonl", [{"prompt": prompt}]), tmp_path / "a.jsonl"
        command("generate", run, "--data", prompts, "--max-tokens 9 --out", out)
        return lines_of(out)[0]["completion"]

    command("train gpt", *usual, "--stop-at 1 --out", run)
    before = {*started}
    with shoal.open_run(run) as opened:
        early = [opened.generate(prompt, max_tokens=9) for prompt in ("The", "A", "The")]
        assert early == [by_command(prompt) for prompt in ("The", "A", "The")]
        (pid,) = started - before
        assert opened.evaluate() == opened.evaluate()
        command("train gpt --out", run)
        assert opened.generate("The", max_tokens=9) == by_command("The") != early[0]
        monkeypatch.chdir(tmp_path)
        assert opened.generate(["A"], max_tokens=9, out="here.jsonl") == [by_command("A")]
        assert started - before == {pid}
        with pytest.raises(shoal.ShoalError, match="temperature"):
            opened.generate("The", temperature=-1)
        assert opened.generate("A", max_tokens=9) == by_command("A")
        (pid,) = started - before
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.integration
def test_a_reward_function_trains_as_its_file_does(tmp_path, capsys):
    model = families.publish("qwen3_moe", tmp_path / "model", num_hidden_layers=2)
    prompts = [{"prompt": f"w{n} w{2 * n}", "wanted": n} for n in range(1, 9)]
    file, calls = written(tmp_path / "prompts.jsonl", prompts), []
    (tmp_path / "reward.py").write_text(
        "def near(completions, wanted, **_):\n"
        "    return [-abs(len(c) - n) for c, n in zip(completions, wanted)]\n"
    )

    async def near(prompts, completions, wanted):
        calls.append(len(prompts))
        return -abs(np.array([*map(len, completions)]) - wanted)

    run = shoal.train(
        "lm", init_from=model, data=prompts, val_data=prompts, reward=near, out=tmp_path / "a",
        layout="ep=2", steps=2, batch=4, grpo={"group": 3, "max_tokens": 6}, precision="fp64",
        optim={"lr": 0.01, "eps": 0.001}, device="cpu",
    )  # fmt: skip
    command(
        "train lm --init-from", model, "--data", file, "--val-data", file, "--steps 2 --batch 4",
        "--grpo.group 3 --grpo.max-tokens 6 --precision fp64 --optim.lr 0.01 --optim.eps 0.001",
        "--device cpu --reward", [f"{tmp_path}/reward.py:near"], "--out", tmp_path / "b",
    )  # fmt: skip
    for key in ("reward", "grad_norm", "val_reward"):
        expected = [line[key] for line in lines_of(tmp_path / "b" / "metrics.jsonl") if key in line]
        assert [line[key] for line in run.metrics if key in line] == pytest.approx(expected)
        assert any(expected)
    assert 12 in calls
    assert "is a Python function; name its file with --reward" in refusal("eval", run.path)
    assert run.evaluate() == pytest.approx(evaluated(capsys, tmp_path / "b"))


@pytest.mark.slow
def test_a_reward_that_raises_stops_the_run_after_saving_it(tmp_path):
    model = families.publish("qwen3_moe", tmp_path / "model", num_hidden_layers=2)
    steps = []

    def score(completions, **_):
        return [len(each) / (1 not in steps) for each in completions]

    train = partial(shoal.train, "lm", init_from=model, out=tmp_path / "run", steps=2, batch=2)
    train = partial(train, data=[f"w{n} w1" for n in range(9)], grpo={"max_tokens": 4})
    with pytest.raises(shoal.ShoalError, match="score raised ZeroDivisionError") as caught:
        train(reward=score, on_metrics=lambda line: steps.append(line["step"]))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step-000001"]
    with pytest.raises(shoal.ShoalError, match="give it again as reward="):
        train()
    chat = [{"role": "user", "content": "w1"}]
    answer = shoal.open_run(model).generate(
        chat, max_tokens=3, reward=lambda completion_ids, **_: [min(1, len(completion_ids[0])) + 2],
        as_records=True, layout="ep=2",
    )  # fmt: skip
    assert (answer["messages"], answer["reward"]) == (chat, 3)


@pytest.mark.slow
def test_a_data_set_with_splits_tunes_adapters_that_export_alike(tmp_path):
    import datasets

    model = families.publish("qwen3_moe", tmp_path / "model", num_hidden_layers=2)
    chats = [{"messages": chat} for chat in families.write_chats(tmp_path / "all.jsonl", 16)]
    splits = {"train": chats[:12], "validation": chats[12:]}
    data = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()})
    run = shoal.train("lm", init_from=model, data=data, lora={"rank": 2}, out=tmp_path / "a")
    train, held = (written(tmp_path / f"{k}.jsonl", v) for k, v in splits.items())
    files = "--data", train, "--val-data", held
    command("train lm --lora.rank 2 --init-from", model, *files, "--out", tmp_path / "b")
    assert_identical(run.path, tmp_path / "b")
    command("export", tmp_path / "b", "--adapter --out", tmp_path / "theirs")
    folders = run.export(tmp_path / "ours", adapter=True), tmp_path / "theirs"
    assert_tensors_equal(*(load_file(f / "adapter_model.safetensors") for f in folders))


@pytest.mark.slow
def test_a_frame_trains_on_servers_and_is_scored_as_its_file_is(tmp_path, capsys):
    log, new = clicks.plain_log(2000), clicks.plain_log(50, seed=1)
    items = pandas.DataFrame({"item": range(60), "brand": [f"b{n % 7}" for n in range(60)]})
    run = shoal.train(
        "ctr", data=log, join={"item": items}, servers=1, out=tmp_path / "a", batch=64, steps=4,
        model={"hidden": 16}, table={"dim": 4}, device="cpu",
    )  # fmt: skip
    file, side = clicks.saved(log, tmp_path / "log.csv"), clicks.saved(items, tmp_path / "i.csv")
    options = clicks.SMALL, "--steps 4 --join", [f"{side}:item"], "--data", file
    command("train ctr", *options, "--out", tmp_path / "b")
    assert_same_curve(run.path, tmp_path / "b", 1e-5)
    rows, out = clicks.saved(new, tmp_path / "new.csv"), tmp_path / "scores.jsonl"
    command("predict", run.path, "--keep user --data", rows, "--out", out)
    assert run.predict(new.to_dict("records"), keep="user") == lines_of(out)
    assert run.evaluate(new) == pytest.approx(evaluated(capsys, run.path, "--data", rows))


@pytest.mark.slow
def test_a_recommender_takes_and_gives_records(tmp_path):
    log = events.events_of()
    run = shoal.train("rec", data=log, out=tmp_path / "a", steps=3, device="cpu")
    file, out = clicks.saved(log, tmp_path / "log.csv"), tmp_path / "top.jsonl"
    command("train rec --steps 3 --device cpu --data", file, "--out", tmp_path / "b")
    command("predict", tmp_path / "b", "--top 2 --data", file, "--out", out)
    assert run.predict(log, top=2) == [pytest.approx(line) for line in lines_of(out)]


@pytest.mark.slow
def test_ernie_fills_masks_and_then_labels_texts(text, tmp_path, capsys):
    texts = text.read_text(encoding="utf-8").splitlines()
    sizes = {"model": {"hidden": 16, "layers": 1, "heads": 2}, "seq_len": 24, "vocab_size": 150}
    base = shoal.train("ernie", data=text, out=tmp_path / "a", steps=2, **sizes)
    capsys.readouterr()
    command("generate", base.path, "--prompt", ["The [MASK] paints"])
    expected = capsys.readouterr().out
    assert base.generate("The [MASK] paints") + "\n" == expected
    rows = [{"text": each, "label": "cat" in each} for each in texts]
    run = shoal.train(
        "ernie", init_from=base, task="classify", data=rows, out=tmp_path / "b", steps=2
    )
    file, out = written(tmp_path / "rows.jsonl", rows[:3]), tmp_path / "labels.jsonl"
    command("predict", run.path, "--data", file, "--out", out)
    assert run.predict(texts[:3]) == lines_of(out)


@pytest.mark.slow
def test_fno_takes_and_gives_arrays(tmp_path):
    x = np.random.default_rng(0).normal(size=(30, 1, 16))
    np.savez(file := tmp_path / "fields.npz", x=x, y=x.cumsum(2))
    run = shoal.train("fno", data={"x": x, "y": x.cumsum(2)}, out=tmp_path / "a", steps=2, batch=4)
    command("train fno --steps 2 --batch 4 --data", file, "--out", tmp_path / "b")
    command("predict", tmp_path / "b", "--data", file, "--out", tmp_path / "y.npy")
    np.testing.assert_allclose(run.predict(x), np.load(tmp_path / "y.npy"), rtol=1e-5)


@pytest.mark.integration
def test_a_bad_record_is_named_by_its_index_and_nothing_is_left(tmp_path):
    data = [{"text": "One."}, {"text": "Two."}, {"text": 3}]
    with pytest.raises(shoal.ShoalError, match=r'^data\[2\]: "text" is not a string'):
        shoal.train("gpt", data=data, out=tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_missing_run_is_refused_as_the_commands_refuse_it(tmp_path):
    with pytest.raises(shoal.ShoalError) as caught:
        shoal.open_run(tmp_path / "none")
    assert str(caught.value) == refusal("eval", tmp_path / "none")
