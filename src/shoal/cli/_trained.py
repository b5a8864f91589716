"""shoal eval, generate, predict and export: the commands that use a trained run."""

import json
import logging
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from tyro.conf import Positional, UseAppendAction

from shoal.checkpoint import SavedWeights
from shoal.cli._arguments import parse
from shoal.devices import keep_freed_memory, share_threads
from shoal.distributed import Layout, Place
from shoal.errors import ShoalError, _require_at_least
from shoal.launch import Failure, launch
from shoal.recipes import open_run, saved_recipe
from shoal.training import (
    Precision,
    RunFolder,
    Sampling,
    evaluate,
    full_path,
    require_layout,
    samples_of,
    split_samples,
)

log = logging.getLogger("shoal")


@dataclass(frozen=True)
class Eval:
    """Print the validation metrics of a run's latest checkpoint, as one JSON object."""

    run: Positional[str]
    """The run folder."""
    data: tuple[str, ...] = ()
    """What to evaluate on, whole. By default, the run's validation data."""
    device: str = "auto"
    precision: Precision | None = None
    """By default, the run's."""
    micro_batch: int | None = None
    """The most samples in one forward pass. By default, the run's."""
    layout: str | None = None
    """How to split a model that is too large for one process."""


def eval_command(arguments: list[str]) -> Failure | None:
    options, place = parse(Eval, arguments, "eval"), Place.from_environment()
    if options.layout and place is None and (layout := Layout.parse(options.layout)).size() > 1:
        require_layout(saved_recipe(options.run), layout)
        return launch(["-P", "-m", "shoal", "eval", *arguments], layout.size())
    keep_freed_memory()
    share_threads(place.local_size if place else 1)
    recipe, model, mesh = open_run(
        options.run,
        options.device,
        options.layout,
        precision=options.precision,
        micro_batch=options.micro_batch,
    )
    paths = options.data or recipe.config.val_data
    scores, _ = evaluate(
        recipe, model, samples_of(recipe, paths) if paths else split_samples(recipe)[1], mesh
    )
    if mesh.rank == 0:
        print(json.dumps(scores))
    return None


@dataclass(frozen=True)
class Generate:
    """Print a prompt, continued or with each [MASK] filled in, by a run's latest checkpoint."""

    run: Positional[str]
    """The run folder."""
    prompt: str = ""
    """The text to continue. By default, the start of a document."""
    max_tokens: int = 200
    """The most tokens to add. The end of a document stops it sooner."""
    temperature: float = 0.8
    """0 always takes the likeliest token."""
    top_k: int = 50
    """Draw from this many of the likeliest tokens; 0 for all."""
    seed: int = 0
    device: str = "auto"

    def __post_init__(self) -> None:
        values = {"--max-tokens": self.max_tokens, "--temperature": self.temperature}
        _require_at_least(0, {**values, "--top-k": self.top_k})
        if self.prompt != self.prompt.encode(errors="replace").decode():
            raise ShoalError("--prompt is not UTF-8 text; check the terminal's encoding.")


def generate_command(arguments: list[str]) -> None:
    options = parse(Generate, arguments, "generate")
    recipe, model, _ = open_run(options.run, options.device)
    sampling = Sampling(options.max_tokens, options.temperature, options.top_k, options.seed)
    print(recipe._generate(model, options.prompt, sampling))


@dataclass(frozen=True)
class Predict:
    """Write a run's latest checkpoint's prediction for each row of some files, in order."""

    run: Positional[str]
    """The run folder."""
    data: tuple[str, ...]
    """The files to score. They need no labels."""
    out: str
    """The file to write."""
    keep: UseAppendAction[tuple[tuple[str, ...], ...]] = ()
    """Columns to copy into it, such as ids."""
    device: str = "auto"


def predict_command(arguments: list[str]) -> None:
    options = parse(Predict, arguments, "predict")
    out = Path(full_path(options.out))
    if not options.data:
        raise ShoalError("shoal predict has no files to read; name them after --data.")
    if out.is_dir() or out.resolve() in (Path(path).resolve() for path in options.data):
        raise ShoalError(f"--out {options.out} is a folder or an input; name a new file.")
    keep_freed_memory()
    recipe, model, _ = open_run(options.run, options.device)
    partial = out.with_name(f".{out.name}.partial")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        try:
            recipe._predict(model, options.data, partial, [*chain(*options.keep)])
            partial.replace(out)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ShoalError(f"cannot write {options.out}: {error.strerror}; choose another.") from None
    log.info(f"Wrote {options.out}")


@dataclass(frozen=True)
class Export:
    """Write a run's latest checkpoint as a Hugging Face folder, or as Parquet and safetensors."""

    run: Positional[str]
    """The run folder."""
    out: str
    """The folder to write."""


def export_command(arguments: list[str]) -> None:
    options = parse(Export, arguments, "export")
    if not options.out:
        raise ShoalError("--out is empty; name a folder for the model.")
    recipe, weights = (
        saved_recipe(options.run),
        SavedWeights(RunFolder(options.run).latest_checkpoint()),
    )
    try:
        advice = recipe._export(weights, Path(options.out).expanduser())
    except OSError as error:
        raise ShoalError(f"cannot write {options.out}: {error.strerror}; choose another.") from None
    log.info(f"Wrote {options.out}; {advice}")
