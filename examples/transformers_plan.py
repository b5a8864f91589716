"""An unmodified transformers model with a plan. It prints the same losses on any layout.

python examples/transformers_plan.py
torchrun --nproc-per-node 4 examples/transformers_plan.py tp=2,pp=2
"""

import sys

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

import shoal

PLAN = {
    "model.embed_tokens": (shoal.Rows(), shoal.Stage(0)),
    "model.layers.*": shoal.Stage(),
    **{f"model.layers.*.*.{name}_proj": shoal.Columns() for name in ("q", "k", "v", "gate", "up")},
    **{f"model.layers.*.*.{name}_proj": shoal.Rows() for name in ("o", "down")},
    "lm_head": (shoal.Columns(gather=True), shoal.Stage(-1)),
}

mesh = shoal.init(sys.argv[1] if len(sys.argv) > 1 else None)
torch.manual_seed(0)
sizes = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}
model = LlamaForCausalLM(LlamaConfig(vocab_size=51, use_cache=False, **sizes))
model = shoal.distribute(model, mesh, plan=PLAN)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for step in range(1, 21):
    starts = torch.randint(51, (8, 1), generator=torch.Generator().manual_seed(step))
    tokens = (starts.chunk(mesh.data_size)[mesh.data_rank] + torch.arange(17)) % 51
    losses = shoal.forward_backward(
        model,
        (tokens[:, :-1], tokens[:, 1:]),
        lambda output, targets: F.cross_entropy(output.logits.flatten(0, 1), targets.flatten()),
    )
    shoal.clip_grad_norm_(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if step % 5 == 0 and mesh.rank == 0:
        print(f"step {step}  loss {losses['loss']:.4f}")
