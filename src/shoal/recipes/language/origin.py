"""What a run keeps of the model that it began with, in origin.json."""

import json
from dataclasses import asdict, dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

from shoal.errors import ShoalError, _require_version
from shoal.writing import write_text

_NAME, _VERSION = "origin.json", 4
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True)
class Origin:
    date: str = field(default_factory=lambda: date.today().isoformat())
    """Some chat templates tell the date, and a run's tokens may not change overnight."""
    samples: str = "text"
    """What the run trains on: text, chats, pairs or prompts."""
    base: str | None = None
    """The model or checkpoint that gave the first weights."""
    is_checkpoint: bool = False
    digest: str | None = None
    """Of that checkpoint, which a run with adapters or preferences goes on needing."""
    model: str | None = None
    """The published model that the rest describe, perhaps by way of other runs."""
    model_digest: str | None = None
    adapter: str | None = None
    """The published adapter that lay on that model."""
    adapter_digest: str | None = None
    first_rows: str | None = None
    """Up to version 2, a published base was known only by this digest of its first rows."""
    config: dict[str, Any] = field(default_factory=dict)
    generation: dict[str, Any] = field(default_factory=dict)
    stored: dict[str, tuple[str, list[int]]] = field(default_factory=dict)
    """For lm, the dtype and the shape of each key in that model's files."""
    vocab_size: int = 0
    """The rows of the embedding, if new tokens have added to those of the model."""
    token_rows: list[int] = field(default_factory=list)
    """The tokens whose rows learn, in an embedding and a head that are otherwise frozen."""
    adapts_shared: bool = False
    """Whether gpt's shared experts count as MLPs for adapters, which in version 1 they do not."""
    teacher_digest: str | None = None
    """Of the weights of --teacher, which may not change while the run learns from them."""

    def write(self, folder: Path) -> None:
        write_text(folder / _NAME, json.dumps({"version": _VERSION, **asdict(self)}))

    @classmethod
    def read(cls, folder: Path) -> "Origin | None":
        """Read a run's origin, or return None for a run from before there were such files."""
        if not (path := folder / _NAME).exists():
            return None
        try:
            fields = json.loads(path.read_bytes())
            _require_version(path, version := fields.pop("version"), _VERSION)
            if version < 3 and not fields.get("is_checkpoint"):
                fields["first_rows"] = fields.pop("digest", None)
            date.fromisoformat(fields["date"])
            return cls(**fields)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise ShoalError(f"{path} is damaged; restore it from a copy.") from None

    def token_ids(self) -> dict[str, Any]:
        """Return the special tokens' ids that the model's config.json has."""
        config = {**self.config.get("text_config", {}), **self.config}
        return {name: config[name] for name in _TOKEN_IDS if config.get(name) is not None}

    def stops(self) -> list[int]:
        given = (each.get("eos_token_id") for each in (self.generation, self.token_ids()))
        lists = (ids if isinstance(ids, list) else [ids] for ids in given if ids is not None)
        return list(dict.fromkeys(token for ids in lists for token in ids))
