"""shoal plan."""

from shoal.cli.train import recipe_job
from shoal.jobs import PlanOptions, perform
from shoal.launch import Failure


def plan_command(arguments: list[str]) -> Failure | None:
    return perform(recipe_job(arguments, "plan", also=PlanOptions))
