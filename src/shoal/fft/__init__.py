"""The transforms of `torch.fft`, for DTensors that are to stay sharded.

Each takes the arguments of its namesake and has gradients. The result is sharded as the input is,
with any partial sums reduced, and no rank gathers the whole. A plain tensor goes to torch.
"""

from collections.abc import Sequence

from torch import Tensor

from shoal.fft import sharded as _dtensor_fft

__all__ = [
    "fft",
    "fft2",
    "fftn",
    "ifft",
    "ifft2",
    "ifftn",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftn",
]

_Sizes = Sequence[int] | None


def _transform(
    name: str, x: Tensor, s: _Sizes | int, dim: _Sizes | int, norm: str | None
) -> Tensor:
    s, dim = (v if v is None else (v,) if isinstance(v, int) else tuple(v) for v in (s, dim))
    return _dtensor_fft.transform(name, x, s, dim, norm)


def fft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """Return the transform, in one dimension."""
    return _transform("fft", input, n, dim, norm)


def fft2(
    input: Tensor, s: _Sizes = None, dim: _Sizes = (-2, -1), norm: str | None = None
) -> Tensor:
    """Return the transform, in two dimensions."""
    return _transform("fft", input, s, dim, norm)


def fftn(input: Tensor, s: _Sizes = None, dim: _Sizes = None, norm: str | None = None) -> Tensor:
    """Return the transform, in several dimensions."""
    return _transform("fft", input, s, dim, norm)


def ifft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """Return the inverse transform, in one dimension."""
    return _transform("ifft", input, n, dim, norm)


def ifft2(
    input: Tensor, s: _Sizes = None, dim: _Sizes = (-2, -1), norm: str | None = None
) -> Tensor:
    """Return the inverse transform, in two dimensions."""
    return _transform("ifft", input, s, dim, norm)


def ifftn(input: Tensor, s: _Sizes = None, dim: _Sizes = None, norm: str | None = None) -> Tensor:
    """Return the inverse transform, in several dimensions."""
    return _transform("ifft", input, s, dim, norm)


def rfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """Return the non-negative frequencies of real values, in one dimension."""
    return _transform("rfft", input, n, dim, norm)


def rfft2(
    input: Tensor, s: _Sizes = None, dim: _Sizes = (-2, -1), norm: str | None = None
) -> Tensor:
    """Return the non-negative frequencies of real values, in two dimensions."""
    return _transform("rfft", input, s, dim, norm)


def rfftn(input: Tensor, s: _Sizes = None, dim: _Sizes = None, norm: str | None = None) -> Tensor:
    """Return the non-negative frequencies of real values, in several dimensions."""
    return _transform("rfft", input, s, dim, norm)


def irfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """Return real values from their non-negative frequencies, in one dimension."""
    return _transform("irfft", input, n, dim, norm)


def irfft2(
    input: Tensor, s: _Sizes = None, dim: _Sizes = (-2, -1), norm: str | None = None
) -> Tensor:
    """Return real values from their non-negative frequencies, in two dimensions."""
    return _transform("irfft", input, s, dim, norm)


def irfftn(input: Tensor, s: _Sizes = None, dim: _Sizes = None, norm: str | None = None) -> Tensor:
    """Return real values from their non-negative frequencies, in several dimensions."""
    return _transform("irfft", input, s, dim, norm)
