"""What a report knows of one run."""

import json
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from shoal.errors import ShoalError, _require_version
from shoal.report.history import History

FACTS = "report.json"
_VERSION = 1
_FIGURES = "exhibits"  # Their key in the file.


@dataclass
class Facts:
    """What cannot be told from the options and the metrics without the recipe."""

    parameters: int = 0
    unit: str = "steps"
    per_step: int = 1
    figures: dict[str, Any] = field(default_factory=dict)
    """From the latest evaluation, such as the points of the ROC curve."""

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


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        elif text := " ".join(map(str, value)) if isinstance(value, list) else str(value):
            yield prefix + name.replace("_", "-"), text


@dataclass
class Run:
    name: str
    options: dict[str, str]
    history: History
    facts: Facts

    @classmethod
    def read(cls, folder: Path) -> "Run":
        try:
            options = dict(_flat(tomllib.loads((folder / "config.toml").read_text("utf-8-sig"))))
            history = History.read(folder / "metrics.jsonl")
        except (OSError, ValueError):
            raise ShoalError(
                f"{folder} is not a run folder; give the --out folder of shoal train."
            ) from None
        return cls(folder.resolve().name, options, history, Facts.read(folder))
