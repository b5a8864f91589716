"""shoal eval, generate, predict and export: the commands that use a trained run."""

from functools import partial

from shoal.cli.arguments import given_options
from shoal.jobs import Eval, Export, Generate, Predict, perform
from shoal.launch import Failure, Job


def _command(name: str, kind: type, arguments: list[str]) -> Failure | None:
    given = given_options(kind, arguments, name)
    return perform(Job(name, given.pop("run"), given, ["shoal", name, *arguments]))


eval_command = partial(_command, "eval", Eval)
generate_command = partial(_command, "generate", Generate)
predict_command = partial(_command, "predict", Predict)
export_command = partial(_command, "export", Export)
