"""Greedy answers of an open MoE model, against transformers' batched `generate`.

Both sides answer the same GSM8K questions. Each of the peer's settings is tried alone on a few
tokens, and the fastest takes turns with Shoal. The times include reading the prompts.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import chain, product, repeat
from pathlib import Path

import torch
from harness import describe_machine, speedup, take_turns

from shoal.data.chat import read_prompts

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
Work = Callable[[], object]


def after_a_short_call(work: Callable[[int, int], None], rows: int, count: int) -> Work:
    """Return the work to time. Its first call, which warms it up, has one prompt and two tokens."""
    sizes = chain([(1, 2)], repeat((rows, count)))
    return lambda: work(*next(sizes))


def by_shoal(model: str, questions: list[str], count: int, out: Path) -> Work:
    from shoal.devices import keep_freed_memory
    from shoal.generation import Sampling
    from shoal.recipes import open_run, recipe_for_model

    keep_freed_memory()
    recipe, network, _ = open_run(model, "cpu", kind=recipe_for_model(model))
    prompts = [recipe.prompting(True).typed(question) for question in questions]
    generator = recipe.generator(network, True, 32)

    def work(rows: int, count: int) -> None:
        answered = generator.answers(prompts[:rows], 1, Sampling(count, temperature=0))
        out.write_text(json.dumps([answers[0].tokens for answers in answered]))

    return after_a_short_call(work, len(questions), count)


def by_transformers(
    model: str, questions: list[str], count: int, out: Path, experts: str, dtype: torch.dtype
) -> Work:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    network = AutoModelForCausalLM.from_pretrained(
        model, dtype=dtype, experts_implementation=experts
    )
    chats = [[{"role": "user", "content": question}] for question in questions]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )

    def work(rows: int, count: int) -> None:
        some = {name: values[:rows] for name, values in batch.items()}
        tokens = network.generate(**some, max_new_tokens=count, do_sample=False)
        out.write_text(json.dumps(tokens[:, batch["input_ids"].shape[1] :].tolist()))

    return after_a_short_call(work, len(questions), count)


def compare(options: argparse.Namespace, questions: list[str], folder: Path) -> None:
    ours, theirs, peaks = folder / "ours", folder / "theirs", dict[str, int]()

    def peer(setting: str, count: int) -> Callable[[], Work]:
        experts, dtype = setting.split(",")
        given = options.model, questions, count, theirs, experts, getattr(torch, dtype)
        return partial(by_transformers, *given)

    alone = dict.fromkeys(options.peers, 0.0)
    for setting in alone if len(alone) > 1 else ():
        alone[setting] = take_turns({"": peer(setting, options.tokens // 4)}, 1, 1, 1)[""][0]
        print(f"Alone, {len(questions)} prompt(s), {setting}: {alone[setting]:.1f} s", flush=True)
    best = min(alone, key=alone.__getitem__)
    contenders = {"Shoal": partial(by_shoal, options.model, questions, options.tokens, ours)}
    contenders[best] = peer(best, options.tokens)
    turns = take_turns(contenders, options.rounds, 1, 1, peaks)
    mine, others = json.loads(ours.read_text()), json.loads(theirs.read_text())
    same = sum(row == other[: len(row)] for row, other in zip(mine, others, strict=True))
    speeds = [sum(map(len, mine)) * len(times) / sum(times) for times in turns.values()]
    print(
        f"| {len(questions)} | {speeds[0]:.1f} | {speeds[1]:.1f} | {best} | "
        f"{speedup(*turns.values())} | {same} | {peaks['Shoal'] / peaks[best]:.2f}× |",
        flush=True,
    )


def main() -> None:
    both = product(("grouped_mm", "eager"), ("float32", "bfloat16"))
    settings = [",".join(two) for two in both]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", required=True, help="GSM8K's training set, as JSON Lines")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompts", type=int, nargs="+", default=[24, 1])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--peers", nargs="+", choices=settings, default=settings)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    questions = [prompt.given for prompt in read_prompts([options.chats], "question", None)]
    print(describe_machine("torch", "transformers", "numba"))
    print("| Prompts | Shoal, tokens/s | Peer | Its setting | Speed-up | Same answers | Memory |")
    print("|---|---|---|---|---|---|---|")
    for count in options.prompts:
        with tempfile.TemporaryDirectory() as folder:
            compare(options, questions[:count], Path(folder))


if __name__ == "__main__":
    main()
