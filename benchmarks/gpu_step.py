"""The MoE step on one GPU in bf16, against transformers' grouped path, compiled.

transformers has its weights and optimizer state in bf16, as that path ignores autocast. Shoal
keeps masters and optimizer state in fp32, and pays for that.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from gpu_turns import SHOAL, Row, compare, steps_taken
from moe_peers import transformers_step
from workloads import arguments_of, publish, shoal_step

from shoal.planning.dry_run import active_parameters

WORKLOADS = {
    "cuda": "--model.hidden 1024 --model.layers 8 --model.heads 16 --model.experts 16 "
    "--model.top-k 2 --model.expert-hidden 1024 --vocab-size 32000 --seq-len 1024 --batch 16",
    "cpu": "--model.hidden 16 --model.layers 1 --model.heads 2 --model.experts 2 "
    "--model.expert-hidden 16 --vocab-size 304 --seq-len 8 --batch 2",
}
# NVIDIA's figures for dense bf16 products, in TFLOP/s. The first that is in the GPU's name counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}


def _operations(trainer: Any) -> int:
    """In a step: two for each multiplication, and backward makes two products of each."""
    model, config = trainer.model, trainer.spec.config
    weights = active_parameters(model) - model.embedding.weight.numel()
    attention = config.model.layers * config.seq_len * config.model.hidden
    return 6 * (weights + attention) * config.batch * config.seq_len


def rows(device: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        arguments = arguments_of(WORKLOADS[device], None, folder := Path(name))
        operations = _operations(publish(arguments, folder, steps_taken(device)))
        arguments += ["--device", device]
        peer = partial(transformers_step, folder, False, True, device, torch.bfloat16)
        setups = {
            SHOAL: partial(shoal_step, arguments),
            f"{SHOAL}, compiled": partial(shoal_step, [*arguments, "--compile"]),
            "transformers, compiled": peer,
        }
        seconds = yield from compare("gpt step", setups, device, speed=2, memory=0.7)
    if seconds:
        rate = operations / seconds / 1e12
        hardware = torch.cuda.get_device_name() if device == "cuda" else ""
        peak = next((peak for name, peak in PEAKS.items() if name in hardware), None)
        share = f"{rate:.0f} TFLOP/s, " + (f"{rate / peak:.0%}" if peak else "of an unknown peak")
        yield Row("gpt step: share of the peak", share, "35%", peak and rate >= 0.35 * peak)
