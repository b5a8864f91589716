"""`shoal.MoE` in a hand-written loop. It prints the same losses on any layout.

python examples/moe_loop.py
torchrun --nproc-per-node 2 examples/moe_loop.py ep=2
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import shoal

mesh = shoal.init(sys.argv[1] if len(sys.argv) > 1 else None)
torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(8, 64), shoal.MoE(hidden=64, expert_hidden=128, experts=8, top_k=2), nn.Linear(64, 8)
)
model = shoal.distribute(model, mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for step in range(1, 101):
    # Every rank draws the same batch, and takes its own share of it.
    batch = torch.randn(16, 32, 8, generator=torch.Generator().manual_seed(step))
    x = batch.chunk(mesh.data_size)[mesh.data_rank].to(mesh.device)
    loss = F.mse_loss(model(x), torch.sin(2 * x))
    optimizer.zero_grad()
    (loss + shoal.aux_loss(model)).backward()
    shoal.clip_grad_norm_(model, 1.0)
    optimizer.step()
    if step % 20 == 0:
        mean = shoal.all_reduce(loss.detach(), "mean")
        if mesh.rank == 0:
            print(f"step {step}  loss {mean:.4f}")
