"""An unbounded table in a hand-written loop: it learns which of two ids ranks higher.

python examples/sparse_loop.py              the table is in this process
python examples/sparse_loop.py HOST:PORT    it is on a server that `shoal serve` started
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import shoal
from shoal import sparse

mesh = shoal.init()
servers = sparse.Servers(sys.argv[1]) if len(sys.argv) > 1 else None
table = sparse.Table(16, optimizer=sparse.Adagrad(lr=0.05), name="example", servers=servers)
torch.manual_seed(0)
model = nn.Sequential(
    sparse.Embedding(table), nn.Flatten(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1)
)
model = shoal.distribute(model, mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for step in range(1, 201):
    pairs = torch.randint(500, (256, 2), generator=torch.Generator().manual_seed(step))
    pairs = pairs.chunk(mesh.data_size)[mesh.data_rank].to(mesh.device)
    ids = pairs * 0x2545F4914F6CDD1D  # Any 64 bits will do.
    labels = (pairs[:, 0] % 10 > pairs[:, 1] % 10).float()
    loss = F.binary_cross_entropy_with_logits(model(ids)[:, 0], labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    sparse.step(model)
    if step % 50 == 0 and mesh.rank == 0:
        print(f"step {step}  rows {len(table)}  loss {loss:.4f}")
