"""A step of LoRA in transformers with peft, on Shoal's batches."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from shoal.cli.train import specify_command
from shoal.data import training_order
from shoal.ops import IGNORED

Sample = tuple[torch.Tensor, torch.Tensor]  # Its tokens, and the target that follows each.


class Peer(NamedTuple):
    rank: int
    adapts_experts: bool
    experts: str = "grouped_mm"
    attention: str = "sdpa"
    packed: bool = True
    """Whether the samples lie end to end. Otherwise they are padded to the longest."""
    dtype: torch.dtype = torch.bfloat16
    device: str = "cpu"


def batches_of(arguments: list[str], steps: int) -> list[list[Sample]]:
    spec = specify_command(arguments, None)
    order, _ = training_order(spec.training, 0, steps * spec.config.batch, spec.config.seed)
    batches = []
    for row in order.reshape(steps, -1):
        inputs, _ = spec.training.batch(row)
        lengths = inputs.get("lengths", [None] * len(row))
        samples = zip(inputs["tokens"], inputs["targets"], lengths, strict=True)
        batches.append([(x[:n], y[:n]) for x, y, n in samples])
    return batches


def peft_step(source: str, batches: list[list[Sample]], peer: Peer) -> Callable[[], object]:
    """It computes logits only where there are targets."""
    import peft
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    ways = {"experts_implementation": peer.experts, "attn_implementation": peer.attention}
    base = AutoModelForCausalLM.from_pretrained(source, dtype=peer.dtype, **ways).to(peer.device)
    adapters = peft.LoraConfig(
        r=peer.rank,
        lora_alpha=2 * peer.rank,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"] * peer.adapts_experts,
    )
    model = peft.get_peft_model(base, adapters)
    learning = [p for p in model.train().parameters() if p.requires_grad]
    optimizer, each = torch.optim.AdamW(learning, lr=2e-4, fused=True), iter(batches)

    def step() -> float:
        tokens, targets = zip(*next(each), strict=True)
        positions = [torch.arange(len(x)) for x in tokens]
        if peer.packed:
            rows = [torch.cat(part)[None] for part in (tokens, positions, targets)]
        else:  # Padding comes last, where causal attention hides it without a mask.
            rows = [pad_sequence(tokens, True), torch.arange(max(map(len, tokens)))[None]]
            rows.append(pad_sequence(targets, True, IGNORED))
        rows.append((rows[2].flatten() != IGNORED).nonzero()[:, 0])
        tokens, positions, targets, scored = (x.to(peer.device) for x in rows)
        optimizer.zero_grad()
        hidden = base.model(tokens, position_ids=positions, use_cache=False).last_hidden_state
        logits = base.lm_head(hidden.flatten(0, 1)[scored]).float()
        if hasattr(base.config, "logits_scaling"):  # Granite's last step.
            logits = logits / base.config.logits_scaling
        loss = torch.nn.functional.cross_entropy(logits, targets.flatten()[scored])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(learning, 1.0)
        optimizer.step()
        return loss.item()

    return step
