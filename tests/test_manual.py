"""Runs the manual's commands, page by page, on small stand-ins for the files that they name."""

import gzip
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from shoal.cli.arguments import parse
from shoal.cli.score import Score
from shoal.cli.serve import Serve
from tests.runs import command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHORTER = {
    "train": "--steps 2 --batch 4 --val-limit 4",
    "generate": "--max-tokens 3",
    "verify": "--steps 1",
}
SERVICES = {"serve": Serve, "score": Score}
LARGE_MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-chinese",
    "google-bert/bert-base-uncased",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
)
# These need a GPU, so no test runs their commands.
HUGE_MODELS = ("Qwen/Qwen3-30B-A3B", "openai/gpt-oss-20b")


def commands_in(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.S)
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


@pytest.fixture
def files(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sentences = text.read_text(encoding="utf-8") + "北京是中国的首都。" * 9
    rows = "label,request_id,item\n" + "".join(f"{n % 2},{n},{n % 6}\n" for n in range(3000))
    log = "click,user,item,seen,price\n" + "".join(
        f"{n % 2},u{n % 9},{n % 6},{n % 5} {n % 4},{n / 7}\n" for n in range(3000)
    )
    lines = 3 * (json.dumps({"text": sentences}) + "\n")
    asked = [(f"What is {n} + {n}?", str(2 * n)) for n in range(200)]
    shapes = {
        "chats.jsonl": ("prompt", "completion"),
        "prompts.jsonl questions.jsonl held-out.jsonl": ("prompt", "answer"),
        "pairs.jsonl": ("prompt", "chosen", "rejected"),
        "gsm8k-train.jsonl.gz": ("question", "answer"),
    }
    contents = {
        "".join(
            json.dumps(dict(zip(fields, (*both, "No."), strict=False))) + "\n" for both in asked
        ): names.split()
        for names, fields in shapes.items()
    }
    contents |= {
        lines: ("corpus.jsonl.gz", "sotu.jsonl.gz", "cmrc2018.jsonl.gz"),
        sentences: ("corpus/a.txt", "my-text/a.txt"),
        rows: ("clicks.csv", "new.csv", "train.csv.gz", "test.csv.gz", "day2/a.csv"),
        log: ("logs/day=2024-03-01/a.csv", "logs/day=2024-03-02/a.csv"),
        "sentence\tlabel\n" + "a joy\t1\na bore\t0\n" * 20: (
            "sst2-train.tsv.gz",
            "sst2-dev.tsv.gz",
        ),
        "user,item,time,rating\n"
        + "".join(f"{n % 97},{n % 53},{n},{n % 5 + 1}\n" for n in range(999)): (
            "events.csv",
            "today.csv",
        ),
        "item,brand\n" + "".join(f"{n},b{n % 7}\n" for n in range(60)): ("items.csv",),
        "id,sentence\n7,a joy\n": ("reviews.csv",),
        "北 B-LOC\n京 I-LOC\n好 O\n\n" * 40: ("peopledaily.txt.gz",),
    }
    for content, names in contents.items():
        for path in map(Path, names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes((gzip.compress if path.suffix == ".gz" else bytes)(content.encode()))
    Path("examples").symlink_to(ROOT / "examples")


def command_in(folder, words):
    before = os.getcwd()
    os.chdir(folder)
    try:
        command(words)
    finally:
        os.chdir(before)


def follow(words, on, hub):
    if words[0] == "torchrun":  # It needs a cluster, so its options go to a dry run.
        words = [*words[words.index("shoal") :], "--data", "corpus", "--dry-run"]
    if words[:2] == ["python", "-c"]:
        subprocess.run([sys.executable, *words[1:]], check=True, timeout=100)
    if words[0] == "mkdir":
        Path(words[1]).mkdir()
    if "shoal" not in words[:2]:
        return
    name, *options = words[words.index("shoal") + 1 :]
    if name in SERVICES:  # They would not return.
        parse(SERVICES[name], [option for option in options if option != "&"], name)
        return
    for model in (word for word in options if word in (*LARGE_MODELS, "openai-community/gpt2")):
        hub(model)
    layout = re.search(r"--layout (\S+)|--nproc (\d+)", " ".join(options))
    alone = not layout or "--dry-run" in options or name == "plan"
    options += [] if "--dry-run" in options else SHORTER.get(name, "").split()
    on(1 if alone else layout[1] or int(layout[2]), command_in, os.getcwd(), [name, *options])


def is_large(page):
    return any(model in words for words in commands_in(page) for model in LARGE_MODELS)


@pytest.mark.integration
@pytest.mark.parametrize("page", list(filter(commands_in, PAGES)), ids=lambda page: page.name)
def test_commands_run(page, files, on, hub):
    """Up to the first that starts from a large model."""
    for words in commands_in(page):
        if set(words) & {*LARGE_MODELS, *HUGE_MODELS}:
            break
        follow(words, on, hub)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(is_large, PAGES)), ids=lambda page: page.name)
def test_commands_with_large_models_run(page, files, on, hub):
    for words in commands_in(page):
        follow(words, on, hub)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8")
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles
            ], anchor
