"""What one rank holds, sends, waits for and compiles on a GPU: traced, and not measured."""

import argparse
from collections.abc import Callable

from tracing import Trace, trace

PRESETS = (
    "gpt --preset base --layout dp=8",
    "gpt --preset large --layout ep=8",
    "gpt --preset mixtral-8x7b --layout fsdp=64",
    "ernie --preset base --layout dp=8",
)
SMALL = "--preset tiny"

Tracer = Callable[[str], Trace]


def waits_in_a_layer(run: Tracer, options: str) -> int:
    """Forward and backward: what a further layer adds to a step."""
    one, two = (run(f"{options} --model.layers {layers}").waits.total() for layers in (1, 2))
    return two - one


def loss_bytes(run: Tracer, options: str, seq_len: int, batch: int) -> float:
    """What the peak grows by for each further token and each word of the vocabulary."""
    words = 32_000
    peaks = [
        run(f"{options} --seq-len {seq_len} --batch {samples} --vocab-size {size}").peak
        for size in (words, 2 * words)
        for samples in (batch, 2 * batch)
    ]
    return ((peaks[3] - peaks[2]) - (peaks[1] - peaks[0])) / (words * batch * seq_len)


def bytes_against_bf16(found: Trace, hidden: int, held: int) -> float:
    """A token goes once to each rank that has any of its experts, and makes four such trips."""
    owners = [(choices // held).sort(-1).values for choices in found.routed]
    rows = sum(int((each.diff() != 0).sum()) + each[..., 0].numel() for each in owners)
    return found.moved["alltoall"] / (4 * rows * hidden * 2)


def table(run: Tracer) -> None:
    print("| Run | Peak (GiB) | Gathered in a pass (GiB) | Sent in two passes (GiB) | Waits |")
    print("|---" * 5 + "|")
    traces = {}
    for options in PRESETS:
        found = traces[options] = run(options)
        sizes = found.peak, found.moved["allgather"] / found.passes, found.sent
        figures = " | ".join(f"{size / 2**30:.1f}" for size in sizes)
        print(f"| `{options}` | {figures} | {found.waits.total()} |", flush=True)
    gpt = f"gpt {SMALL}"
    counts = {
        "bytes sent to experts, against bf16 rows'": lambda: bytes_against_bf16(
            traces[PRESETS[1]], hidden=2048, held=8
        ),
        "the loss's bytes for each further token and word": lambda: loss_bytes(run, gpt, 1024, 8),
        "waits in an MoE layer": lambda: waits_in_a_layer(run, gpt),
        "the same on `ep=4`": lambda: waits_in_a_layer(run, f"{gpt} --layout ep=4"),
        "waits in an ERNIE layer": lambda: waits_in_a_layer(run, f"ernie {SMALL}"),
        "graphs for all blocks": lambda: run(f"{gpt} --compile").graphs,
        "the same on `fsdp=2,ep=2,tp=2`": lambda: (
            run(f"{gpt} --compile --layout fsdp=2,ep=2,tp=2").graphs
        ),
    }
    print("\n| Count | Traced |\n|---|---|")
    for name, count in counts.items():
        print(f"| {name} | {round(count(), 2):g} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "run", nargs=argparse.REMAINDER, help="shoal train's arguments, for one run"
    )
    if not (arguments := parser.parse_args().run):
        return table(lambda options: trace(options.split()))
    found = trace(arguments)
    print(f"Traced, for rank 0 and a step of {found.passes} pass(es)")
    sizes = {"peak": found.peak, "sent": found.sent, **found.moved}
    for name, size in sizes.items():
        print(f"  {name:<16}{size / 2**30:>10.2f} GiB")
    print(
        f"  {found.graphs} graph(s) with {found.breaks} break(s), and {found.waits.total()} waits:"
    )
    for place, count in found.waits.items():
        print(f"  {count:>6}  {place}")


if __name__ == "__main__":
    main()
