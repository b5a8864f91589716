"""In how many tokens, and how soon, Shoal with Muon reaches the loss of transformers with AdamW.

Both sides have the same model, first weights and batches. With --search, both search the same
settings from the same start, in as many trials of the same length, and choose by the validation
split. Their choices are run with new seeds and scored on the test split. Last, their steps are
timed in turn.
"""

import argparse
import json
import math
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path

from harness import describe_machine, speedup, take_turns
from trials import OURS, PEER, Trial, Trials, step_of
from workloads import COMMON, WORKLOADS

START = {
    "optim.lr": 0.0025,
    "optim.beta1": 0.8,
    "model.init-std": 0.05,
    "optim.embedding-ratio": 15.0,
}
# What `--search 70` chooses on the State of the Union addresses.
CHOSEN = {
    OURS: START | {"optim.lr": 0.005, "model.init-std": 0.025, "optim.embedding-ratio": 30.0},
    PEER: START | {"optim.beta1": 0.6, "optim.embedding-ratio": 30.0},
}
HELD = "--optim.beta2 0.97 --optim.schedule wsd --optim.decay-share 0.6 --optim.final-ratio 0"
SEEDS, TOKENS_IN_A_STEP = (1, 2, 3), 2048
ALIKE = "Shoal with the peer's settings"
Settings = dict[str, float]


def neighbours(settings: Settings, name: str) -> list[Settings]:
    """With half and twice the value; for a momentum, half and twice its memory."""
    value = settings[name]
    others = (1 - (1 - value) * f if name == "optim.beta1" else value * f for f in (0.5, 2))
    return [{**settings, name: round(other, 9)} for other in others]


def spelled(side: str, settings: Settings) -> str:
    muon = f"--optim.name muon --optim.momentum {settings['optim.beta1']}"
    own = " ".join(f"--{name} {value:g}" for name, value in settings.items())
    return f"{muon if side == OURS else '--optim.name adamw'} {own} {HELD}"


def search(trials: Trials, trial: Callable[[Settings], Trial]) -> Settings:
    """Each setting in turn is tried lower and higher, and the best of the three is kept."""
    best = START
    for name in START:
        tried = [best, *neighbours(best, name)]
        losses = [scores["val_loss"] for scores in trials.run([trial(each) for each in tried])]
        best = tried[losses.index(min(losses))]
    return best


def crossing(losses: dict[int, float], target: float) -> float | None:
    """The length of a run that ends at `target`, between two that were tried."""
    for (short, high), (long, low) in pairwise(sorted(losses.items())):
        if low <= target < high:
            return short * math.pow(long / short, (high - target) / (high - low))
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="text to train on; by default the built-in data")
    parser.add_argument("--steps", type=int, default=200, help="of each run of transformers")
    parser.add_argument("--search", type=int, help="choose settings anew, in trials of these steps")
    parser.add_argument("--record", type=Path, help="a file of finished trials, to go on from")
    parser.add_argument("--rounds", type=int, default=11, help="of timing; 0 for none")
    options = parser.parse_args()
    print(describe_machine("torch", "transformers"), flush=True)
    trials, workload = Trials(options.record), f"{COMMON} {WORKLOADS['A']}"

    def trial(side: str, steps: int, settings: Settings, seed: int = 0) -> Trial:
        return Trial(side, f"{workload} {spelled(side, settings)}", options.data, steps, seed)

    def score(side: str, steps: int) -> float:
        runs = trials.run([trial(side, steps, chosen[side], seed) for seed in SEEDS])
        losses = [scores["test_loss"] for scores in runs]
        spread = f"{statistics.mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})"
        print(f"| {side} | {steps} | {steps * TOKENS_IN_A_STEP:,} | {spread} |", flush=True)
        return statistics.mean(losses)

    chosen = CHOSEN
    if options.search:
        chosen = {side: search(trials, partial(trial, side, options.search)) for side in CHOSEN}
    print(*(f"{side}: {json.dumps(settings)}" for side, settings in chosen.items()), sep="\n")
    print(f"| Trainer | Steps | Tokens | Test loss |\n{'|---' * 4}|", flush=True)
    target, losses = score(PEER, options.steps), dict[int, float]()
    steps = round(0.7 * options.steps)
    while (needed := crossing(losses, target)) is None:
        if steps in losses or steps > 4 * options.steps:
            raise SystemExit("No two lengths of Shoal's run end on either side of the peer's loss.")
        losses[steps] = score(OURS, steps)
        steps = round(steps * (0.75 if losses[steps] <= target else 1.25))
    gain = options.steps / needed
    print(f"Shoal needs {needed:.0f} steps, by interpolation: {gain:.2f}× fewer tokens")
    if options.rounds:
        with tempfile.TemporaryDirectory() as folder:
            steps = 2 + 3 * options.rounds
            timed = {side: trial(side, steps, chosen[side]) for side in chosen}
            timed[ALIKE] = timed[PEER]._replace(side=OURS)
            setups = {
                name: partial(step_of, each, Path(folder, name)) for name, each in timed.items()
            }
            seconds = take_turns(setups, options.rounds, 3, 2)
        for side, times in seconds.items():
            print(f"A step of {side}: {1000 * statistics.median(times):.0f} ms")
        whole = [time / gain for time in seconds[OURS]]
        print(f"With Muon, Shoal gets there {speedup(whole, seconds[PEER])} sooner")
        print(f"With the peer's settings, {speedup(seconds[ALIKE], seconds[PEER])} sooner")


if __name__ == "__main__":
    main()
