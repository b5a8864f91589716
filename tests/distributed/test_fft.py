"""shoal.fft on sharded tensors, against torch.fft on whole ones."""

import pytest
import torch
from torch.distributed.tensor import Shard

import shoal
from shoal.distributed import transport
from tests.tiers import integration


def matches(name, shape, arguments, layout, dims):
    mesh, draws = shoal.init(layout), torch.Generator().manual_seed(0)
    dtype = torch.float64 if name.startswith("r") else torch.complex128
    plain = torch.randn(shape, dtype=dtype, generator=draws)
    placed = shoal.shard(plain, mesh, **{axis: Shard(dim) for axis, dim in dims.items()})
    expected = getattr(torch.fft, name)(plain.requires_grad_(), **arguments)
    actual = getattr(shoal.fft, name)(placed.requires_grad_(), **arguments)
    assert actual.placements == placed.placements
    weights = torch.randn(expected.shape, dtype=expected.dtype, generator=draws)
    for result in (expected, actual := actual.full_tensor()):
        (result * weights).real.sum().backward()
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-10)
    torch.testing.assert_close(placed.grad.full_tensor(), plain.grad, rtol=0, atol=1e-10)


@pytest.mark.parametrize("kind", ["fft", "ifft", "rfft", "irfft"])
@pytest.mark.parametrize(
    ("suffix", "shape", "arguments"),
    [
        ("", (24,), {}),
        integration("", (13,), {"norm": "ortho"}),
        integration("", (10,), {"n": 15, "norm": "forward"}),
        ("", (2, 21), {"n": 12}),
        integration("", (9, 5), {"dim": 0}),
        integration("2", (7, 6), {}),
        integration("2", (3, 2), {"s": (4, 5), "norm": "ortho"}),
        ("2", (5, 2, 6), {"dim": (2, 0)}),
        integration("n", (5, 4, 3), {}),
        integration("n", (2, 5, 6, 3), {"s": (4, 6, 4)}),
    ],
)
def test_transform_and_gradient_match_torch(on, kind, suffix, shape, arguments):
    last = len(shape) - 1
    cases = [("tp=4", {"tp": dim}) for dim in range(len(shape))]
    cases += [("dp=2,tp=2", dims) for dims in ({"dp": 0, "tp": last}, {"dp": last, "tp": last})]
    for layout, dims in cases:
        on(4, matches, kind + suffix, shape, arguments, layout, dims)


def largest_message(name, shape):
    x = shoal.shard(torch.randn(shape), shoal.init("tp=4"), tp=Shard(0))
    sizes, exchange = [], transport.all_to_all

    def counted(*arguments):
        sizes.append((received := exchange(*arguments)).numel())
        return received

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transport, "all_to_all", counted)
        getattr(shoal.fft, name)(x)
    return max(sizes)


@pytest.mark.parametrize(("name", "shape"), [("fft", (256,)), ("fft2", (16, 16))])
def test_no_rank_receives_more_than_its_share(on, name, shape):
    assert max(on(4, largest_message, name, shape)) <= 256 / 4


def test_a_plain_tensor_is_transformed_by_torch():
    x = torch.randn(4, 6)
    torch.testing.assert_close(shoal.fft.rfft2(x, norm="ortho"), torch.fft.rfft2(x, norm="ortho"))
