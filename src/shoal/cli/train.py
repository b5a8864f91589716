"""shoal train."""

from typing import Any

from shoal.cli.arguments import given_options
from shoal.distributed import Place
from shoal.errors import ShoalError
from shoal.jobs import config_of, perform, resolved_config
from shoal.launch import Failure, Job
from shoal.recipes import find_recipe
from shoal.training import Recipe, RunSpec, TrainConfig, specify_run
from shoal.usage import options_of


def recipe_job(arguments: list[str], command: str, also: type | None = None) -> Job:
    """Parse `shoal COMMAND RECIPE OPTIONS`, which has the recipe's options and those of `also`."""
    if arguments[:1] in (["-h"], ["--help"]):
        arguments = ["gpt", "--help"]
    if not arguments or arguments[0].startswith("-"):
        raise ShoalError(
            f"shoal {command} needs a recipe before its options; try shoal {command} gpt."
        )
    name, *words = arguments
    kind, others = find_recipe(name), {option.key for option in options_of(also)} if also else ()

    def defaults(given: dict[str, Any]) -> TrainConfig:
        return resolved_config(kind, {k: v for k, v in given.items() if k not in others})

    given = given_options(kind.config_type, words, f"{command} {name}", defaults, also)
    return Job(command, name, given, ["shoal", command, *arguments])


def parse_recipe(arguments: list[str], command: str) -> tuple[type[Recipe[Any]], TrainConfig]:
    return config_of(recipe_job(arguments, command))


def specify_command(arguments: list[str], place: Place | None) -> RunSpec:
    """Return the run that `shoal train ARGUMENTS` describes."""
    return specify_run(*parse_recipe(arguments, "train"), place)


def train_command(arguments: list[str]) -> Failure | None:
    return perform(recipe_job(arguments, "train"))
