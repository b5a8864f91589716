"""Workload A on `ep=2`, with and without lending experts, while routing is uneven."""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import partial

from harness import Ranks, describe_machine, speedup, take_turns
from workloads import WORKLOADS, arguments_of, shoal_step

from shoal.moe import _loans

ROUTINGS = {"with the balance loss": "", "without it": "--model.balance-loss 0"}


def step_without_loans(arguments: list[str]) -> Callable[[], object]:
    _loans.COST_IN_MEMORY = _loans.COST_BY_NETWORK = 2**31
    return shoal_step(arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="text to train on; by default the built-in data")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    print(describe_machine("torch", "numba"))
    print(f"| Routing | With loans (ms) | Without (ms) | Speed-up |\n{'|---' * 4}|")
    for name, words in ROUTINGS.items():
        with tempfile.TemporaryDirectory() as folder:
            arguments = arguments_of(
                f"{WORKLOADS['A']} {words} --layout ep=2", options.data, folder
            )
            contenders = {
                step.__name__: Ranks(partial(step, arguments), 2)
                for step in (shoal_step, step_without_loans)
            }
            seconds = take_turns(contenders, options.rounds, repeats=1, warmup=30).values()
        cells = (f"{1000 * statistics.median(times):.0f}" for times in seconds)
        print(f"| {name} | {' | '.join(cells)} | {speedup(*seconds)} |", flush=True)


if __name__ == "__main__":
    main()
