"""Each command and Python entry, on a small and a larger input, beside what users run instead.

A time is that of a whole process, with its imports, and with an empty data cache. The peers are in
command_peers.py. The tiny model has the open model's tokenizer, and so shows the fixed costs.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pandas
import transformers
from chats import MODEL, write_chats
from harness import describe_machine, processor_seconds, speedup
from open_models import write_model
from workloads import WORKLOADS

import shoal

PEERS = Path(__file__).with_name("command_peers.py")
TOKENS, STEPS, BATCH = 16, 2, 2
ENOUGH_SECONDS = 5
"""A row that has taken this long gets no further round."""
PROMPTS = ("Name a fish.", "Name a bird.", "Name a tree.")
TINY_GPT = "--seq-len 32 --vocab-size 512 --model.hidden 32 --model.layers 2 --model.heads 2"
TRAIN = (
    "import shoal, sys; model, data, held_out, steps, batch, out = sys.argv[1:]; "
    "shoal.train('lm', init_from=model, data=data, val_data=held_out, lora={'rank': 8}, "
    "steps=int(steps), eval_every=int(steps), batch=int(batch), device='cpu', out=out)"
)
ASK = "[print(run.generate([p], max_tokens=int(sys.argv[2]), temperature=0)) for p in sys.argv[3:]]"
CONVERSE = f"import shoal, sys; run = shoal.open_run(sys.argv[1]); {ASK}"
CONVERSE_WITH = f"import shoal, sys\nwith shoal.open_run(sys.argv[1]) as run: {ASK}"
TRL_HELP = '-c "from trl.cli import main; main()"'


class Row(NamedTuple):
    """Its commands are Python's arguments, in which OUT is a new folder and {NAME} an input."""

    entry: str
    work: str
    ours: str
    peer: str = "none"
    theirs: str = ""
    compiles: bool = False
    """Whether the first side starts with no kernels, and leaves its caches to the second."""


def rows() -> Iterator[Row]:
    peer = shlex.quote(str(PEERS))
    yield Row("--help", "the commands", "-m shoal --help", "`trl`", f"{TRL_HELP} --help")
    yield Row("--help", "`train lm`", "-m shoal train lm --help", "`trl sft`", f"{TRL_HELP} sft -h")
    yield Row("doctor", "2 processes", "-m shoal doctor")
    for count in (1000, 20_000):
        ours = f"-m shoal prepare {{texts[{count}]}} --tokenizer {{tiny}} --out OUT/tokens"
        theirs = f"{peer} prepare {{tiny}}/tokenizer.json {{texts[{count}]}} OUT/tokens"
        yield Row("prepare", f"{count:,} texts", ours, "tokenizers", theirs)
    for size, count in (("tiny", 2), ("open", 16)):
        model, run, adapter = f"{{{size}}}", f"{{tuned[{size}]}}", f"{{adapter[{size}]}}"
        chats, prompts, which = f"{{chats[{count}]}}", f"{{prompts[{count}]}}", f"the {size} model"
        ours, theirs = f"-m shoal eval {model} --data {chats}", f"{peer} evaluate {model} {chats}"
        yield Row("eval", f"{which}, {count} chats", ours, "transformers", theirs)
        ours = f"-m shoal generate {model} --data {prompts} --max-tokens {TOKENS} --temperature 0"
        ours, theirs = f"{ours} --out", f"{peer} generate {model} {prompts} {TOKENS}"
        ours, theirs = (f"{words} OUT/answers.jsonl" for words in (ours, theirs))
        yield Row("generate", f"{which}, {count} prompts", ours, "transformers", theirs)
        ours, theirs = f"-m shoal export {run} --out", f"{peer} export {model} {adapter}"
        yield Row("export", f"{which}, with LoRA", f"{ours} OUT/m", "peft", f"{theirs} OUT/m")
        given = f"{model} {{chats[{STEPS * BATCH}]}} {{chats[1]}} {STEPS} {BATCH} OUT/run"
        ours, theirs = f'-c "{TRAIN}"', f"{peer} train"
        work = f"{which}, {STEPS} steps of LoRA"
        yield Row("shoal.train", work, f"{ours} {given}", "TRL", f"{theirs} {given}")
    for size, calls in (("tiny", 1), ("open", 3)):
        given = f"{TOKENS} {shlex.join(PROMPTS[:calls])}"
        ours = f'-c "{CONVERSE}" {{tuned[{size}]}} {given}'
        theirs = f"{peer} converse {{{size}}} {{adapter[{size}]}} {given}"
        work = f"the {size} model, {calls} × `generate`"
        yield Row("shoal.open_run", work, ours, "peft", theirs)
    ours = ours.replace(CONVERSE, CONVERSE_WITH)
    yield Row("shoal.open_run", f"{work} in a `with` block", ours, "peft", theirs)
    for count in (100, 5000):
        ours = f"-m shoal predict {{classifier}} --data {{table[{count}]}} --out OUT/scores.csv"
        theirs = f"{peer} predict {{exported}} {{table[{count}]}} OUT/scores.csv"
        yield Row("predict", f"a tiny ERNIE, {count:,} texts", ours, "transformers", theirs)
    for count in (100, 100_000):
        ours = f"-m shoal report {{history[{count}]}} --out OUT/report.html"
        theirs = f"{peer} read_metrics {{history[{count}]}}"
        yield Row("report", f"{count:,} steps", ours, "pandas, only reading them", theirs)
    yield Row("plan", "gpt `base`, 8 GPUs", "-m shoal plan gpt --preset base --gpus 8 --card h100")
    ours = "-m shoal plan lm --architecture {qwen}/config.json --seq-len 4096 --batch 512"
    yield Row("plan", "Qwen3-30B-A3B, 64 GPUs", f"{ours} --gpus 64 --card h100")
    yield Row("verify", "a tiny gpt, `dp=2`", f"-m shoal verify gpt {TINY_GPT} --layout dp=2")
    ours = f"-m shoal verify gpt --batch 4 --seq-len 64 {WORKLOADS['A']} --layout ep=2"
    yield Row("verify", "a gpt of 8 experts, `ep=2`", ours)
    ours = f"-m shoal train gpt {TINY_GPT} --model.experts 4 --steps 20 --out OUT/run"
    yield Row("train", "a small MoE, with no compiled kernels", ours, "the same again", ours, True)


