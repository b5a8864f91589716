"""Operations on real and complex DTensors, each to be compared with the same on plain tensors."""

import torch
import torch.nn.functional as F
from torch.distributed.tensor import Partial, Replicate, Shard

import shoal

# In each, r and s are real, and z and w complex. Every entry is a row of docs/complex.md.
OPERATIONS = {
    "real to complex": [
        "r * z", "r + z", "z - r", "r / z", "z / r", "r * (1 + 2j)", "r + 1j", "r.to(z.dtype)",
        "torch.complex(r, s)", "torch.complex(r, s).conj()", "torch.polar(r.abs(), s)",
        "torch.exp(1j * r)", "torch.view_as_complex(torch.stack([r, s], -1))",
        "torch.where(r > 0, r + 0j, z)", "torch.cat([r, z])", "r.to(z.dtype) @ z.mT",
        "r.sum(0) * z",
    ],
    "complex to real": [
        "z.abs()", "z.angle()", "z.real", "z.imag", "z.conj().imag", "torch.view_as_real(z)",
        "(z * z.conj()).real", "torch.linalg.vector_norm(z)", "z.var(0)", "(r * z).abs().mean()",
    ],
    "complex to complex": [
        "z * w", "z / w", "z.conj()", "z.conj_physical()", "z.conj().resolve_conj()", "z.sgn()",
        "z.exp()", "z.log()", "z.sqrt()", "z.tanh()", "z @ w.mH", "F.linear(z, w)",
        "torch.einsum('ij,kj->ik', z, w)", "z.sum(1)", "z.mean()", "z.cumsum(0)", "z[1:, :2]",
        "z.diagonal()", "torch.lerp(z, w, 0.5j)", "torch.addmm(z @ w.mT, z, w.mT, alpha=2j)",
    ],
    "complex scalars": [
        "z ** (1 + 2j)", "(1 + 2j) ** z", "r.abs() ** 1j", "z.masked_fill(r > 0, 2j)",
        "torch.add(z, w, alpha=1j)", "torch.sub(z, r, alpha=2 - 1j)", "1j - z", "1j / z",
        "torch.addcmul(z, z, w, value=1j)", "torch.full_like(z, 1j) * r", "z.clone().fill_(1j) * r",
        "z.clone().add_(w, alpha=1j)", "torch.where(r > 0, z, 1j)",
    ],
    "writing": [
        "put(z, I[:2], w[:2])", "put(z, I[:, 1:], r[:, 1:])", "put(z, I[-1], 1j)",
        "put(r, I[::2, 0], 3.0)", "put(z, I[..., [1, 0]], w[:, :2])", "put(z, r > 0, 0)",
        "put(torch.zeros_like(z), I[:2, :1], r[:2, :1] * w[:2, :1])",
        "add(z, I[1:, :2], w[1:, :2])",
        "change(z, lambda x: x[1:, 1:].mul_(r[1:, 1:]))", "change(z, lambda x: x[0].zero_())",
        "change(z, lambda x: x.conj()[1:].add_(w[1:]))",
        "change(z, lambda x: x.narrow(1, 1, 2).imag.copy_(s[:, :2]))",
        "change(z, lambda x: x.mT[1:].zero_())", "change(z, lambda x: x.diagonal().zero_())",
    ],
    "Fourier": [
        "fft.fft2(r)", "fft.rfft2(r)", "fft.ifft(z, dim=0)", "fft.irfft2(z, s=r.shape)",
        "fft.irfft(fft.rfft(r) * fft.rfft(s), r.shape[1])", "torch.fft.rfft2(r)",
        "torch.fft.irfft(z)", "torch.fft.fft(z, dim=0)",
    ],
}  # fmt: skip

# A layout, the shape, and the placements of (r, z) and of (s, w).
PLACEMENTS = {
    "replicated": ("tp=4", (4, 4), {}, {}),
    "sharded": ("tp=4", (4, 8), {"tp": Shard(1)}, {"tp": Shard(1)}),
    "uneven and empty shards": ("tp=4", (5, 3), {"tp": Shard(0)}, {"tp": Shard(1)}),
    "partial": ("tp=4", (3, 4), {"tp": Partial()}, {}),
    "2-D mesh": (
        "dp=2,tp=2", (5, 3), {"dp": Shard(0), "tp": Shard(1)}, {"dp": Partial(), "tp": Shard(0)},
    ),
}  # fmt: skip


class _Index:
    def __getitem__(self, index):
        return index


def _put(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def _add(x, index, value):
    x = x.clone()
    x[index] += value
    return x


def _change(x, write):
    write(x := x.clone())
    return x


def _placed(value, mesh, placements):
    """A partial one is spread over the ranks, so that no rank's part is the whole or zero."""
    tensor = shoal.shard(value, mesh, **placements)
    grid = tensor.device_mesh
    for axis, placement in enumerate(tensor.placements):
        if placement.is_partial():
            tensor.to_local().add_(grid.get_local_rank(axis) - (grid.size(axis) - 1) / 2)
    return tensor.requires_grad_()


def check(expression, placement):
    layout, shape, first, second = PLACEMENTS[placement]
    mesh, draws = shoal.init(layout), torch.Generator().manual_seed(0)
    kinds = dict(zip("rszw", [torch.float64] * 2 + [torch.complex128] * 2, strict=True))
    plain = {name: torch.randn(shape, dtype=kind, generator=draws) for name, kind in kinds.items()}
    placed = {n: _placed(v, mesh, first if n in "rz" else second) for n, v in plain.items()}
    names = {"torch": torch, "F": F, "I": _Index(), "put": _put, "add": _add, "change": _change}
    plain = {name: value.clone().requires_grad_() for name, value in plain.items()}
    expected = eval(expression, {**names, **plain, "fft": torch.fft})
    actual = eval(expression, {**names, **placed, "fft": shoal.fft}).full_tensor()
    close = {"rtol": 0, "atol": 1e-10}
    torch.testing.assert_close(actual, expected, **close)
    weights = torch.randn(expected.shape, dtype=expected.dtype, generator=draws)
    for result in (expected, actual):
        (result * weights).real.sum().backward()
    for name, tensor in placed.items():
        if plain[name].grad is None:
            assert tensor.grad is None
            continue
        assert tensor.grad.dtype == tensor.grad.to_local().dtype == tensor.dtype
        torch.testing.assert_close(tensor.grad.full_tensor(), plain[name].grad, **close)
        # Each term of a sum has the sum's whole gradient.
        own = tuple(Replicate() if p.is_partial() else p for p in tensor.placements)
        assert tensor.grad.placements == own, f"{name}.grad is {tensor.grad.placements}"
