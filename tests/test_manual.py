"""Runs the manual's commands, page by page, on small stand-ins for the files that they name."""

import gzip
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from glob import glob
from pathlib import Path
from urllib.request import urlopen

import pytest

from shoal.cli.arguments import parse
from shoal.cli.score import Score
from shoal.cli.serve import Serve
from tests.families import publish
from tests.runs import command, metrics

ROOT = Path(__file__).parents[1]
TUTORIALS = ROOT / "docs" / "tutorials"
INFERENCE = ROOT / "docs" / "inference.md"  # It goes on from a tutorial.
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {INFERENCE})]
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


def blocks_in(page):
    """The language and the text of each block of code."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def commands_of(block):
    lines = block.replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def commands_in(page):
    return commands_of("".join(text for kind, text in blocks_in(page) if kind == "sh"))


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


def follow(words, on, hub, shorter=SHORTER):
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
    options += [] if "--dry-run" in options else shorter.get(name, "").split()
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


def start_service(words, stack):
    """Start `shoal score` on a free port, and return its address."""
    arguments = [sys.executable, "-m", *words[:-1], "--port", "0"]
    service = stack.enter_context(subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True))
    stack.callback(service.terminate)
    return next(line for line in service.stdout if "http://" in line).split()[-1]


@pytest.fixture
def read(on, tmp_path, monkeypatch):
    """`read(page, shorter)` does as a tutorial says, in an empty folder but for the examples.

    It returns what each program printed, and each answer of a service.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("examples").symlink_to(ROOT / "examples")

    def run(page, shorter):
        printed = []
        for kind, text in blocks_in(page):
            if kind == "python" and (name := re.match(r"# (\w+\.py)\n", text)):
                Path(name[1]).write_text(text)
            elif kind == "python":
                exec(text, {})
            for words in commands_of(text) if kind == "sh" else ():
                if words[:2] == ["shoal", "score"]:
                    address = start_service(words, stack)
                elif words[0] == "curl":
                    url = words[1].replace("localhost:8000", address)
                    printed.append(urlopen(url, words[-1].encode(), timeout=60).read().decode())
                elif words[0] in ("python", "torchrun"):
                    launcher = ["-m", "torch.distributed.run"] if words[0] == "torchrun" else []
                    arguments = [sys.executable, *launcher, *words[1:]]
                    printed.append(subprocess.check_output(arguments, text=True, timeout=200))
                else:
                    words = [path for word in words for path in sorted(glob(word)) or [word]]
                    follow(words, on, lambda model: None, shorter)
        return printed

    with ExitStack() as stack:
        yield run


def shown(page, start):
    """The page's first block of output that starts so."""
    return next(text for kind, text in blocks_in(page) if kind != "sh" and text.startswith(start))


@pytest.mark.integration
def test_pretraining_tutorial_resumes_and_exports(read, tmp_path):
    page = tmp_path / "page.md"
    text = (TUTORIALS / "pretrain.md").read_text(encoding="utf-8")
    page.write_text(text.replace("--stop-at 150", "--stop-at 1"))
    Path("docs").symlink_to(ROOT / "docs")
    read(page, SHORTER)
    assert [line["step"] for line in metrics(Path("runs/first"))] == [1, 2]
    assert json.loads(Path("first-model/config.json").read_text())["model_type"] == "mixtral"


@pytest.mark.integration
def test_tuning_tutorial_answers_and_exports_for_serving(read):
    publish("llama", Path(LARGE_MODELS[0]))  # A folder of that name is taken before the hub.
    for page in (TUTORIALS / "tune.md", INFERENCE):
        read(page, SHORTER | {"eval": "--max-tokens 3"})
    answers = [json.loads(line) for line in Path("answers.jsonl").read_text().splitlines()]
    assert [set(answer) for answer in answers] == 40 * [
        set(json.loads(shown(TUTORIALS / "tune.md", '{"prompt": "Tracking')))
    ]
    assert Path("tickets-adapter/adapter_config.json").exists()


@pytest.mark.integration
def test_recommender_tutorial_serves_the_next_volume(read):
    *_, known, unknown = map(json.loads, read(TUTORIALS / "recommend.md", {})[1:])
    assert known["items"][0] == "space-C3"
    assert (
        unknown["items"]
        == json.loads(shown(TUTORIALS / "recommend.md", '{"items": ["travel'))["items"]
    )
    assert metrics(Path("runs/library"), "test_hr_10")[0]["test_hr_10"] > 0.85


@pytest.mark.integration
def test_splitting_tutorial_prints_its_losses_on_every_layout(read):
    def losses(text):
        return [float(line.split()[-1]) for line in text.splitlines()]

    printed = read(TUTORIALS / "split.md", SHORTER)
    expected = losses(shown(TUTORIALS / "split.md", "step 20 "))
    assert list(map(losses, printed)) == 4 * [pytest.approx(expected, abs=2e-3)]
    assert len(metrics(Path("runs/sorter"))) == 2
