"""How a step's cost grows with the number of experts at equal active size, and with its tokens."""

import argparse
import statistics
import tempfile
from functools import partial

from harness import describe_machine, speedup, take_turns
from workloads import WORKLOADS, arguments_of, shoal_step

SERIES = (
    {f"{n} experts": f"{WORKLOADS['B']} --model.experts {n}" for n in (8, 32, 128, 256)},
    {f"{n * 256:,} tokens": f"{WORKLOADS['A']} --batch {n}" for n in (8, 80)},
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="text to train on; by default the built-in data")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(describe_machine("torch", "numba"))
    print("| Step | ms | Cost |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for series in SERIES:
            contenders = {
                name: partial(shoal_step, arguments_of(words, options.data, folder))
                for name, words in series.items()
            }
            seconds = take_turns(contenders, options.rounds, repeats=1, warmup=3)
            first = next(iter(seconds.values()))
            for name, times in seconds.items():
                cost = "" if times is first else speedup(first, times)
                print(f"| {name} | {1000 * statistics.median(times):.0f} | {cost} |", flush=True)


if __name__ == "__main__":
    main()
