"""Rewards for GSM8K, whose records have a `question`, and an `answer` that ends in "#### NUMBER".

shoal eval MODEL --data gsm8k-test.jsonl.gz --reward examples/gsm8k_reward.py:correct
"""

import re
from decimal import Decimal
from typing import Any

NUMBER = r"-?\d[\d,]*(?:\.\d+)?"


def final_number(text: str) -> Decimal | None:
    """Return the number after the first "####", or else the text's last one."""
    found = re.findall(rf"####\s*\$?({NUMBER})", text)[:1] or re.findall(NUMBER, text)
    return Decimal(found[-1].replace(",", "")) if found else None


def correct(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """Give 1 for the right final number, and otherwise 0."""
    pairs = zip(completions, answer, strict=True)
    return [float(final_number(ours) == final_number(theirs)) for ours, theirs in pairs]


def finished(completions: list[str], **_: Any) -> list[float]:
    """Give 1 for an answer whose last line is "#### NUMBER", and otherwise 0."""
    return [float(bool(re.search(rf"\n#### {NUMBER}\s*\Z", text))) for text in completions]
