"""A row's first value: the quantiles of a distribution, at draws that its id keys."""

import math
import re
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shoal.errors import ShoalError, _suggest
from shoal.ops.numba import Array, uniforms
from shoal.random import key_of

_ARGUMENTS = {
    "truncated_normal": ("mean, std", "mean, std, low, high"),
    "normal": ("mean, std",),
    "uniform": ("low, high",),
    "constant": ("value",),
}
_PADDLE = {
    "truncated_gaussian_random": ("truncated_normal", "seed&mean&std"),
    "gaussian_random": ("normal", "seed&mean&std"),
    "uniform_random": ("uniform", "seed&min&max"),
    "fill_constant": ("constant", "value"),
}
_ROOT_2 = math.sqrt(2)
# Beyond this many deviations, the CDF is too close to 1 to be inverted as it is.
_FAR = 3.0
_LARGEST = 1e30


@dataclass(frozen=True)
class Initializer:
    """A normal distribution cut to [low, high]; or, with no `std`, a uniform one."""

    low: float
    high: float
    mean: float = 0.0
    std: float | None = None
    seed: int = 0

    def rows(self, ids: Array, key: int, dim: int, dtype: np.dtype) -> Array:
        """Return (len(ids), dim) first values in the table that has this `key`."""
        if self.low == self.high:
            return np.full((len(ids), dim), self.low, dtype)
        shares = torch.from_numpy(uniforms(ids, key_of(key, self.seed), dim))
        values = self.quantiles(shares).numpy().astype(dtype, copy=False)
        # Rounding must not carry a value past a bound.
        low, high = dtype.type(self.low), dtype.type(self.high)
        low = np.nextafter(low, high) if float(low) < self.low else low
        high = np.nextafter(high, low) if float(high) > self.high else high
        return values.clip(low, high, out=values)

    def quantiles(self, shares: Tensor) -> Tensor:
        """Return the inverse CDF of float64 `shares`, which it may overwrite."""
        if self.std is None:
            return shares.mul_(self.high - self.low).add_(self.low)
        low, high = ((bound - self.mean) / self.std for bound in (self.low, self.high))
        if low > _FAR:
            standard = _tail_quantiles(shares, low, high)
        elif high < -_FAR:
            standard = -_tail_quantiles(1 - shares, -high, -low)
        else:
            first, last = math.erf(low / _ROOT_2), math.erf(high / _ROOT_2)
            inside = shares.mul_(last - first).add_(first).clamp_(-1 + 2**-53, 1 - 2**-53)
            standard = inside.erfinv_().mul_(_ROOT_2)
        return standard.mul_(self.std).add_(self.mean)


def _tail_quantiles(shares: Tensor, low: float, high: float) -> Tensor:
    """Newton's method on the logarithm of the survival function, which never underflows."""

    def scaled_tail(x: Tensor) -> Tensor:
        return torch.special.erfcx(x / _ROOT_2)

    def log_survival(x: Tensor) -> Tensor:
        """Relative to the survival at `low`."""
        return (scaled_tail(x) / scaled_tail(x.new_tensor(low))).log() - (x - low) * (x + low) / 2

    wanted = (shares * log_survival(shares.new_tensor(high)).expm1()).log1p()
    x = torch.full_like(shares, low)
    for _ in range(8):
        x = x + (log_survival(x) - wanted) * scaled_tail(x) * math.sqrt(math.pi / 2)
    return x


def parse_initializer(text: str) -> Initializer:
    """Read "truncated_normal(0, 0.01)", or Paddle's "truncated_gaussian_random&7&0&0.01"."""

    def refuse(problem: str) -> ShoalError:
        return ShoalError(f"the initializer {text!r:.200} {problem}")

    if not isinstance(text, str):
        raise refuse('is not a string; write it like "normal(0, 0.01)".')
    call = re.fullmatch(r"\s*(\w+)\s*\((.*)\)\s*", text)
    name, *words = (call[1], *call[2].split(",")) if call else text.strip().split("&")
    if name in _PADDLE:
        kind, form = _PADDLE[name]
        cure, counts = f"{name}&{form}", [form.count("&") + 1]
    elif name in _ARGUMENTS:
        kind, forms = name, _ARGUMENTS[name]
        cure, counts = " or ".join(f"{name}({f})" for f in forms), [f.count(",") + 1 for f in forms]
    else:
        raise refuse(f"is unknown; {_suggest(name, [*_ARGUMENTS, *_PADDLE])}")
    try:
        seed = int(words[0]) if "&seed" in cure and words else None
        numbers = [float(word) for word in words[seed is not None :]]
    except ValueError:
        counts = []
    if len(words) not in counts:
        raise refuse(f"does not have the right numbers; write {cure}.")
    bounds = [0.0 if math.isinf(bound) else bound for bound in numbers[2:]]
    if not all(abs(number) < _LARGEST for number in [*numbers[:2], *bounds]):
        raise refuse(f"has a number that is not finite or is too large; write {cure}.")
    found = _distribution(kind, numbers, seed or 0)
    if found is None:
        raise refuse("has no values to draw; give a std above 0, and a low below the high.")
    return found


def _distribution(kind: str, numbers: list[float], seed: int) -> Initializer | None:
    if kind in ("constant", "uniform"):
        low, high = numbers[0], numbers[-1]
        return Initializer(low, high, seed=seed) if low <= high else None
    mean, std, *bounds = numbers
    if std == 0 and not bounds:
        return Initializer(mean, mean)
    reach = math.inf if kind == "normal" else 2 * std
    low, high = bounds or (mean - reach, mean + reach)
    if not (std > 0 and low < high and max(low - mean, mean - high) / std < _LARGEST):
        return None
    return Initializer(low, high, mean, std, seed)