def python(words: list[str], variables: dict[str, str]) -> str:
    done = subprocess.run(
        [sys.executable, *words], env=os.environ | variables, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"python {shlex.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


class Inputs:
    """Makes each input when a row first names it."""

    def __init__(self, source: str, model: str, folder: Path) -> None:
        self._source, self._model, self._folder = source, model, folder

    def path(self, kind: str, size: str) -> Path:
        suffix = {"table": ".csv", **dict.fromkeys(("chats", "prompts", "texts"), ".jsonl")}
        if not (path := self._folder / f"{kind}-{size}{suffix.get(kind, '')}").exists():
            getattr(self, kind)(path, size)
        return path

    def _problems(self, count: str) -> pandas.DataFrame:
        problems = pandas.read_json(self._source, lines=True, dtype=False)
        return problems.sample(int(count), replace=True, random_state=0)

    def _shoal(self, words: str, *more: object) -> None:
        python(["-m", "shoal", *self.filled(words), *map(str, more)], {})

    def filled(self, command: str) -> list[str]:
        def named(found: re.Match[str]) -> str:
            return str(self.path(found[1], found[2] or ""))

        return [re.sub(r"\{(\w+)(?:\[(\w+)\])?\}", named, word) for word in shlex.split(command)]

    def chats(self, path: Path, count: str) -> None:
        write_chats(self._source, path, int(count))

    def prompts(self, path: Path, count: str) -> None:
        prompts = self._problems(count).question.to_frame("prompt")
        prompts.to_json(path, orient="records", lines=True)

    def texts(self, path: Path, count: str) -> None:
        rows = self._problems(count)
        texts = (rows.question + "\n" + rows.answer).to_frame("text")
        texts.to_json(path, orient="records", lines=True)

    def table(self, path: Path, count: str) -> None:
        texts = self._problems(count).question
        is_long = texts.str.len().rank(method="first") > len(texts) / 2
        pandas.DataFrame({"text": texts, "label": is_long.astype(int)}).to_csv(path, index=False)

    def open(self, path: Path, _: str) -> None:
        """Copy the model, so that no contender waits for the hub."""
        for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
            kind.from_pretrained(self._model).save_pretrained(path)

    def tiny(self, path: Path, _: str) -> None:
        (tokenizer := transformers.AutoTokenizer.from_pretrained(self._model)).save_pretrained(path)
        config = transformers.LlamaConfig(
            vocab_size=len(tokenizer), hidden_size=64, intermediate_size=128, num_hidden_layers=2,
            num_attention_heads=2, eos_token_id=tokenizer.eos_token_id,
        )  # fmt: skip
        transformers.set_seed(0)
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(path)

    def tuned(self, path: Path, size: str) -> None:
        data = "--data {chats[1]} --val-data {chats[1]} --steps 1 --batch 1"
        self._shoal(f"train lm --init-from {{{size}}} {data} --lora.rank 8 --out", path)

    def adapter(self, path: Path, size: str) -> None:
        self._shoal(f"export {{tuned[{size}]}} --adapter --out", path)

    def classifier(self, path: Path, _: str) -> None:
        task = "--task classify --data {table[100]} --steps 2"
        self._shoal(f"train ernie --preset tiny {task} --out", path)

    def exported(self, path: Path, _: str) -> None:
        self._shoal("export {classifier} --out", path)

    def history(self, path: Path, count: str) -> None:
        """Lengthen a run's metrics."""
        shutil.copytree(self.path("tuned", "tiny"), path)
        lines = (file := path / "metrics.jsonl").read_text().splitlines()
        line = next(line for line in map(json.loads, lines) if "loss" in line)
        steps = ({"step": n, "loss": 2 + n % 7 / 50 + 9 / n} for n in range(1, int(count) + 1))
        file.write_text("".join(f"{json.dumps(line | step)}\n" for step in steps))

    def qwen(self, path: Path, _: str) -> None:
        write_model("Qwen3-30B-A3B", path)


def seconds_of(words: list[str], variables: dict[str, str]) -> tuple[float, float]:
    """Return the seconds on the clock and of the processors."""
    with tempfile.TemporaryDirectory() as out:
        placed = [re.sub(r"\AOUT(?=/)", out, word) for word in words]
        began, spent = time.perf_counter(), processor_seconds()
        python(placed, {"SHOAL_CACHE": f"{out}/cache"} | variables)
        return time.perf_counter() - began, processor_seconds() - spent


def compiled() -> dict[Path, float]:
    """Return when each of the kernels in Numba's cache was written."""
    folder = Path(os.environ.get("NUMBA_CACHE_DIR") or Path(shoal.__file__).parent)
    return {path: path.stat().st_mtime for path in folder.rglob("*.nbc")}


def compare(row: Row, inputs: Inputs, rounds: int) -> str:
    sides = [inputs.filled(command) for command in (row.ours, row.theirs) if command]
    turns: list[list[tuple[float, float]]] = []
    began = time.monotonic()
    while len(turns) < rounds and time.monotonic() < began + ENOUGH_SECONDS:
        with tempfile.TemporaryDirectory() as shared:
            caches = {name: f"{shared}/{name}" for name in ("NUMBA_CACHE_DIR", "SHOAL_CACHE")}
            variables = caches if row.compiles else {}
            turns.append([seconds_of(words, variables) for words in sides])
    ours, *theirs = ([*zip(*side, strict=True)] for side in zip(*turns, strict=True))
    cells = [f"`{row.entry}`", row.work, *(f"{statistics.median(each):.2f}" for each in ours)]
    cells += [row.peer, *(f"{statistics.median(each):.2f}" for side in theirs for each in side)]
    cells += [speedup(ours[0], theirs[0][0])] if theirs else [""] * 3
    return f"| {' | '.join(cells)} | {len(turns)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", required=True, help="GSM8K's training set, as JSON Lines")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3, help="the most, for the quick rows")
    parser.add_argument("--only", default="", help="a pattern for rows, such as 'eval.*tiny|plan'")
    parser.add_argument("--inputs", type=Path, help="a folder in which to keep the inputs")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(describe_machine("torch", "transformers", "peft", "trl"))
    print("| Entry | Work | Seconds | CPU | Peer | Seconds | CPU | Shoal's speed-up | Rounds |")
    print("|---" * 9 + "|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.inputs or Path(scratch)).mkdir(parents=True, exist_ok=True)
        inputs = Inputs(options.chats, options.model, folder)
        for row in sorted(rows(), key=lambda row: row.entry):
            if re.search(options.only, f"{row.entry} {row.work}"):
                inputs.filled(row.ours)
                before, line = compiled(), compare(row, inputs, options.rounds)
                if compiled() != before:  # Compiling is timed in a row of its own.
                    line = compare(row, inputs, options.rounds)
                print(line, flush=True)


if __name__ == "__main__":
    main()
