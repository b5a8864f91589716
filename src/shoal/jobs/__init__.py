"""What the commands and the Python calls both do, given options that have been parsed."""

from collections.abc import Callable

from shoal.jobs.generating import Generate, generate
from shoal.jobs.opening import keep_models
from shoal.jobs.options import config_of, resolved_config
from shoal.jobs.planning import PlanOptions, plan
from shoal.jobs.trained import Eval, Export, Predict, check_run, evaluate_run, export, predict
from shoal.jobs.training import train_run
from shoal.launch import KEEP, Failure, Job, jobs_from_caller

__all__: list[str] = []


def _keep(_: Job) -> Failure | None:
    keep_models()
    return next(filter(None, map(perform, jobs_from_caller())), None)


_JOBS: dict[str, Callable[[Job], Failure | None]] = {
    "train": train_run,
    "plan": plan,
    "open": check_run,
    "eval": evaluate_run,
    "generate": generate,
    "predict": predict,
    "export": export,
    KEEP: _keep,
}


def perform(job: Job) -> Failure | None:
    """Do the job in this process, or in the workers that it starts."""
    return _JOBS[job.command](job)
