"""The whole MoE training step, through Shoal's trainer, against its peers on 2 cores.

All train on the same batches, with clipping and fused AdamW. Only Shoal's time includes building
the batch, the balance loss and the load metrics.
"""

import argparse
import re
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from harness import Ranks, describe_machine, speedup, take_turns
from moe_peers import deepspeed_step, transformers_step
from workloads import WORKLOADS, arguments_of, publish, shoal_step

# Square products, in sizes and numbers that make as many multiplications as each other.
PRODUCTS = {1024: 16, 2048: 2}
COMPARISONS = (
    ("Shoal", "stock transformers"),
    ("Shoal", "tuned transformers"),
    ("Shoal", "tuned transformers, compiled"),
    ("Shoal in bf16", "Shoal"),
    ("Shoal in bf16", "tuned transformers in bf16"),
    ("Shoal in bf16", "tuned transformers in bf16, compiled"),
    ("Shoal on `ep=2`", "DeepSpeed on 2 ranks"),
    ("Shoal on `ep=2`", "Shoal on one thread"),
    ("Shoal on `dp=2`", "Shoal on one thread"),
    ("product own 2048", "product on one thread"),
)


def products(library: str, size: int) -> Callable[[], object]:
    from shoal.ops.numba.matmul import matmul

    left, right, out = torch.randn(3, size, size)
    product = torch.mm if library == "torch" else matmul
    return lambda: [product(left, right, out=out) for _ in range(PRODUCTS[size])]


def multiplications(model: torch.nn.Module, batch: int, seq: int) -> int:
    """In forward and backward, with only the causal half of attention."""
    shape = model.config
    experts = shape.experts + 3 * shape.top_k * shape.expert_hidden
    layer = shape.hidden * (4 * shape.hidden + seq + experts)
    return 3 * batch * seq * (shape.layers * layer + model.head.weight.numel())


def measure(workload: str, options: argparse.Namespace, folder: Path) -> None:
    from shoal.devices import has_bf16_products

    arguments = arguments_of(WORKLOADS[workload], options.data, folder)
    arguments += ["--init-from", options.init_from] if options.init_from else []
    rounds, only, repeats, warmup = options.rounds, options.only, 2, 3
    trainer = publish(arguments, folder, warmup + rounds * repeats)
    trainer.step(1)  # Compiles the kernels, which only the first run after installing does.
    contenders = {
        "Shoal": partial(shoal_step, arguments),
        **{f"product {b} {n}": partial(products, b, n) for b in ("torch", "own") for n in PRODUCTS},
        "product on one thread": Ranks(partial(products, "own", 2048), 1),
        "stock transformers": partial(transformers_step, folder),
        "tuned transformers": partial(transformers_step, folder, tuned=True),
        "tuned transformers, compiled": partial(transformers_step, folder, True, compiled=True),
        "DeepSpeed on 2 ranks": Ranks(partial(deepspeed_step, folder), 2),
        "Shoal on `ep=2`": Ranks(partial(shoal_step, [*arguments, "--layout", "ep=2"]), 2),
        "Shoal on one thread": Ranks(partial(shoal_step, arguments), 1),
        "Shoal on `dp=2`": Ranks(partial(shoal_step, [*arguments, "--layout", "dp=2"]), 2),
    }
    contenders["Shoal in bf16"] = partial(shoal_step, [*arguments, "--precision", "bf16"])
    if has_bf16_products():  # Without them, torch only emulates bf16, slowly.
        in_bf16 = partial(transformers_step, folder, True, dtype=torch.bfloat16)
        contenders["tuned transformers in bf16"] = in_bf16
        contenders["tuned transformers in bf16, compiled"] = partial(in_bf16, compiled=True)
    chosen, peaks = {name: each for name, each in contenders.items() if re.search(only, name)}, {}
    seconds = take_turns(chosen, rounds, repeats, warmup, peaks)
    ms = {name: f"{1000 * statistics.median(times):.0f} ms" for name, times in seconds.items()}

    def row(*cells: str) -> None:
        print(f"| {workload} | {' | '.join(cells)} |", flush=True)

    for ours, theirs in (pair for pair in COMPARISONS if set(pair) <= seconds.keys()):
        row(ours, ms[ours], theirs, ms[theirs], speedup(seconds[ours], seconds[theirs]))
    for library in ("own", "torch") if "Shoal" in seconds else ():
        if not (squares := [name for name in seconds if name.startswith(f"product {library}")]):
            continue
        name = min(squares, key=lambda name: statistics.median(seconds[name]))
        best = [16 * 1024**3 / taken for taken in seconds[name]]
        ours = [multiplications(trainer.model, 8, 256) / taken for taken in seconds["Shoal"]]
        rates = [f"{2e-9 * statistics.median(each):.0f} GFLOP/s" for each in (ours, best)]
        row("Shoal", rates[0], name, rates[1], speedup(best, ours))
    if "stock transformers" in peaks:
        ours, theirs = (peaks[name] / 2**20 for name in ("Shoal", "stock transformers"))
        row(
            "Shoal's peak", f"{ours:.0f} MiB", "stock", f"{theirs:.0f} MiB", f"{ours / theirs:.2f}×"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="text to train on; by default the built-in data")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--only", default="", help="a pattern for the contenders' names")
    parser.add_argument("--init-from", help="a trained run of the workload, to start from")
    options = parser.parse_args()
    print(describe_machine("torch", "transformers", "numba"))
    print(f"| Workload | Contender | | Against | | Ratio |\n{'|---' * 6}|", flush=True)
    for workload in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            measure(workload, options, Path(folder))


if __name__ == "__main__":
    main()
