"""shoal plan."""

import json
import math
import sys
from dataclasses import dataclass, replace
from typing import Any

from shoal.cli.arguments import parse, taken_out
from shoal.cli.auto import CHOSEN
from shoal.cli.failures import print_result
from shoal.cli.train import parse_recipe
from shoal.devices import select_device
from shoal.distributed import Layout
from shoal.errors import ShoalError, _require_at_least
from shoal.planning import (
    MOST_GPUS,
    USABLE,
    Estimator,
    Hardware,
    Search,
    as_json,
    describe_plan,
    describe_shortage,
    hardware_at_hand,
    hardware_named,
)
from shoal.training import TrainConfig, specify_run


@dataclass(frozen=True)
class PlanOptions:
    """Estimate which layouts fit, and how fast they are: shoal plan RECIPE [options of train]."""

    gpus: int | None = None
    """How many GPUs, or processes for --card cpu. By default those of this machine."""
    card: str | None = None
    """h100, h200, b200, a100, a100-40gb, l40s, rtx4090 or cpu. By default this machine's."""
    memory: float | None = None
    """The GiB that tensors may take on each. By default 90% of the GPU's."""
    per_machine: int | None = None
    """The GPUs in one machine. By default 8."""
    json: bool = False
    """Print a list, best first."""

    def __post_init__(self) -> None:
        _require_at_least(1, {"--gpus": self.gpus, "--per-machine": self.per_machine})
        if self.memory is not None and not 0 < self.memory < math.inf:
            raise ShoalError(f"--memory is {self.memory}; give the GiB of one GPU, such as 80.")

    def gpus_for(self, config: TrainConfig) -> tuple[Hardware, int]:
        sizes = {"--gpus": self.gpus, "--nproc": config.nproc}
        sizes["--layout"] = Layout.parse(config.layout).size() if config.layout else None
        given = {name: size for name, size in sizes.items() if size}
        if len(set(given.values())) > 1:
            names = " and ".join(given)
            raise ShoalError(f"{names} give different numbers of processes; leave one out.")
        if (count := max(given.values(), default=0)) > MOST_GPUS:
            raise ShoalError(f"a plan is for at most {MOST_GPUS:,} GPUs; lower --gpus.")
        if self.card:
            hardware = hardware_named(self.card, count or 1)
        else:
            hardware = hardware_at_hand(select_device(config.device), count or 1)
            if hardware.threads and self.gpus:
                raise ShoalError("this machine has no GPU; name the kind, as in --card h100.")
        hardware = replace(hardware, per_machine=self.per_machine or hardware.per_machine)
        hardware = replace(hardware, gib=self.memory / USABLE) if self.memory else hardware
        return hardware, count or (1 if self.card else hardware.per_machine)


def plan_command(arguments: list[str]) -> None:
    own, arguments = taken_out(arguments, ("--gpus", "--card", "--memory", "--per-machine"))
    own += [word for word in arguments if word in ("--json", "-h", "--help")]
    options = parse(PlanOptions, own, "plan")
    arguments = [word for word in arguments if word not in ("--json", "--dry-run")]
    kind, config = parse_recipe(arguments, "plan")
    typed, arguments = taken_out(arguments, (*CHOSEN, "--nproc"))
    names = {word.split("=")[0].replace("_", "-") for word in typed}
    # What a preset or a file chose was for other hardware.
    if config._is_auto or "--layout" not in names:
        config = replace(config, layout=None)
    if options.gpus and "--nproc" not in names:
        config = replace(config, nproc=None)
    hardware, count = options.gpus_for(config)
    fixed: dict[str, Any] = {"layout": Layout.parse(config.layout)} if config.layout else {}
    fixed |= {"recompute": config.recompute} if "--recompute" in names else {}
    if "--micro-batch" in names and config.micro_batch:
        fixed["micro_batch"] = config.micro_batch
    spec = specify_run(kind, replace(config, nproc=None, dry_run=True), None, planned=True)
    search = Search(Estimator(spec, hardware), fixed)
    ranked = search.ranked(count)
    if not options.json:
        print_result("\n".join(describe_plan(search, count, ranked, arguments)))
        return
    print_result(json.dumps([as_json(each, spec.steps) for each in ranked], indent=1))
    if not (ranked and ranked[0].fits):
        print("\n".join(describe_shortage(search, count, arguments)), file=sys.stderr)
