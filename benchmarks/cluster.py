"""Estimates of `shoal plan`, and no measurement: on many GPUs, and beside published runs."""

import tempfile
from dataclasses import replace
from pathlib import Path

from open_models import write_chats, write_model, write_text

from shoal.cli.train import parse_recipe
from shoal.distributed import Layout
from shoal.planning import GPUS, Choice, Estimate, Estimator, Search
from shoal.training import specify_run

# The system, the model, the GPUs, the batch, and the tokens a second of each GPU.
PUBLISHED = (
    ("NeMo Automodel", "Qwen3-30B-A3B", 8, 512, 12_040),
    ("NeMo Automodel", "gpt-oss-20b", 8, 256, 13_058),
    ("Megatron-Core, FP8", "Qwen3-30B-A3B", 16, 1024, 8_826),
)
ADAPTED = (
    ("Qwen3-30B-A3B", "32 chats"),
    ("Qwen3-30B-A3B", "2 × 4,096 tokens"),
    ("gpt-oss-20b", "2 × 4,096 tokens"),
)
SEQ_LEN = 4096


def estimator_of(options: str) -> Estimator:
    kind, config = parse_recipe(options.split(), "plan")
    return Estimator(specify_run(kind, replace(config, dry_run=True), None, True), GPUS["h100"])


def large(layout: str, options: str = "") -> Estimate:
    choice = Choice(Layout.parse(layout), 2, None)
    return estimator_of(f"gpt --preset large {options}").estimate(choice)


def scaling() -> None:
    print("| GPUs | Layout | Step (s) | Sent (GB) | Efficiency |\n" + "|---" * 5 + "|")
    for gpus in (8, 64, 512):
        found = large(f"dp={gpus // 8},ep=8")
        share = found.seconds["work"] / found.step_seconds
        figures = f"{found.step_seconds:.2f} | {found.sent / 1e9:,.0f} | {share:.0%}"
        print(f"| {gpus} | `{found.choice.layout}` | {figures} |", flush=True)


def savings() -> None:
    print("\n| Offloaded | Peak (GiB) | Step (s) |\n" + "|---" * 3 + "|")
    for what in ("", "optimizer", "activations", "optimizer activations"):
        found = large("ep=8", what and f"--offload {what}")
        print(f"| {what or 'nothing'} | {found.peak / 2**30:.1f} | {found.step_seconds:.1f} |")


def first_choice(options: str, gpus: int) -> tuple[Estimate, str]:
    """Return the planner's first choice for `shoal train lm`, and the same in words."""
    first = Search(estimator_of(f"lm {options}"), {}).ranked(gpus)[0]
    layout, micro_batch, recompute = first.choice
    words = [f"`{layout}`"] * (gpus > 1) + [f"micro-batch {micro_batch}"]
    words += [f"{recompute} recomputed"] * bool(recompute)
    return first, ", ".join(words) if first.fits else "none fits"


def adapters(folder: Path) -> None:
    print("\n| Model | A step | First choice | Peak (GiB) | Step (s) |\n" + "|---" * 5 + "|")
    chats = f"--data {write_chats(folder / 'chats.jsonl', 4096)} --batch 32"
    text = f"--data {write_text(folder / 'text.txt', 1 << 16)} --batch 2 --seq-len {SEQ_LEN}"
    steps = {"32 chats": chats, "2 × 4,096 tokens": text}
    for model, step in ADAPTED:
        source = write_model(model, folder / model)
        first, words = first_choice(f"--init-from {source} --lora.rank 16 {steps[step]}", 1)
        figures = f"{first.peak / 2**30:.1f} | {first.step_seconds:.2f}"
        print(f"| {model} | {step} | {words} | {figures} |", flush=True)


def beside_published_runs(folder: Path) -> None:
    print(
        "\n| Run | Published | Shoal's first choice | Estimate | Difference |\n" + "|---" * 5 + "|"
    )
    for system, model, gpus, batch, published in PUBLISHED:
        config = write_model(model, folder / model) / "config.json"
        options = f"--architecture {config} --seq-len {SEQ_LEN} --batch {batch}"
        first, words = first_choice(options, gpus)
        ours = batch * SEQ_LEN / gpus / first.step_seconds
        print(
            f"| {system}: {model} on {gpus} | {published:,} | "
            f"{words} | {ours:,.0f} | {ours / published - 1:+.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    scaling()
    savings()
    with tempfile.TemporaryDirectory() as scratch:
        adapters(Path(scratch))
        beside_published_runs(Path(scratch))
