"""The Python of that release's manual, with small models and data where it names none.

Each function runs on every rank of a layout, and returns numbers that no layout changes.
"""

import contextlib
import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard

import shoal

PLAN = {"blocks.*.up": shoal.Columns(), "blocks.*.down": shoal.Rows(), "blocks.*": shoal.Stage()}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 6), nn.Linear(6, 4)
        self.moe = shoal.MoE(hidden=4, expert_hidden=6, experts=4, top_k=2)

    def forward(self, x):
        return self.moe(x + self.down(self.up(x).relu_()))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(4, 4)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.double()

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return x


def batches(mesh, count=3):
    data = torch.randn(count, 4, 3, 4, generator=torch.Generator().manual_seed(1)).double()
    mine = data.chunk(mesh.data_size, 1)[mesh.data_rank]
    return list(zip(mine, mine.sin(), strict=True))


def summary(model):
    return [
        float(tensor.double().square().sum()) for tensor in shoal.full_state_dict(model).values()
    ]


def own_loop(layout, folder):
    mesh = shoal.init(layout)
    model = shoal.parallelize(Model(), mesh, PLAN)
    assert {type(p) for p in model.parameters()} == {nn.Parameter} and isinstance(model, Model)
    optimizer = torch.optim.AdamW(model.parameters())
    for x, y in batches(mesh):
        optimizer.zero_grad()
        for half, context in enumerate((shoal.no_sync(model), contextlib.nullcontext())):
            with context:
                (F.mse_loss(model(x + half), y) + shoal.aux_loss(model)).backward()
        shoal.clip_grad_norm_(model, 1.0)
        optimizer.step()
    return [*summary(model), *shoal.expert_load(model)["blocks.0.moe"].tokens_per_expert]


def meta_plan_and_checkpoint(layout, folder):
    mesh = shoal.init(layout)

    def fresh():
        with torch.device("meta"):
            model = Model()
        shoal.parallelize(
            model,
            mesh,
            plan=PLAN,
            recompute="blocks",
            init=lambda name, shape, index: shoal.random.normal(0, name, shape, index, std=0.5),
        )
        return model, torch.optim.AdamW(model.parameters(), fused=True)

    model, optimizer = fresh()
    for step, batch in enumerate(batches(mesh)):
        losses = shoal.forward_backward(model, batch, F.mse_loss, micro_batch=1, seed=1, step=step)
        optimizer.step()
        shoal.save(folder, model=model, optimizer=optimizer, extra={"step": 7})
        model, optimizer = fresh()
        assert shoal.load(folder, model=model, optimizer=optimizer) == {"step": 7}
    return [*summary(model), float(losses["loss"]), float(losses["aux_loss"])]


def plain_tensors(layout, folder):
    """What "parameters stay plain tensors" lets a program do."""
    mesh = shoal.init(layout)
    model = shoal.parallelize(Model().float(), mesh, PLAN)
    with torch.inference_mode():
        model(batches(mesh)[0][0].float())
    model.to(mesh.device).double()
    average, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    for step, batch in enumerate(batches(mesh)):
        model.zero_grad()
        shoal.forward_backward(model, batch, F.mse_loss)
        for p, mean in zip(model.parameters(), average.parameters(), strict=True):
            if p.grad is not None:
                p.data = p.data - 0.1 * p.grad
            mean.data.lerp_(p.data, 0.5)
        if step == 0:
            model.load_state_dict(start)
    x = torch.ones(2, 3, 4, dtype=torch.float64)
    with torch.no_grad():
        return [*summary(model), float(average(x).sum()), float(model.forward(x).sum())]


def single_tensors(layout, folder):
    mesh = shoal.init(layout)
    torch.manual_seed(0)
    x = shoal.shard(torch.randn(8, 8, dtype=torch.float64), mesh, tp=Shard(1))
    spectrum = shoal.fft.rfft2(shoal.reshard(x, tp=Shard(0)))
    spectrum[:2] = spectrum[:2] ** (1 + 2j)
    return spectrum.abs().sum(0).full_tensor().tolist()


def collectives(layout, folder):
    mesh = shoal.init(layout)
    group, x = mesh.group("dp", "ep"), torch.arange(4.0)
    results = (
        shoal.broadcast(x + mesh.rank, src=0),
        shoal.all_reduce(x.clone(), op="mean", group=group),
        shoal.all_gather(shoal.reduce_scatter(x, op="max", dim=0), dim=0, check=False),
        shoal.all_to_all(shoal.all_to_all(x), send=None, receive=None),
    )
    return torch.cat(results).tolist()


def tables(layout, folder):
    mesh = shoal.init(layout)
    table = shoal.sparse.Table(
        dim=4,
        init="truncated_normal(0, 0.01)",
        optimizer=shoal.sparse.Adagrad(lr=0.05),
        seed=1,
        dtype=torch.float64,
    )
    ids = torch.arange(12).view(4, 3)
    table.push(ids, table.pull(ids))
    torch.manual_seed(0)
    layers = shoal.sparse.EmbeddingBag(table, mode="mean"), nn.Linear(4, 1).double()
    model = shoal.parallelize(nn.Sequential(*layers), mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    model(ids.chunk(mesh.data_size)[mesh.data_rank]).square().mean().backward()
    shoal.clip_grad_norm_(model, 1.0)
    optimizer.step()
    shoal.sparse.step(model)
    return [*summary(model), len(table), float(table.pull(ids, read_only=True).sum())]
