"""A task for GRPO that a CPU can train: SST-2's reviews as questions, and their reward.

python examples/sentiment.py sst2-train.tsv.gz train.jsonl
"""

import csv
import gzip
import json
import sys
from typing import Any

QUESTION = "Is this review positive or negative? Answer in one word.\n\n"


def correct(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """Give 1 for the right word and no other, and otherwise 0."""
    pairs = zip(completions, answer, strict=True)
    return [float(ours.strip(" .\n").lower() == theirs) for ours, theirs in pairs]


if __name__ == "__main__":
    with gzip.open(sys.argv[1], "rt") as rows, open(sys.argv[2], "w") as out:
        for row in csv.DictReader(rows, delimiter="\t", quoting=csv.QUOTE_NONE):
            word = "positive" if row["label"] == "1" else "negative"
            print(
                json.dumps({"prompt": QUESTION + row["sentence"].strip(), "answer": word}), file=out
            )
