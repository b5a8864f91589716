"""Each rank can make every rank's input, so it computes the expected value on its own."""

import re

import pytest
import torch
from torch import nn

import shoal

DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn),
    *(torch.complex128, torch.complex64, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8),
    *(torch.uint64, torch.uint32, torch.uint16, torch.uint8),
]
AXES = [("dp",), ("ep",), ("dp", "ep"), ("tp",)]


def values(rank, dtype, shape=(4, 6)):
    """Small whole numbers, whose sums are exact in every dtype."""
    parts = torch.randint(4, (2, *shape), generator=torch.Generator().manual_seed(rank)).double()
    return (torch.complex(*parts) if dtype.is_complex else parts[0]).to(dtype)


def wide(tensor):
    return tensor.resolve_conj().to(torch.complex128 if tensor.is_complex() else torch.float64)


def stored_as(form, tensor, rank):
    """The same values in another arrangement in memory."""
    if form == "strided":
        return torch.stack([tensor, tensor], dim=2)[..., 0]
    if form == "transposed on odd ranks" and rank % 2:
        return tensor.T.contiguous().T
    if form == "conjugate" and tensor.is_complex():
        return tensor.conj_physical().conj()
    if form == "offset":
        return torch.cat([tensor, tensor])[len(tensor) :]
    return tensor.clone()


def every_case(check, axes):
    mesh = shoal.init("dp=2,ep=2")
    group = mesh.group(*axes)
    for dtype in DTYPES:
        for form in ("plain", "strided", "transposed on odd ranks", "conjugate", "offset"):
            inputs = [values(rank, dtype) for rank in group.ranks]
            for actual, expected in check(
                lambda f=form, x=inputs[group.rank]: stored_as(f, x, mesh.rank), inputs, group
            ):
                assert actual.dtype == dtype, (dtype, form)
                assert torch.equal(wide(actual), wide(expected.to(dtype))), (dtype, form)


def reductions(inputs):
    stacked, dtype = torch.stack([wide(x) for x in inputs]), inputs[0].dtype
    yield "sum", stacked.sum(0)
    if dtype.is_floating_point or dtype.is_complex:
        yield "mean", stacked.mean(0)
    if not dtype.is_complex:
        yield "max", stacked.amax(0)
        yield "min", stacked.amin(0)


def broadcast(mine, inputs, group):
    tensor = mine()
    shoal.broadcast(tensor, group.size - 1, group)
    yield tensor, inputs[-1]


def all_reduce(mine, inputs, group):
    for op, expected in reductions(inputs):
        tensor = mine()
        shoal.all_reduce(tensor, op, group, check=False)
        yield tensor, expected


def all_gather(mine, inputs, group):
    for dim in (0, -1):
        yield shoal.all_gather(mine(), dim, group), torch.cat([wide(x) for x in inputs], dim)


def reduce_scatter(mine, inputs, group):
    for op, expected in reductions(inputs):
        actual = shoal.reduce_scatter(mine(), op, 0, group, check=False)
        yield actual, expected.chunk(group.size)[group.rank]


def uneven_split(rank, size):
    return {1: [[4]], 2: [[0, 4], [1, 3]], 4: [[0, 1, 3, 0], [0, 0, 4, 0]] * 2}[size][rank]


def all_to_all(mine, inputs, group):
    parts = [wide(x).split(uneven_split(r, group.size))[group.rank] for r, x in enumerate(inputs)]
    send = uneven_split(group.rank, group.size)
    yield shoal.all_to_all(mine(), send, group=group), torch.cat(parts)


@pytest.mark.parametrize("axes", AXES, ids="+".join)
@pytest.mark.parametrize("check", [broadcast, all_reduce, all_gather, reduce_scatter, all_to_all])
def test_every_dtype_and_memory_layout(on, check, axes):
    on(4, every_case, check, axes)


def groups_of_axes():
    mesh = shoal.init("dp=2,ep=2")
    return [mesh.group(*axes).ranks for axes in AXES]


def test_groups_follow_the_axes(on):
    assert on(4, groups_of_axes)[3] == [(1, 3), (2, 3), (0, 1, 2, 3), (3,)]


# Each collective, and the same map from all ranks' inputs to rank r's output in plain torch.
DIFFERENTIABLE = {
    "broadcast": (lambda x, _: shoal.broadcast(x, 2), lambda xs, r: xs[2]),
    "sum": (lambda x, _: shoal.all_reduce(x), lambda xs, r: xs.sum(0)),
    "mean": (lambda x, _: shoal.all_reduce(x, "mean"), lambda xs, r: xs.mean(0)),
    "max": (lambda x, _: shoal.all_reduce(x, "max"), lambda xs, r: xs.amax(0)),
    "all_gather": (lambda x, _: shoal.all_gather(x, 1), lambda xs, r: torch.cat(list(xs), 1)),
    "reduce_scatter": (lambda x, _: shoal.reduce_scatter(x), lambda xs, r: xs.sum(0)[r : r + 1]),
    "all_to_all": (
        lambda x, r: shoal.all_to_all(x, uneven_split(r, 4)),
        lambda xs, r: torch.cat([x.split(uneven_split(s, 4))[r] for s, x in enumerate(xs)]),
    ),
}


