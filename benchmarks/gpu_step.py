"""The MoE step on one card in bf16, against transformers' grouped path, compiled.

transformers has its weights and optimizer state in bf16, as that path ignores autocast. Shoal
keeps masters and optimizer state in fp32, and pays for that.
"""

import json
import statistics
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import Setup, speedup, take_turns
from moe_peers import transformers_step
from stand_in import card_or_stand_in
from workloads import arguments_of, publish, shoal_step

from shoal.planning._dry_run import active_parameters

WORKLOADS = {
    "cuda": "--model.hidden 1024 --model.layers 8 --model.heads 16 --model.experts 16 "
    "--model.top-k 2 --model.expert-hidden 1024 --vocab-size 32000 --seq-len 1024 --batch 16",
    "cpu": "--model.hidden 16 --model.layers 1 --model.heads 2 --model.experts 2 "
    "--model.expert-hidden 16 --vocab-size 304 --seq-len 8 --batch 2",
}
# NVIDIA's figures for dense bf16 products, in TFLOP/s. The first that is in the card's name counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}
PEER, WARMUP = "transformers, compiled", 3


def _warmed(setup: Setup, device: str, report: Path) -> Callable[[], object]:
    """All contenders compile at once. One that fails says why, and leaves the others to go on."""
    try:
        kind = card_or_stand_in(device)
        step = setup()
        losses = [step() for _ in range(WARMUP - 1)]
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        losses.append(step())
        losses = [loss["loss"] if isinstance(loss, dict) else loss for loss in losses]
        report.write_text(json.dumps({"losses": losses, "bytes": kind.memory()[0]}))
        return step
    except Exception as error:
        traceback.print_exc()
        report.write_text(json.dumps({"error": repr(error)}))
        return lambda: None


def _operations(trainer: Any) -> int:
    """In a step: two for each multiplication, and backward makes two products of each."""
    model, config = trainer.model, trainer.spec.config
    weights = active_parameters(model) - model.embedding.weight.numel()
    attention = config.model.layers * config.seq_len * config.model.hidden
    return 6 * (weights + attention) * config.batch * config.seq_len


def step_rows(device: str) -> Iterator[tuple[str, str, str, bool | None]]:
    """Each is a check, its result, its target and whether that is met, which a CPU cannot say."""
    rounds, repeats = (9, 5) if device == "cuda" else (2, 1)
    with tempfile.TemporaryDirectory() as name:
        arguments = arguments_of(WORKLOADS[device], None, folder := Path(name))
        operations = _operations(publish(arguments, folder, WARMUP + 1 + rounds * repeats))
        arguments += ["--device", device, "--precision", "bf16", "--half-weights"]
        setups = {
            "Shoal": partial(shoal_step, arguments),
            "Shoal, compiled": partial(shoal_step, [*arguments, "--compile"]),
            PEER: partial(transformers_step, folder, False, True, device, torch.bfloat16),
        }
        warmed = {
            who: partial(_warmed, setup, device, folder / who) for who, setup in setups.items()
        }
        seconds = take_turns(warmed, rounds, repeats, 1)
        reports = {who: json.loads((folder / who).read_text()) for who in setups}
    for who, report in reports.items():
        if "error" in report:
            yield f"step: {who}", report["error"], "runs", False
            del seconds[who]
        else:
            time, size = 1000 * statistics.median(seconds[who]), report["bytes"] / 2**30
            yield f"step: {who}", f"{time:.1f} ms, {size:.2f} GiB", "runs", True
    if not (ours := sorted(seconds.keys() - {PEER}, key=lambda w: statistics.median(seconds[w]))):
        return
    best, on_card = ours[0], device == "cuda"
    if PEER in seconds:
        for who in ours:
            gap = abs(reports[who]["losses"][0] / reports[PEER]["losses"][0] - 1)
            yield f"first loss: {who}", f"{gap:.2%} from the peer's", "under 0.5%", gap < 0.005
        faster = statistics.median(b / a for a, b in zip(seconds[best], seconds[PEER], strict=True))
        met = faster >= 1.5 if on_card else None
        yield f"speed: {best}", speedup(seconds[best], seconds[PEER]), "1.5×", met
        smaller = reports[best]["bytes"] / reports[PEER]["bytes"]
        yield f"memory: {best}", f"{smaller:.2f}×", "0.7×", smaller <= 0.7 if on_card else None
    rate = operations / statistics.median(seconds[best]) / 1e12
    card = torch.cuda.get_device_name() if on_card else ""
    peak = next((peak for name, peak in PEAKS.items() if name in card), None)
    share = f"{rate / peak:.0%}" if peak else "of an unknown peak"
    yield "share of the peak", f"{rate:.0f} TFLOP/s, {share}", "35%", peak and rate >= 0.35 * peak
