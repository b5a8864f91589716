"""A short run of every recipe with its defaults, and the commands that follow one."""

import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

from gpu_turns import Row
from open_models import MODELS, TINY, write_chats, write_model

# In a job, commands end with a semicolon, and `{0}` is the folder of the inputs.
_TUNE = "train lm --data {0}/chats.jsonl --init-from {0}/"
_ASK = "generate run --chat --prompt w1 --max-tokens 8"
JOBS = {
    "gpt": "train gpt --preset tiny; generate run --prompt The --max-tokens 8; eval run",
    "lm, LoRA": f"{_TUNE}Qwen3-30B-A3B --lora.rank 6; {_ASK}; export run --out out --adapter",
    "lm, all weights": f"{_TUNE}gpt-oss-20b; export run --out out",
    "lm, DPO": "train lm --data {0}/pairs.jsonl --init-from {0}/gpt-oss-20b --lora.rank 8",
    "ernie": "train ernie --preset tiny; train ernie --task classify --init-from run --out tuned "
    "--data {0}/labelled.csv; predict tuned --data {0}/labelled.csv --out labels.csv",
    "ctr": "train ctr --data {0}/clicks.csv; predict run --data {0}/clicks.csv --out scores.csv",
    "fno": "train fno",
}
# These need what only a GPU has: its defaults, its loss scale, its streams, or its time.
ON_A_GPU = {
    "gpt, fp16": "train gpt --preset tiny --precision fp16 --model.style gpt2 --model.dropout 0.1",
    "gpt, offloaded": "train gpt --preset tiny --offload optimizer activations --recompute",
    "gpt, Muon, resumed": "train gpt --preset tiny --optim.name muon --stop-at 5; train gpt",
    "ctr on servers": "train ctr --servers 2",
}


def _write_inputs(folder: Path) -> None:
    for name in MODELS:
        write_model(name, folder / name, "cpu", **TINY | {"num_hidden_layers": 2})
    write_chats(folder / "chats.jsonl", 200, (20, 90))
    pairs = ({"prompt": f"w{n}", "chosen": f"w{n + 1}", "rejected": "w0 w0"} for n in range(200))
    (folder / "pairs.jsonl").write_text("".join(f"{json.dumps(pair)}\n" for pair in pairs))
    texts = (f"{n} is {('even', 'odd')[n % 2]},{n % 2}\n" for n in range(400))
    (folder / "labelled.csv").write_text("".join(["text,label\n", *texts]))
    clicks = (f"u{n % 50},i{n % 31},{int(n % 31 < 9)}\n" for n in range(4000))
    (folder / "clicks.csv").write_text("".join(["user,item,label\n", *clicks]))


def _job(inputs: str, device: str, name: str, commands: str) -> Row:
    row = partial(Row, f"recipe: {name}", target="runs on the kernels")
    # A dry run has the CPU's plain operators here, and the other rows stand in for the kernels.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "SHOAL_KERNELS": str(int(device == "cuda"))}
    with tempfile.TemporaryDirectory() as folder:
        for command in commands.split(";"):
            words = [word.format(inputs) for word in command.split()]
            if words[0] == "train":
                words += ["--out", "run"] * ("--out" not in words)
                words += ["--device", device, "--steps", "20" if device == "cuda" else "2"]
            done = subprocess.run(
                [sys.executable, "-m", "shoal", *words], cwd=folder, env=environment, text=True,
                stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            )  # fmt: skip
            lines = done.stdout.splitlines()
            faults = lines[-1:] if done.returncode else [x for x in lines if "a slower one" in x]
            if done.returncode or faults:
                print(done.stdout, file=sys.stderr)
                return row(f"shoal {words[0]}: {' '.join(faults)}", met=False)
        metrics = map(json.loads, Path(folder, "run", "metrics.jsonl").read_text().splitlines())
        losses = [line["loss"] for line in metrics if line.get("loss") is not None]
    return row(f"loss {losses[0]:.3f} to {losses[-1]:.3f}", met=math.isfinite(losses[-1]))


def rows(device: str) -> Iterator[Row]:
    jobs = JOBS | ON_A_GPU if device == "cuda" else JOBS
    with tempfile.TemporaryDirectory() as inputs, ThreadPoolExecutor(os.cpu_count()) as pool:
        _write_inputs(Path(inputs))
        started = [pool.submit(_job, inputs, device, *job) for job in jobs.items()]
        yield from (job.result() for job in as_completed(started))
