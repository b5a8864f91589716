"""A step of LoRA on an open MoE model, against transformers with peft.

Both sides train adapters of rank 8 on attention, on the same chats in the same order, with clipping
and fused AdamW. Each of the peer's settings is tried alone, and the fastest takes turns with Shoal,
in its precision. Only Shoal's time includes making the batch.
"""

import argparse
import statistics
import tempfile
from functools import partial
from itertools import product

import torch
from harness import describe_machine, speedup, take_turns
from lora_peers import Peer, batches_of, peft_step
from workloads import shoal_step

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
WORKLOAD = (
    "lm --device cpu --prompt-field question --completion-field answer --batch 4 --lora.rank 8"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", required=True, help="GSM8K's training set, as JSON Lines")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--experts", action="store_true", help="adapt them too; needs 20 GiB")
    options, peaks = parser.parse_args(), dict[str, int]()
    # Where the processor has no bf16 of its own, torch's is many times slower than fp32.
    dtypes = [torch.float32, torch.bfloat16][: 1 + torch.cpu._is_avx512_bf16_supported()]
    print(describe_machine("torch", "transformers", "peft", "numba"))
    with tempfile.TemporaryDirectory() as folder:
        arguments = [*WORKLOAD.split(), "--init-from", options.model, "--data", options.chats]
        arguments += ["--out", f"{folder}/run"]
        arguments += ["--lora.targets", "attention"] * (not options.experts)
        adapters = partial(Peer, 8, options.experts)
        batches = batches_of(arguments, 1 + options.rounds)
        tokens = [sum(len(x) for x, _ in chats) for chats in batches[1:]]
        peers = {
            f"peft, {experts}, {dtype}": partial(
                peft_step, options.model, batches, adapters(experts, dtype=dtype)
            )
            for experts, dtype in product(("grouped_mm", "eager"), dtypes)
        }
        alone = {name: take_turns({name: peer}, 1, 1, 1)[name][0] for name, peer in peers.items()}
        for name, seconds in alone.items():
            print(f"Alone, {name}: {tokens[0] / seconds:.0f} tokens a second", flush=True)
        best = min(alone, key=alone.__getitem__)
        arguments += ["--precision", "bf16"] * best.endswith("bfloat16")
        contenders = {"Shoal": partial(shoal_step, arguments), best: peers[best]}
        if options.experts:  # The two would not fit at once, so each turn is a new process.
            turns = {name: list[float]() for name in contenders}
            tokens = tokens[:1] * options.rounds
            for _, name in product(range(options.rounds), contenders):
                turns[name] += take_turns({name: contenders[name]}, 1, 1, 1, peaks)[name]
        else:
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
