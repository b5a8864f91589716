"""What the commands and the Python calls both do, given options that have been parsed."""

from collections.abc import Callable

from shoal.jobs.generating import Generate, generate
from shoal.jobs.options import config_of, resolved_config
from shoal.jobs.planning import PlanOptions, plan
from shoal.jobs.trained import Eval, Export, Predict, check_run, evaluate_run, export, predict
from shoal.jobs.training import train_run
from shoal.launch import Failure, Job

__all__: list[str] = []


_JOBS: dict[str, Callable[[Job], Failure | None]] = {
    "train": train_run,
    "plan": plan,
    "open": check_run,
    "eval": evaluate_run,
    "generate": generate,
    "predict": predict,
    "export": export,
}


def perform(job: Job) -> Failure | None:
    """Do the job in this process, or in the workers that it starts."""
    return _JOBS[job.command](job)
