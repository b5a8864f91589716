"""Workload A on fsdp=2, tp=2 and pp=2: memory, and the step against the same split by hand.

Both sides start from the same weights, and their first gradient norms must agree. DTensors cannot
use Shoal's compiled kernels, so the tp comparison turns those off on both sides.
"""

import argparse
import os
import statistics
import sys
import tempfile

import by_hand
import numpy as np
import torch
from harness import describe_machine, speedup, turns_together
from workloads import COMMON, WORKLOADS

import shoal
from shoal.cli.train import specify_command
from shoal.devices.host import keep_freed_memory, share_threads
from shoal.distributed import local
from shoal.distributed.rendezvous import Place
from shoal.launch.processes import launch
from shoal.training.model import built_model, placed_model
from shoal.training.trainer import Trainer


def state_bytes(trainer: Trainer) -> int:
    """Of the parameters, gradients and optimizer state, counting each storage once and whole."""
    sizes = {}

    def look() -> None:
        parameters = list(trainer.model.parameters())
        state = (value for fields in trainer.optimizer.state.values() for value in fields.values())
        for tensor in (*parameters, *(p.grad for p in parameters if p.grad is not None), *state):
            storage = local(tensor).untyped_storage()
            sizes[storage.data_ptr()] = storage.nbytes()

    trainer.step(1)
    trainer.step(2, look)
    return sum(sizes.values())


def on_each_rank(axis: str, arguments: list[str], rounds: int, alone: int) -> None:
    keep_freed_memory()
    share_threads(2)
    spec = specify_command([*arguments, "--layout", f"{axis}=2"], Place.from_environment())
    recipe, mesh = spec.recipe, shoal.init(f"{axis}=2", device="cpu", dtensor_rules=False)
    memory = int(shoal.all_reduce(torch.tensor(state_bytes(Trainer(spec, mesh))), "max"))
    model, copy = placed_model(recipe, mesh, initialise=True), built_model(recipe)
    copy.load_state_dict(shoal.full_state_dict(model), assign=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    tokens, targets = spec.training.batch(np.arange(spec.config.batch))[0].values()
    mine = [each.chunk(mesh.data_size)[mesh.data_rank] for each in (tokens, targets)]

    def ours() -> float:
        shoal.forward_backward(model, (mine, mine[1]), recipe.loss, count=recipe.counts)
        norm = shoal.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(norm)

    theirs = getattr(by_hand, axis)(copy)
    torch.testing.assert_close(ours(), theirs(tokens, targets), rtol=1e-3, atol=0)
    seconds = turns_together({"ours": ours, "theirs": lambda: theirs(tokens, targets)}, rounds, 2)
    if mesh.rank == 0:
        times = " | ".join(f"{1000 * statistics.median(each):.0f}" for each in seconds.values())
        ratio = speedup(*seconds.values())
        print(f"| `{axis}=2` | {memory / 2**20:.0f} ({memory / alone:.2f}×) | {times} | {ratio} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--axes", nargs="+", default=["fsdp", "tp", "pp"])
    parser.add_argument("--alone", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        arguments = [*COMMON.split(), *WORKLOADS["A"].split(), "--out", folder]
        if "RANK" in os.environ:
            return on_each_rank(options.axes[0], arguments, options.rounds, options.alone)
        alone = state_bytes(Trainer(specify_command(arguments, None), shoal.init(device="cpu")))
    print(f"{describe_machine('torch')}; one process holds {alone / 2**20:.0f} MiB")
    print("| Layout | State (MiB) | Shoal (ms) | By hand (ms) | Speed-up |\n|---|---|---|---|---|")
    sys.stdout.flush()
    for axis in options.axes:
        command = [*sys.argv, "--axes", axis, "--alone", str(alone)]
        if failure := launch(command, 2, {"SHOAL_KERNELS": "0"} if axis == "tp" else {}):
            sys.exit(failure.message)


if __name__ == "__main__":
    main()
