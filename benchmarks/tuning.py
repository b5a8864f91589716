"""A step of LoRA on an open MoE model, against transformers with peft.

Both sides train adapters of rank 8 on attention, on the same chats in the same order, with clipping
and fused AdamW. Each of the peer's settings is tried alone, and the fastest takes turns with Shoal,
in its precision. Only Shoal's time includes making the batch.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from harness import describe_machine, speedup, take_turns
from workloads import shoal_step

from shoal.cli._train import specify_command
from shoal.data import training_order
from shoal.ops import IGNORED

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
WORKLOAD = (
    "lm --device cpu --prompt-field question --completion-field answer --batch 4 --lora.rank 8 "
    "--lora.targets attention"
)
Chat = tuple[torch.Tensor, torch.Tensor]  # Its tokens, and the target that follows each.


def batches_of(arguments: list[str], steps: int) -> list[list[Chat]]:
    spec = specify_command(arguments, None)
    order, _ = training_order(spec.training, 0, steps * spec.config.batch, spec.config.seed)
    batches = [spec.training.batch(row)[0].values() for row in order.reshape(steps, -1)]
    return [
        [(x[:n], y[:n]) for x, y, n in zip(tokens, targets, lengths, strict=True)]
        for tokens, targets, lengths in batches
    ]


def peft_step(
    source: str, batches: list[list[Chat]], experts: str, dtype: torch.dtype
) -> Callable[[], object]:
    """Packed without padding, and with logits only where there are targets."""
    import peft
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    base = AutoModelForCausalLM.from_pretrained(source, dtype=dtype, experts_implementation=experts)
    adapted = ["q_proj", "k_proj", "v_proj", "o_proj"]
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules=adapted))
    learning = [p for p in model.train().parameters() if p.requires_grad]
    optimizer, each = torch.optim.AdamW(learning, lr=2e-4, fused=True), iter(batches)

    def step() -> float:
        chats = next(each)
        tokens, targets = (torch.cat(part) for part in zip(*chats, strict=True))
        positions = torch.cat([torch.arange(len(x)) for x, _ in chats])
        scored = (targets != IGNORED).nonzero()[:, 0]
        optimizer.zero_grad()
        logits = model(
            tokens[None], position_ids=positions[None], logits_to_keep=scored, use_cache=False
        ).logits
        loss = torch.nn.functional.cross_entropy(logits[0].float(), targets[scored])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(learning, 1.0)
        optimizer.step()
        return loss.item()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", required=True, help="GSM8K's training set, as JSON Lines")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=6)
    options, peaks = parser.parse_args(), dict[str, int]()
    # Where the processor has no bf16 of its own, torch's is many times slower than fp32.
    dtypes = [torch.float32, torch.bfloat16][: 1 + torch.cpu._is_avx512_bf16_supported()]
    print(describe_machine("torch", "transformers", "peft", "numba"))
    with tempfile.TemporaryDirectory() as folder:
        arguments = [*WORKLOAD.split(), "--init-from", options.model, "--data", options.chats]
        arguments += ["--out", f"{folder}/run"]
        batches = batches_of(arguments, 1 + options.rounds)
        tokens = [sum(len(x) for x, _ in chats) for chats in batches[1:]]
        peers = {
            f"peft, {experts}, {dtype}": partial(peft_step, options.model, batches, experts, dtype)
            for experts, dtype in product(("grouped_mm", "eager"), dtypes)
        }
        alone = {name: take_turns({name: peer}, 1, 1, 1)[name][0] for name, peer in peers.items()}
        for name, seconds in alone.items():
            print(f"Alone, {name}: {tokens[0] / seconds:.0f} tokens a second", flush=True)
        best = min(alone, key=alone.__getitem__)
        arguments += ["--precision", "bf16"] * best.endswith("bfloat16")
        contenders = {"Shoal": partial(shoal_step, arguments), best: peers[best]}
        turns = take_turns(contenders, options.rounds, 1, 1, peaks)
    print(f"A step has {statistics.mean(tokens):.0f} real tokens.")
    print("| Contender | Tokens a second | Peak (GiB) | Shoal's speed-up | Shoal's memory |")
    print("|---|---|---|---|---|")
    for name, times in turns.items():
        ratios = f"{speedup(turns['Shoal'], times)} | {peaks['Shoal'] / peaks[name]:.2f}×"
        figures = f"{sum(tokens) / sum(times):.0f} | {peaks[name] / 2**30:.1f}"
        print(f"| {name} | {figures} | {'|' if name == 'Shoal' else ratios} |")


if __name__ == "__main__":
    main()
