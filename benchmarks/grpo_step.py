"""A step of GRPO with LoRA, against TRL's `GRPOTrainer`.

Both sides answer the same GSM8K questions in fp32, 8 times each, and train adapters of rank 8 on
attention. The peer runs with and without gradient checkpointing: one is its fastest, and the
other its smallest. Speed is in answers' tokens, since the two draw different answers.
"""

import argparse
import json
import runpy
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import describe_machine, speedup, take_turns

from shoal.data.chat import read_prompts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REWARD = Path(__file__).parents[1] / "examples" / "gsm8k_reward.py"
GROUP, RANK = 8, 8


def note(path: Path, tokens: float) -> None:
    with path.open("a") as file:
        print(tokens, file=file)


def by_shoal(options: argparse.Namespace, data: Path, counts: Path) -> Callable[[], None]:
    import shoal
    from shoal.cli.train import specify_command
    from shoal.devices import keep_freed_memory
    from shoal.training import Trainer

    arguments = f"lm --device cpu --lora.rank {RANK} --lora.targets attention --steps 100".split()
    arguments += f"--batch {options.prompts} --grpo.max-tokens {options.tokens}".split()
    arguments += ["--init-from", options.model, "--data", str(data), "--val-data", str(data)]
    arguments += ["--reward", f"{REWARD}:correct", "--out", str(data.with_name("run"))]
    keep_freed_memory()
    trainer = Trainer(specify_command(arguments, None), shoal.init(device="cpu"))
    steps = iter(range(1, 101))
    return lambda: note(counts, trainer.step(next(steps))["answer_tokens"])


def by_trl(
    options: argparse.Namespace, data: Path, counts: Path, checkpoints: bool
) -> Callable[[], None]:
    import datasets
    import peft
    import trl

    rows = [json.loads(line) for line in data.read_text().splitlines()]
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    correct = runpy.run_path(str(REWARD))["correct"]

    def reward(completions: list[Any], **fields: Any) -> list[float]:
        return correct([messages[0]["content"] for messages in completions], **fields)

    config = trl.GRPOConfig(
        str(data.with_name("trl")),
        per_device_train_batch_size=GROUP * options.prompts,
        num_generations=GROUP,
        max_completion_length=options.tokens,
        gradient_checkpointing=checkpoints,
        model_init_kwargs={"dtype": torch.float32},
        use_cpu=True,
        bf16=False,
        report_to="none",
    )
    adapters = peft.LoraConfig(r=RANK, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    dataset = datasets.Dataset.from_list(rows)
    trainer = trl.GRPOTrainer(options.model, reward, config, dataset, peft_config=adapters)
    if checkpoints:
        trainer.model.gradient_checkpointing_enable({"use_reentrant": False})
    trainer.create_optimizer()
    trainer.current_gradient_accumulation_steps = 1

    def work() -> None:
        trainer.training_step(trainer.model, [row for row in rows for _ in range(GROUP)], None)
        torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0)
        trainer.optimizer.step()
        trainer.optimizer.zero_grad()
        note(counts, trainer._metrics["train"]["completions/mean_length"][-1])

    return work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", required=True, help="GSM8K's training set, as JSON Lines")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=4)
    options, peaks = parser.parse_args(), dict[str, int]()
    prompts = read_prompts([options.chats], "question", None)[: options.prompts]
    print(describe_machine("torch", "transformers", "trl", "peft", "numba"))
    with tempfile.TemporaryDirectory() as folder:
        rows = ({"prompt": prompt.given, "answer": prompt.record["answer"]} for prompt in prompts)
        (data := Path(folder, "data.jsonl")).write_text("\n".join(map(json.dumps, rows)))
        setups = {"Shoal": by_shoal, "TRL": partial(by_trl, checkpoints=False)}
        setups["TRL, checkpointing"] = partial(by_trl, checkpoints=True)
        contenders = {n: partial(f, options, data, Path(folder, n)) for n, f in setups.items()}
        turns = take_turns(contenders, options.rounds, 1, 1, peaks)
        lengths = {n: [*map(float, Path(folder, n).read_text().split())][1:] for n in turns}
    each = {n: [t / k for t, k in zip(turns[n], lengths[n], strict=True)] for n in turns}
    print("| Contender | Step (s) | Tokens an answer | Peak (GiB) | Shoal's speed-up |")
    print("|---|---|---|---|---|")
    for name, times in turns.items():
        figures = f"{statistics.median(times):.1f} | {statistics.mean(lengths[name]):.1f}"
        ratio = "" if name == "Shoal" else speedup(each["Shoal"], each[name])
        print(f"| {name} | {figures} | {peaks[name] / 2**30:.1f} | {ratio} |")


if __name__ == "__main__":
    main()
