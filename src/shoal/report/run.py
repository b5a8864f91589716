"""What a report knows of one run."""

import json
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from shoal.errors import ShoalError, _require_version
from shoal.report.history import History

FACTS = "report.json"
_VERSION = 1
_PATHS_NAMED = 3
_FIGURES = "exhibits"  # Their key in the file.


@dataclass
class Facts:
    """What cannot be told from the options and the metrics without the recipe."""

    parameters: int = 0
    unit: str = "steps"
    per_step: int = 1
    figures: dict[str, Any] = field(default_factory=dict)
    """From the latest evaluation, such as the points of the ROC curve."""
    trained: int | None = None
    """How many of the parameters learn."""
    best_step: int | None = None
    """That of the checkpoint which --keep-best has chosen."""

    def to_json(self) -> str:
        fields = asdict(self)
        return json.dumps({"version": _VERSION, _FIGURES: fields.pop("figures"), **fields})

    @classmethod
    def read(cls, folder: Path) -> "Facts":
        """Read the figures, or none if the file is missing or damaged, as it is written again."""
        try:
            fields = json.loads((folder / FACTS).read_bytes())
            _require_version(folder / FACTS, fields.pop("version"), _VERSION)
            return cls(figures=fields.pop(_FIGURES), **fields)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return cls()


def describe_sources(base: str | None, data: Sequence[str]) -> tuple[str, str]:
    """Name what a run began with and what it trains on, from --init-from and --data."""
    others = f" and {len(data) - _PATHS_NAMED:,} more" * (len(data) > _PATHS_NAMED)
    return base or "random weights", ", ".join(data[:_PATHS_NAMED]) + others or "built in"


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        elif value not in ("", []):
            joined = " ".join(map(str, value)) if isinstance(value, list) else value
            yield prefix + name.replace("_", "-"), joined


@dataclass
class Run:
    name: str
    values: dict[str, Any]
    """Of the options, by names such as optim.final-ratio."""
    history: History
    facts: Facts
    base: str
    data: str

    @cached_property
    def options(self) -> dict[str, str]:
        return {name: str(value) for name, value in self.values.items()}

    @classmethod
    def read(cls, folder: Path) -> "Run":
        try:
            table = tomllib.loads((folder / "config.toml").read_text("utf-8-sig"))
            history = History.read(folder / "metrics.jsonl")
        except (OSError, ValueError):
            raise ShoalError(
                f"{folder} is not a run folder; give the --out folder of shoal train."
            ) from None
        options, data = dict(_flat(table)), table.get("data", [])
        paths = list(map(str, data if isinstance(data, list) else [data]))
        sources = describe_sources(options.get("init-from"), paths)
        return cls(folder.resolve().name, options, history, Facts.read(folder), *sources)
