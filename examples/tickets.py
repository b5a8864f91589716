"""Made-up messages to a shop's help desk, each with the JSON that a model should answer.

python examples/tickets.py    # writes tickets.jsonl and new-tickets.jsonl
"""

import json
import random
from pathlib import Path
from typing import Any

COMPLAINTS = {
    "billing": [
        "I was charged twice for the {}",
        "The invoice for my {} shows the wrong price",
        "You billed my card for a {} that I cancelled",
        "My discount was not taken off the price of the {}",
    ],
    "shipping": [
        "My {} has not arrived",
        "The courier took the {} to the wrong address",
        "Tracking says that my {} is still at the depot",
        "When will the {} be delivered",
    ],
    "repairs": [
        "The {} stopped working after a week",
        "My {} makes a loud noise and smells burnt",
        "A part of the {} broke off",
        "The {} will not turn on",
    ],
}
FORMS = [
    "{text}. Order {order}.",
    "Hello, this is about order {order}. {text}.",
    "#{order}: {text}!",
]
PRODUCTS = {
    "tickets.jsonl": ["kettle", "lamp", "printer", "drill", "radio", "toaster", "fan", "camera"],
    "new-tickets.jsonl": ["blender", "heater", "keyboard", "projector"],
}


def correct(completions: list[str], reference: list[str], **_: Any) -> list[float]:
    """Give 1 for exactly the record's own answer, and otherwise 0."""
    return [float(ours == theirs) for ours, theirs in zip(completions, reference, strict=True)]


def ticket(draws: random.Random, products: list[str]) -> dict[str, str]:
    team, product = draws.choice(list(COMPLAINTS)), draws.choice(products)
    text, order = draws.choice(COMPLAINTS[team]).format(product), draws.randrange(100, 1000)
    return {
        "prompt": draws.choice(FORMS).format(text=text, order=order),
        "completion": json.dumps({"order": order, "product": product, "team": team}),
    }


if __name__ == "__main__":
    draws = random.Random(0)
    for (name, products), count in zip(PRODUCTS.items(), (400, 40), strict=True):
        lines = (json.dumps(ticket(draws, products)) + "\n" for _ in range(count))
        Path(name).write_text("".join(lines))
        print(f"Wrote {count} records to {name}.")
