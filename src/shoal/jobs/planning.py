"""Estimates which layouts fit a run, and how fast they are."""

import gc
import json
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from shoal.devices import select_device, usable_cores
from shoal.distributed import Layout
from shoal.errors import ShoalError, _require_at_least
from shoal.jobs.options import config_of
from shoal.launch import Job, print_result
from shoal.training import TrainConfig, checked, dotted, specify_run
from shoal.usage import options_of

# Importing the planner's fake tensors and groups takes time that the other jobs should not pay.
if TYPE_CHECKING:
    from shoal.planning import Hardware

# A plan chooses these, so the command that it suggests leaves out the given ones.
_REPLACED = ("layout", "micro_batch", "recompute", "nproc", "dry_run")


@dataclass(frozen=True)
class PlanOptions:
    """Estimate which layouts fit in memory, and how fast they are on GPUs. Nothing is trained.

    It takes these options, and those of shoal train.
    """

    gpus: int | None = None
    """The number of GPUs, or of processes for --card cpu. By default this machine's, or 1 with
    --card."""
    card: str | None = None
    """The kind of GPU: h100, h200, b200, a100, a100-40gb, l40s or rtx4090; or cpu. By default this
    machine's."""
    memory: float | None = None
    """The GiB that tensors may take on each. By default 90% of the GPU's."""
    per_machine: int | None = None
    """The GPUs in one machine. By default 8."""
    json: bool = False
    """Print the layouts as JSON, best first."""

    def __post_init__(self) -> None:
        _require_at_least(1, {"--gpus": self.gpus, "--per-machine": self.per_machine})
        if self.memory is not None and not 0 < self.memory < math.inf:
            raise ShoalError(f"--memory is {self.memory}; give the GiB of one GPU, such as 80.")

    def gpus_for(self, config: TrainConfig) -> tuple["Hardware", int]:
        from shoal.planning import MOST_GPUS, USABLE, hardware_at_hand, hardware_named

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


def _words(given: dict[str, Any], kind: type) -> Iterator[str]:
    """Yield the options as one would type them."""
    known = {option.key: option for option in options_of(kind)}
    for key, value in dotted(given).items():
        if (option := known[key]).is_switch:
            yield option.flag if value else option.off_flag
        else:
            yield from (option.flag, *map(str, value if option.is_list else [value]))


def plan(job: Job) -> None:
    from shoal.planning import Estimator, Search, as_json, describe_plan, describe_shortage

    own = {option.key for option in options_of(PlanOptions)}
    options = PlanOptions(**{k: v for k, v in job.options.items() if k in own})
    given = {k: v for k, v in job.options.items() if k not in own}
    kind, config = config_of(replace(job, options=given))
    kept = {k: v for k, v in given.items() if k not in _REPLACED}
    arguments = [job.subject, *_words(checked(kind.config_type, kept, "plan"), kind.config_type)]
    # What a preset or a file chose was for other hardware.
    if config._is_auto or "layout" not in given:
        config = replace(config, layout=None)
    if options.gpus and "nproc" not in given:
        config = replace(config, nproc=None)
    hardware, count = options.gpus_for(config)
    fixed: dict[str, Any] = {"layout": Layout.parse(config.layout)} if config.layout else {}
    fixed |= {"recompute": config.recompute} if "recompute" in given else {}
    if "micro_batch" in given and config.micro_batch:
        fixed["micro_batch"] = config.micro_batch
    spec = specify_run(kind, replace(config, nproc=None, dry_run=True), None, planned=True)
    gc.freeze()  # The collector would look through the libraries again and again.
    estimator = Estimator(spec, hardware)
    if usable_cores() > 1:
        estimator.use_second_core()
    search = Search(estimator, fixed)
    ranked = search.ranked(count)
    if not options.json:
        print_result("\n".join(describe_plan(search, count, ranked, arguments)))
        return
    print_result(json.dumps([as_json(each, spec.steps, hardware) for each in ranked], indent=1))
    if not (ranked and ranked[0].fits):
        print("\n".join(describe_shortage(search, count, arguments)), file=sys.stderr)