def compare_gradients(name):
    rank, (collective, plain) = shoal.init().rank, DIFFERENTIABLE[name]
    for dtype in [torch.float64] + [torch.complex128] * (name != "max"):
        inputs = torch.stack([values(r, dtype) for r in range(4)]).requires_grad_()
        sum((r + 1) * (plain(inputs, r) + 1).abs().square().sum() for r in range(4)).backward()
        for derive in (lambda x: x, lambda x: x * 1, lambda x: x[:], lambda x: (x.T * 1).T):
            mine = values(rank, dtype).requires_grad_()
            ((rank + 1) * (collective(derive(mine), rank) + 1).abs().square().sum()).backward()
            torch.testing.assert_close(mine.grad, inputs.grad[rank])


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradient_is_that_of_the_summed_losses(on, name):
    on(4, compare_gradients, name)


def edge_values():
    rank = shoal.init().rank
    backing = torch.full((2, 4), float(rank))
    shoal.broadcast(backing[:, ::2], src=1)
    unsigned = torch.tensor([1, 2**63], dtype=torch.uint64)[rank]
    return {
        "around a view": backing[0].tolist(),
        "scalar": shoal.all_gather(torch.tensor(rank)).tolist(),
        "empty": shoal.all_reduce(torch.empty(0, 3)).shape,
        "nan": shoal.all_reduce(torch.tensor([torch.nan, 1.0]).roll(rank), "max").isnan().tolist(),
        "high bit": shoal.all_reduce(unsigned, "max").item(),
    }


def test_edge_values(on):
    assert on(2, edge_values)[0] == {
        "high bit": 2**63,
        "around a view": [1, 0, 1, 0],
        "scalar": [0, 1],
        "empty": (0, 3),
        "nan": [True, True],
    }


def seeded_module(seed):
    torch.manual_seed(seed)
    module = nn.Sequential(
        nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last),
        nn.BatchNorm2d(4),
        nn.Linear(2, 2, dtype=torch.complex64),
        shoal.MoE(4, 8, 4, gate="sigmoid"),
    )
    for _ in range(seed + 1):
        module[:2](torch.randn(2, 3, 4, 4))
    return module


def broadcast_module():
    module = seeded_module(shoal.init().rank)
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    return before, shoal.broadcast(module, src=2).state_dict()


def test_differently_seeded_modules_are_identical_after_a_broadcast_from_rank_2(on):
    befores, afters = zip(*on(4, broadcast_module), strict=True)
    assert not torch.equal(befores[0]["1.running_mean"], befores[2]["1.running_mean"])
    for state in afters:
        torch.testing.assert_close(state, befores[2], rtol=0, atol=0)


def disagree(name, difference):
    odd = shoal.init().rank == 3
    shape = (4, 3) if odd and difference == "shape" else (4, 2)
    dtype = torch.int32 if odd and difference == "dtype" else torch.float32
    with pytest.raises(shoal.ShoalError) as caught:
        getattr(shoal, name)(torch.zeros(shape, dtype=dtype))
    assert shoal.all_reduce(torch.ones(())) == 4
    return str(caught.value)


@pytest.mark.parametrize(("difference", "held"), [("shape", r"float32 \(., 3"), ("dtype", "int32")])
@pytest.mark.parametrize(
    "name", ["broadcast", "all_reduce", "all_gather", "reduce_scatter", "all_to_all"]
)
def test_disagreement_tells_every_rank_who_holds_what(on, name, difference, held):
    (message,) = set(on(4, disagree, name, difference))
    assert re.search(f"ranks 0, 1, 2 have float32 .*rank 3 has {held}", message)


def misuse():
    rank = shoal.init().rank
    calls = {
        "rank 1 has weight float32 .3, 2.": lambda: shoal.broadcast(nn.Linear(2, 2 + rank)),
        "rank 1 has src=1": lambda: shoal.broadcast(torch.zeros(1), src=rank),
        "use 0 to 1": lambda: shoal.broadcast(torch.zeros(1), src=2),
        "rank 1 has a call to all_gather": lambda: (shoal.all_gather if rank else shoal.all_reduce)(
            torch.zeros(1)
        ),
        "multiple of 2": lambda: shoal.reduce_scatter(torch.zeros(3)),
        "on rank 1 has 2 rows": lambda: shoal.all_to_all(torch.zeros(2), [1, 1 + rank]),
        "its peers send": lambda: shoal.all_to_all(torch.zeros(2), [1, 1], [2, 0]),
        "convert it to a float": lambda: shoal.all_reduce(torch.arange(2), "mean"),
    }
    for phrase, call in calls.items():
        with pytest.raises(shoal.ShoalError, match=phrase):
            call()


def test_misuse_raises_on_every_rank(on):
    on(2, misuse)
