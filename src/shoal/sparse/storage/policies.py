"""When an id gets a row, and when it loses it. Both act when a step's gradients are applied."""

from dataclasses import dataclass

from shoal.errors import ShoalError, _require_at_least

_MOST = 2**30


@dataclass(frozen=True, kw_only=True)
class Admission:
    """An id without a row reads as zeros and takes no update. Give one of the two rules."""

    count: int | None = None
    """An id gets its row once it has occurred this often."""
    probability: float | None = None
    """Each occurrence of an id gives it its row with this probability."""

    def __post_init__(self) -> None:
        if (self.count is None) == (self.probability is None):
            raise ShoalError("admission is by count or by probability; give exactly one.")
        if self.count is not None and not 1 <= self.count <= _MOST:
            raise ShoalError(f"the admission count is {self.count}; use 1 to {_MOST:,}.")
        if self.probability is not None and not 0 <= self.probability <= 1:
            raise ShoalError(f"the admission probability is {self.probability}; use 0 to 1.")


@dataclass(frozen=True, kw_only=True)
class Eviction:
    """An evicted id is forgotten with its optimizer state. Any of the three rules may be set."""

    max_age: int | None = None
    """Evict an id that has not occurred in this many steps."""
    min_frequency: float | None = None
    """Evict an id whose occurrences, each halved every `half_life` steps, sum to less."""
    half_life: float = 1000.0
    every: int = 100
    """Steps between the sweeps that apply the two rules above; a sweep reads the whole table."""
    max_bytes: int | None = None
    """After any step that leaves the table larger, evict the longest unseen down to 90% of this."""

    def __post_init__(self) -> None:
        if self.max_age is self.min_frequency is self.max_bytes is None:
            raise ShoalError("eviction has no rule; give max_age, min_frequency or max_bytes.")
        _require_at_least(0, {"min_frequency": self.min_frequency})
        _require_at_least(1, {k: v for k, v in vars(self).items() if k != "min_frequency"})
