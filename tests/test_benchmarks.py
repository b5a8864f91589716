"""Every benchmark runs, at a tiny size. The peers that only `make bench` installs are left out."""

import json
import math
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import everything
import pytest
import torch
from everything import EVERY
from time_to_loss import START, search

from tests import families
from tests.recipes.test_ernie_tasks import TINY, reviews
from tests.runs import TINY_GPT, command

TINY_OPTIONS = {
    "moe_step": "--rounds 1 --workloads A --only ^Shoal(.in.bf16)?$|stock|own.2048|ep=2",
    "growth": "--rounds 1",
    "ernie_step": "--rounds 1",
    "traced": f"gpt {TINY_GPT} --precision bf16",
    "table": "--rounds 1 --rows 300000 --only process$|server$|torch",
    "spilling": "--rounds 1 --rows 80000",
    "ctr": "--rounds 1 --rows 20000 --files 100",
    "serving": "--first-rows 10000 --daily-rows 10000 --gap 1",
    "time_to_loss": "--rounds 1 --steps 4",
    "cluster": "",
    "plans": "--rounds 1 --only fno",
    "splits": "--rounds 1",
    "fft": "--rounds 1",
    "reading": "--megabytes 1",
    "starting": "--rounds 1 --only ep=2",
    "faults": "--faults 1 --recipes gpt --kinds kill",
    "tuning": "--rounds 1 --model {0}/moe --chats {0}/chats.jsonl",
    "generating": "--rounds 1 --tokens 4 --model {0}/moe --chats {0}/chats.jsonl",
    "grpo_step": "--rounds 1 --tokens 4 --model {0}/moe --chats {0}/chats.jsonl",
    "quantized": "--rounds 1 --model {0}/moe --chats {0}/chats.jsonl --only cpu",
    "labelling": "--model {0}/bert --phrases {0}/phrases.tsv",
    "rec": "--size 2000 --items 2000",
    "defaults": "--steps 1 1",
    "scores": "--tables {1} --only 5% --alone=",
    "chats": "--count 50 --chats {0}/chats.jsonl",
    "commands": "--rounds 1 --chats {0}/chats.jsonl --only help|tiny|1,000|100.s",
}


def test_every_benchmark_has_a_tiny_size_and_a_place_in_the_manual():
    manual = (Path(__file__).parents[1] / "docs" / "benchmarks.md").read_text()
    assert set(EVERY) == TINY_OPTIONS.keys() == set(re.findall(r"benchmarks/(\w+)\.py", manual))


def test_an_interrupted_set_of_benchmarks_goes_on_from_the_stored_figures(
    tmp_path, monkeypatch, capfd
):
    script = "import sys; print(open(__file__ + '.calls', 'a').write('x'), 'figure'); sys.exit({})"
    monkeypatch.setattr(everything, "__file__", str(tmp_path / "everything.py"))

    def calls(code, *options):
        (tmp_path / "reading.py").write_text(script.format(0))
        (tmp_path / "fft.py").write_text(script.format(code))
        words = ["--only", "reading", "fft", "--figures", str(tmp_path / "figures"), *options]
        monkeypatch.setattr(sys, "argv", ["everything.py", *words])
        with pytest.raises(SystemExit, match="failed: fft") if code else nullcontext():
            everything.main()
        assert capfd.readouterr().out.count("1 figure") == 2
        return [(tmp_path / f"{name}.py.calls").stat().st_size for name in ("reading", "fft")]

    assert calls(1) == [1, 1]
    assert calls(0) == [1, 2]
    assert calls(0, "--data", "other.txt") == [2, 2]
    assert calls(0, "--data", "other.txt", "--afresh") == [3, 3]


def test_search_for_settings_finds_the_bottom_of_a_bowl():
    best = START | {"optim.lr": 0.005, "optim.beta1": 0.6, "optim.embedding-ratio": 7.5}

    def run(tried):
        return [{"val_loss": math.dist(each.values(), best.values())} for each in tried]

    assert search(SimpleNamespace(run=run), dict) == best


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    families.publish("qwen3_moe", folder / "moe", torch.bfloat16)
    chats = ({"question": f"w{n} w1", "answer": f"w2 w{n}"} for n in range(50))
    (folder / "chats.jsonl").write_text("".join(f"{json.dumps(chat)}\n" for chat in chats))
    rows = reviews(2000).rename(columns={"text": "sentence"})
    rows = rows.assign(label=(rows.label == "glad").astype(int))[["sentence", "label"]]
    rows.to_csv(data := folder / "phrases.tsv", sep="\t", index=False)
    task = "--task classify --text-field sentence --steps 1 --data"
    command("train ernie", TINY, task, data, "--out", folder / "run")
    command("export", folder / "run", "--out", folder / "bert")
    return folder


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", EVERY)
def test_benchmark_gives_figures(name, inputs, request):
    script = Path(__file__).parents[1] / "benchmarks" / f"{name}.py"
    tables = name == "scores" and request.getfixturevalue("shared_data")
    if name in ("chats", "commands"):
        request.getfixturevalue("hub")("HuggingFaceTB/SmolLM2-135M-Instruct")
    options = TINY_OPTIONS[name].format(inputs, tables).split()
    done = subprocess.run(
        [sys.executable, script, *options], capture_output=True, text=True, timeout=880
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"\| [0-9.,]+\b[^|]*\||[0-9] GiB", done.stdout), done.stdout
