"""Turning a file of chats into tokens and targets, against the preparation of TRL's SFTTrainer.

Both sides read the same JSON Lines file with an empty cache, learn only the assistant's turns, cut
at the same length, and leave the result on disk. TRL runs alone and with a process for each core.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from datetime import date
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import pandas
from harness import describe_machine, processor_seconds, speedup

MODEL, SEQ_LEN = "HuggingFaceTB/SmolLM2-135M-Instruct", 1024
# Prepares a file in a folder, and returns what counts the tokens.
Prepare = Callable[[Path, str], Callable[[], int]]


def write_chats(source: str, path: Path, count: int) -> Path:
    """Repeat a file's chats, each with a number of its own, so that no two are the same."""

    def chats() -> Iterator[list[dict[str, str]]]:
        for record in pandas.read_json(source, lines=True, dtype=False).to_dict("records"):
            roles = {"user": "question", "assistant": "answer"}
            yield record.get("messages") or [
                {"role": role, "content": record[field]} for role, field in roles.items()
            ]

    with path.open("w") as file:
        for number, (first, *rest) in enumerate(islice(cycle(chats()), count)):
            numbered = first | {"content": f"{number}. {first['content']}"}
            print(json.dumps({"messages": [numbered, *rest]}), file=file)
    return path


@cache
def by_shoal(model: str) -> Prepare:
    from shoal.data.chat import ChatTemplate, Reading, chat_files, tokenized
    from shoal.data.hub import PretrainedModel
    from shoal.data.text import tokenizer_of_transformers

    template = ChatTemplate(tokenizer_of_transformers(PretrainedModel(model), []), [], date.today())

    def prepare(path: Path, folder: str) -> Callable[[], int]:
        os.environ["SHOAL_CACHE"] = folder
        files = chat_files([str(path)], Reading("text", False, None, None))
        samples = tokenized(files, template, SEQ_LEN)
        return lambda: samples.tokens

    return prepare


@cache
def by_trl(model: str, processes: int | None) -> Prepare:
    import datasets
    import transformers as hf
    import trl

    datasets.disable_progress_bars()
    hf.logging.set_verbosity_error()
    tokenizer = hf.AutoTokenizer.from_pretrained(model)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    network = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=1, **sizes))
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant")]
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            folder, max_length=SEQ_LEN, assistant_only_loss=True, use_cpu=True, report_to=[]
        )
        one = datasets.Dataset.from_list([{"messages": turns}])
        trainer = trl.SFTTrainer(network, settings, train_dataset=one, processing_class=tokenizer)
    settings.dataset_num_proc = processes

    def prepare(path: Path, folder: str) -> Callable[[], int]:
        chats = datasets.Dataset.from_json(str(path), cache_dir=folder)
        # The trainer's constructor calls this, among other work that is not to be timed.
        done = trainer._prepare_dataset(chats, tokenizer, settings, False, None, "train")
        return lambda: sum(len(chunk.values) for chunk in done.data["input_ids"].chunks)

    return prepare


def measure(setup: Callable[[], Prepare], path: Path) -> tuple[float, float, int]:
    """Return the seconds on the clock and of the processors, and the number of tokens."""
    prepare = setup()
    with tempfile.TemporaryDirectory() as folder:
        began, spent = time.perf_counter(), processor_seconds()
        count = prepare(path, folder)
        return time.perf_counter() - began, processor_seconds() - spent, count()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", required=True, help="GSM8K's training set, as JSON Lines")
    parser.add_argument("--dialogues", help="chats of several turns, as `messages`")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--count", type=int, default=100_000, help="a fifth as many dialogues")
    parser.add_argument("--rounds", type=int, default=1)
    options, cores = parser.parse_args(), os.cpu_count()
    contenders = {
        "Shoal": partial(by_shoal, options.model),
        "TRL": partial(by_trl, options.model, None),
        f"TRL, {cores} processes": partial(by_trl, options.model, cores),
    }
    sources = {options.chats: options.count, options.dialogues: options.count // 5}
    print(describe_machine("transformers", "tokenizers", "trl", "datasets"))
    print("| Chats | Contender | Seconds | CPU seconds | Tokens | Shoal's speed-up |")
    print("|---" * 6 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in contenders}

        def turns(path: Path) -> dict[str, Any]:
            return {n: pools[n].submit(measure, contenders[n], path).result() for n in contenders}

        turns(write_chats(options.chats, Path(folder, "first.jsonl"), 20))
        for source, count in ((source, count) for source, count in sources.items() if source):
            path = write_chats(source, Path(folder, "chats.jsonl"), count)
            rounds = [turns(path) for _ in range(options.rounds)]
            for name in contenders:
                clock, spent, tokens = zip(*(each[name] for each in rounds), strict=True)
                ratio = speedup([each["Shoal"][0] for each in rounds], list(clock))
                print(
                    f"| {count:,} of {Path(source).name} | {name} | {statistics.median(clock):.1f} "
                    f"| {statistics.median(spent):.1f} | {tokens[0]:,} | "
                    f"{'' if name == 'Shoal' else ratio} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
