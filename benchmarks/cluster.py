"""Estimates of `shoal plan`, and no measurement: on many GPUs, and beside published runs."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

from shoal.cli._train import parse_recipe
from shoal.distributed import Layout
from shoal.planning import CARDS, Choice, Estimate, Estimator, Search
from shoal.training import specify_run

MODELS = {
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48, "head_dim": 128,
        "num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128,
        "num_experts_per_tok": 8, "moe_intermediate_size": 768, "vocab_size": 151_936,
    },
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
}  # fmt: skip
# The system, the model, the cards, the batch, and the tokens a second of each card.
PUBLISHED = (
    ("NeMo Automodel", "Qwen3-30B-A3B", 8, 512, 12_040),
    ("NeMo Automodel", "gpt-oss-20b", 8, 256, 13_058),
    ("Megatron-Core, FP8", "Qwen3-30B-A3B", 16, 1024, 8_826),
)
SEQ_LEN = 4096


def estimator_of(options: str) -> Estimator:
    kind, config = parse_recipe(options.split(), "plan")
    return Estimator(specify_run(kind, replace(config, dry_run=True), None, True), CARDS["h100"])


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


def beside_published_runs(folder: Path) -> None:
    print(
        "\n| Run | Published | Shoal's first choice | Estimate | Difference |\n" + "|---" * 5 + "|"
    )
    for system, model, gpus, batch, published in PUBLISHED:
        (path := folder / f"{model}.json").write_text(json.dumps(MODELS[model]))
        options = f"--seq-len {SEQ_LEN} --batch {batch} --precision bf16 --half-weights"
        first = Search(estimator_of(f"lm --architecture {path} {options}"), {}).ranked(gpus)[0]
        layout, micro_batch, recompute = first.choice
        choice = f"`{layout}`, micro-batch {micro_batch}" + f", {recompute} recomputed" * bool(
            recompute
        )
        choice = choice if first.fits else "none fits"
        ours = batch * SEQ_LEN / gpus / first.step_seconds
        print(
            f"| {system}: {model} on {gpus} | {published:,} | "
            f"{choice} | {ours:,.0f} | {ours / published - 1:+.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    scaling()
    savings()
    with tempfile.TemporaryDirectory() as scratch:
        beside_published_runs(Path(scratch))
