"""The MoE step on one GPU, in bf16, against transformers' grouped path; each also compiled.

transformers gets weights in bf16, as its grouped path ignores autocast and would run in fp32. Shoal
keeps weights and optimizer state in fp32, and pays for that.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch
from harness import speedup, take_turns
from moe_peers import transformers_step
from workloads import arguments_of, publish, shoal_step

WORKLOAD = (
    "--model.hidden 1024 --model.layers 8 --model.heads 16 --model.experts 16 --model.top-k 2 "
    "--model.expert-hidden 1024 --vocab-size 32000 --seq-len 1024 --batch 8"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="text to train on; by default the built-in data")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--device", default="cuda", help="cpu only tries the script out")
    parser.add_argument("--workload", default=WORKLOAD)
    options, repeats, warmup = parser.parse_args(), 5, 5
    if options.device == "cuda" and not torch.cuda.is_available():
        print("There is no GPU, so the GPU benchmark was not run.")
        return
    with tempfile.TemporaryDirectory() as name:
        arguments = arguments_of(options.workload, options.data, folder := Path(name))
        publish(arguments, folder, warmup + options.rounds * repeats)
        arguments += ["--device", options.device, "--precision", "bf16"]
        peer = partial(transformers_step, folder, device=options.device, dtype=torch.bfloat16)
        contenders = {
            "Shoal": partial(shoal_step, arguments),
            "Shoal, compiled": partial(shoal_step, [*arguments, "--compile"]),
            "transformers": peer,
            "transformers, compiled": partial(peer, compiled=True),
        }
        seconds = take_turns(contenders, options.rounds, repeats, warmup)
    print(torch.cuda.get_device_name() if options.device == "cuda" else options.device)
    print("| Contender | Step (ms) | Over the faster transformers |\n|---|---|---|")
    best = min(seconds["transformers"], seconds["transformers, compiled"], key=statistics.median)
    for name, times in seconds.items():
        print(f"| {name} | {1000 * statistics.median(times):.1f} | {speedup(times, best)} |")


if __name__ == "__main__":
    main()
