"""A made-up log of a library's loans. Readers keep to a genre, and mostly read a series in order.

python examples/library.py    # writes loans.csv
"""

import csv
import random
from collections.abc import Iterator
from datetime import date, timedelta

GENRES = ["crime", "fantasy", "history", "poetry", "romance", "science", "space", "travel"]
SERIES, VOLUMES, READERS = "ABCDEFGHIJKL", 6, 1500


def books(draws: random.Random) -> Iterator[str]:
    """Yield one reader's books, such as crime-B3 for the third volume of the crime series B."""
    favourite = draws.choice(GENRES)
    # The earlier letters are the more popular series.
    for series in dict.fromkeys(draws.choices(SERIES, range(len(SERIES), 0, -1), k=5)):
        genre = favourite if draws.random() < 0.8 else draws.choice(GENRES)
        for volume in range(1, draws.randint(1, VOLUMES) + 1):
            yield f"{genre}-{series}{volume}"


if __name__ == "__main__":
    draws, loans = random.Random(0), []
    for reader in range(READERS):
        day = date(2025, 1, 1)
        for book in books(draws):
            day += timedelta(days=draws.randint(1, 14))
            loans.append((day, f"r{reader}", book))
    with open("loans.csv", "w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("day", "reader", "book"), *sorted(loans)])
    print(f"Wrote {len(loans):,} loans to loans.csv.")
