"""The layers against torch's, with a dense matrix that starts from the same rows."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import shoal
from shoal import sparse
from tests.sparse.test_table import contents

IDS = torch.arange(30)


def table_and_matrix(servers=None, optimizer=None, **options):
    common = {"init": "normal(0, 1)", "dtype": torch.float64, "name": "t"}
    table = sparse.Table(
        4, optimizer=optimizer or sparse.SGD(1), servers=servers, **common, **options
    )
    return table, nn.Parameter(sparse.Table(4, **common).pull(IDS))


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("mean", False), ("sum", True)])
def test_bag_matches_torch_with_empty_bags(servers, count, mode, weighted):
    table, matrix = table_and_matrix(servers(count))
    bag, ids = sparse.EmbeddingBag(table, mode), torch.randint(30, (40,))
    offsets = torch.tensor([0, 0, 7, 7, 8, 40])
    weights = [torch.rand(40).double().requires_grad_()] if weighted else []
    expected = F.embedding_bag(
        ids, matrix, offsets, mode=mode, per_sample_weights=[*weights, None][0]
    )
    actual = bag(ids, offsets, *weights)
    torch.testing.assert_close(actual, expected)
    for_matrix, *for_weights = torch.autograd.grad(expected.sin().sum(), [matrix, *weights])
    actual.sin().sum().backward()
    torch.testing.assert_close([w.grad for w in weights], for_weights)
    torch.testing.assert_close(table.pull(IDS), matrix)  # Backward only gathers.
    sparse.step(bag)
    torch.testing.assert_close(table.pull(IDS), matrix - for_matrix)


def test_weighted_mean_divides_by_the_bags_size():
    bag = sparse.EmbeddingBag(sparse.Table(1, "constant(1)"), "mean")
    assert bag(torch.tensor([[4, 5]]), per_sample_weights=torch.tensor([[1.0, 5.0]])).item() == 3


def test_evaluation_and_no_grad_leave_the_table_alone():
    table, matrix = table_and_matrix()
    layer = sparse.Embedding(table)
    with torch.no_grad():
        assert torch.equal(layer(IDS), matrix)
    assert layer.eval()(IDS).count_nonzero() == 0
    sparse.step(layer)
    assert len(table) == 0


def test_zero_grad_skips_a_step():
    table, matrix = table_and_matrix()
    (layer := sparse.Embedding(table))(IDS).sum().backward()
    sparse.zero_grad(layer)
    sparse.step(layer)
    assert torch.equal(table.pull(IDS), matrix)


def test_state_dict_warns_that_it_has_no_rows():
    with pytest.warns(UserWarning, match="shoal.save keeps them"):
        assert sparse.Embedding(sparse.Table(2)).state_dict() == {}


@pytest.mark.parametrize("offsets", [[1, 2], [0, 9], [0, 2, 1]])
def test_offsets_outside_the_ids_are_refused(offsets):
    with pytest.raises(shoal.ShoalError, match="offsets must rise"):
        sparse.EmbeddingBag(sparse.Table(2))(torch.arange(3), torch.tensor(offsets))


class TwoFeatures(nn.Module):
    def __init__(self, single, bag):
        super().__init__()
        torch.manual_seed(0)
        self.single, self.bag, self.out = single, bag, nn.Linear(4, 1).double()

    def forward(self, ids):
        return self.out(self.single(ids[:, 0]) * self.bag(ids[:, 1:]))


def train(model, mesh, matrix=None, steps=6):
    optimizer, norms = torch.optim.Adagrad(model.parameters(), lr=0.1), []
    for step in range(steps):
        ids = torch.randint(30, (8, 4), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(
            ids.chunk(mesh.data_size)[mesh.data_rank] if matrix is None else ids
        ).square().mean().backward()
        if matrix is None:
            norms.append(float(shoal.clip_grad_norm_(model, 0.3)))
        else:
            norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 0.3)))
        optimizer.step()
        sparse.step(model)
    return norms


def shared_table_follows_torch(addresses, namespace):
    mesh = shoal.init()
    servers = sparse.Servers(addresses, namespace=namespace) if addresses else None
    table, matrix = table_and_matrix(servers, sparse.Adagrad(lr=0.1))
    plain = TwoFeatures(nn.Embedding(30, 4), nn.EmbeddingBag(30, 4))
    plain.single.weight = plain.bag.weight = matrix
    model = shoal.distribute(TwoFeatures(sparse.Embedding(table), sparse.EmbeddingBag(table)), mesh)
    expected = train(plain, mesh, matrix)
    assert max(expected) > 0.3
    assert train(model, mesh) == pytest.approx(expected, rel=1e-9)
    torch.testing.assert_close(table.pull(IDS), matrix, rtol=0, atol=1e-8)


@pytest.mark.parametrize(("trainers", "count"), [(1, 0), (1, 2), (2, 0), (2, 3), (4, 2)])
def test_sync_training_of_two_features_on_one_table_follows_torch(on, addresses, trainers, count):
    on(trainers, shared_table_follows_torch, addresses[:count], f"two features {trainers} {count}")


def count_steps(addresses, mode):
    """Each step adds 1 to the row of this rank, and 2 to the row that both ranks use."""
    mesh, servers = shoal.init(), sparse.Servers(addresses, namespace=f"steps {mode}")
    table = sparse.Table(
        1, "constant(0)", sparse.SGD(2), name="t", servers=servers, mode=mode, geo_steps=3
    )
    layer, seen = shoal.distribute(sparse.Embedding(table), mesh), []
    for _ in range(4):
        (-layer(torch.tensor([mesh.rank, 9])).sum()).backward()
        sparse.step(layer)
        shoal.all_reduce(torch.zeros(1))
        seen.append(table.pull(torch.tensor([9]), read_only=True).item())
        shoal.all_reduce(torch.zeros(1))
    sparse.flush(layer)
    assert table.pull(torch.tensor([0, 1, 9]))[:, 0].tolist() == [4, 4, 8]
    return seen


def test_async_pushes_are_at_most_a_step_behind_and_all_arrive(on, addresses):
    for seen in on(2, count_steps, addresses, "async"):
        assert all(2 * step <= value <= 2 * step + 2 for step, value in enumerate(seen))


def test_geo_exchanges_deltas_every_k_steps(on, addresses):
    assert on(2, count_steps, addresses, "geo") == [[0, 0, 6, 6]] * 2


@pytest.mark.parametrize("optimizer", [sparse.Adagrad(0.1), sparse.Adam(0.1)], ids=repr)
def test_geo_with_one_trainer_equals_sync(servers, optimizer):
    results = []
    for options in ({}, {"servers": servers(2), "mode": "geo", "geo_steps": 4}):
        table, _ = table_and_matrix(optimizer=optimizer, **options)
        model = TwoFeatures(sparse.Embedding(table), sparse.EmbeddingBag(table))
        train(model, shoal.init(), steps=10)
        sparse.flush(model)
        results.append(contents(table))
    torch.testing.assert_close(*results, rtol=0, atol=1e-10)


@pytest.mark.gpu
def test_dense_part_on_cuda(gpu):
    table, matrix = table_and_matrix()
    model = nn.Sequential(sparse.Embedding(table), nn.Linear(4, 1).double()).to(gpu)
    model(IDS).sum().backward()
    sparse.step(model)
    torch.testing.assert_close(table.pull(IDS), matrix - model[1].weight.cpu())


def test_layer_trains_inside_a_compiled_model():
    table, matrix = table_and_matrix()
    model = nn.Sequential(sparse.EmbeddingBag(table, "sum"), nn.ReLU())
    torch.compile(model, backend="aot_eager")(IDS[:, None]).sum().backward()
    sparse.step(model)
    torch.testing.assert_close(table.pull(IDS), matrix - (matrix > 0).double())


CONVERSIONS = {
    "trace": torch.jit.trace,
    "script": lambda model, _: torch.jit.script(model),
    "export": lambda model, ids: torch.export.export(model, (ids,)),
    "symbolic trace": lambda model, _: torch.fx.symbolic_trace(model),
    "make_fx": lambda model, ids: make_fx(model)(ids),
    "pull": lambda model, ids: torch.jit.trace(lambda x: model[0].table.pull(x) + 1, ids),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("layer", [sparse.Embedding, sparse.EmbeddingBag])
@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_table_is_never_made_a_constant_of_a_graph(layer, conversion):
    model = nn.Sequential(layer(table_and_matrix()[0]), nn.ReLU()).eval()
    with pytest.raises(shoal.ShoalError, match="cannot be traced"):
        CONVERSIONS[conversion](model, IDS[:, None])


def test_example_learns_on_a_server(addresses, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["sparse_loop.py", addresses[0]])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sparse_loop.py"))
    *_, rows, _, loss = capsys.readouterr().out.split()
    assert rows == "500"
    assert float(loss) < 0.1


def test_padding_id_reads_as_zeros_and_gets_no_row():
    table = shoal.sparse.Table(3, optimizer=shoal.sparse.SGD(0.5))
    ours, theirs = shoal.sparse.Embedding(table, padding_idx=0), torch.nn.Embedding(5, 3, 0)
    theirs.weight.data[1:] = table.pull(torch.arange(1, 5))
    ids, factors = torch.tensor([[2, 0, 0], [4, 2, 0]]), torch.randn(2, 3, 3)
    for layer in (ours, theirs):
        (layer(ids) * factors).sum().backward()
    shoal.sparse.step(ours)
    torch.optim.SGD(theirs.parameters(), 0.5).step()
    torch.testing.assert_close(ours(ids), theirs(ids))
    assert len(table) == 4 and not ours(ids[:, 2]).any()
