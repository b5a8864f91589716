"""shoal train."""

from typing import Any

from shoal.cli.arguments import given_options
from shoal.distributed import Place
from shoal.errors import ShoalError
from shoal.jobs import config_of, perform, resolved_config
from shoal.launch import Failure, Job
from shoal.recipes import find_recipe
from shoal.training import Recipe, RunSpec, TrainConfig, specify_run
from shoal.usage import options_of, summary_of

_RECIPES = """RECIPE is one of these. Each has its own options, and those of gpt are shown below.

  gpt            pretrain a Mixture of Experts or a dense GPT
  lm             fine-tune or pretrain a language model of transformers: SFT, LoRA, DPO, GRPO
  ernie          pretrain an encoder, or fine-tune one to classify texts or tag entities
  ctr            predict clicks from rows of ids and numbers
  rec            recommend each user's next item
  fno            learn a PDE's solutions with a Fourier neural operator
  FILE.py:CLASS  your own subclass of shoal.Recipe"""
_DEFAULTS = "The defaults shown follow the options beside --help, and any run that is in --out."


def recipe_job(
    arguments: list[str], command: str, also: type | None = None, purpose: str = ""
) -> Job:
    """Parse `shoal COMMAND RECIPE OPTIONS`, which has the recipe's options and those of `also`."""
    if wants_recipes := arguments[:1] in (["-h"], ["--help"]):
        arguments = ["gpt", "--help"]
    if not arguments or arguments[0].startswith("-"):
        raise ShoalError(
            f"shoal {command} needs a recipe before its options; try shoal {command} gpt."
        )
    name, *words = arguments
    kind, others = find_recipe(name), {option.key for option in options_of(also)} if also else ()

    def defaults(given: dict[str, Any]) -> TrainConfig:
        return resolved_config(kind, {k: v for k, v in given.items() if k not in others})

    purpose = summary_of(also) if also else purpose
    about = _RECIPES if wants_recipes else "" if purpose else summary_of(kind.config_type)
    summary = "\n\n".join([purpose, about, _DEFAULTS])
    call = f"{command} {'RECIPE' if wants_recipes else name}"
    given = given_options(kind.config_type, words, call, defaults, also, summary)
    return Job(command, name, given, ["shoal", command, *arguments])


def parse_recipe(arguments: list[str], command: str) -> tuple[type[Recipe[Any]], TrainConfig]:
    return config_of(recipe_job(arguments, command))


def specify_command(arguments: list[str], place: Place | None) -> RunSpec:
    """Return the run that `shoal train ARGUMENTS` describes."""
    return specify_run(*parse_recipe(arguments, "train"), place)


def train_command(arguments: list[str]) -> Failure | None:
    return perform(recipe_job(arguments, "train"))
