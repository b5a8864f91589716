"""The gpt recipe's default settings against the textbook's, at two sizes, on any corpora."""

import argparse
from itertools import product
from pathlib import Path

from trials import OURS, Trial, Trials

TEXTBOOK = (
    "--model.init-std 0.02 --optim.beta1 0.9 --optim.beta2 0.95 --optim.embedding-ratio 1 "
    "--optim.schedule cosine --optim.final-ratio 0.1"
)
SIZES = ("--preset tiny", "--preset small --batch 8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="text to train on; by default the built-in data")
    parser.add_argument("--other", nargs="+", default=[], help="further corpora")
    parser.add_argument("--record", type=Path, help="a file of finished trials, to go on from")
    parser.add_argument("--steps", type=int, nargs=2, default=[600, 150], help="of each size")
    options = parser.parse_args()
    trials, corpora = Trials(options.record), [options.data, *options.other]
    print(f"| Corpus | Size | Steps | Textbook | Defaults |\n{'|---' * 5}|", flush=True)
    for (size, steps), data in product(zip(SIZES, options.steps, strict=True), corpora):
        sides = (f"gpt --device cpu {size} {settings}" for settings in (TEXTBOOK, ""))
        runs = trials.run([Trial(OURS, side, data, steps, 1) for side in sides])
        losses = " | ".join(f"{scores['test_loss']:.3f}" for scores in runs)
        print(f"| {Path(data or 'built-in').name} | `{size}` | {steps} | {losses} |", flush=True)


if __name__ == "__main__":
    main()
