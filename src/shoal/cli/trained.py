"""shoal eval, generate, predict and export: the commands that use a trained run."""

import json
import logging
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import torch
from tyro.conf import Positional, UseAppendAction

from shoal.checkpoint import SavedWeights
from shoal.children import SHOAL
from shoal.cli.arguments import parse
from shoal.cli.failures import print_result
from shoal.devices import HALVES, keep_freed_memory, share_threads
from shoal.distributed import Layout, Place
from shoal.errors import ShoalError, _require_at_least
from shoal.launch import Failure, launch
from shoal.recipes import open_run, recipe_of, saved_recipe
from shoal.training import (
    Exporting,
    PrecisionName,
    Recipe,
    RunFolder,
    Sampling,
    evaluate,
    full_path,
    require_layout,
    samples_of,
    split_samples,
)
from shoal.writing import writing

log = logging.getLogger("shoal")

_DTYPES = {**HALVES, "fp32": torch.float32, "fp64": torch.float64}


@dataclass(frozen=True)
class _OfARun:
    run: Positional[str]
    """The run folder, for its latest or --keep-best checkpoint; or any checkpoint's folder."""
    recipe: str | None = field(default=None, kw_only=True)
    """FILE.py:CLASS to run, for a recipe's file that has moved or that you never trained with."""

    def kind(self, *command: str) -> type[Recipe[Any]]:
        return recipe_of(self.run, self.recipe, ["shoal", *command])


@dataclass(frozen=True)
class Eval(_OfARun):
    """Print the validation metrics of a run's model, as one JSON object."""

    data: tuple[str, ...] = ()
    """What to evaluate on, whole. By default, the run's validation data."""
    device: str = "auto"
    precision: PrecisionName | None = None
    """By default, the run's."""
    micro_batch: int | None = None
    """The most samples in one forward pass. By default, the run's."""
    layout: str | None = None
    """How to split a model that is too large for one process."""
    encoding: str | None = None
    """Of text files without a byte-order mark. By default UTF-8, or for its own data the run's."""


def eval_command(arguments: list[str]) -> Failure | None:
    options, place = parse(Eval, arguments, "eval"), Place.from_environment()
    kind = options.kind("eval", *arguments)
    if options.layout and place is None and (layout := Layout.parse(options.layout)).size() > 1:
        require_layout(saved_recipe(options.run, kind), layout)
        return launch([*SHOAL, "eval", *arguments], layout.size())
    keep_freed_memory()
    share_threads(place.local_size if place else 1)
    given = {name: vars(options)[name] for name in ("precision", "micro_batch", "encoding")}
    changes = {name: value for name, value in given.items() if value is not None}
    if options.data:
        changes["encoding"] = options.encoding
    recipe, model, mesh = open_run(options.run, options.device, options.layout, kind, **changes)
    paths = options.data or recipe.config.val_data
    if recipe.config._scores_first and not paths:
        raise ShoalError(
            f"{options.run} has trained on all of its data, which its metrics score at step 0; "
            "give --data that it has not seen."
        )
    samples = samples_of(recipe, paths) if paths else split_samples(recipe)[1]
    scores, _ = evaluate(recipe, model, samples, mesh)
    if mesh.rank == 0:
        recipe.review_data(model, samples)
        print_result(json.dumps(scores))
    return None


@dataclass(frozen=True)
class Generate(_OfARun):
    """Print a prompt, continued or with each [MASK] filled in, by a run's model."""

    prompt: str = ""
    """The text to continue. By default, the start of a document."""
    chat: bool = field(default=False, kw_only=True)
    """Put the prompt to the model as a user's message, and print its answer."""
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
    share_threads(1)
    kind = options.kind("generate", *arguments)
    recipe, model, _ = open_run(options.run, options.device, kind=kind)
    picking = options.max_tokens, options.temperature, options.top_k, options.seed
    sampling = Sampling(*picking, options.chat)
    print_result(recipe.generate_text(model, options.prompt, sampling))


@dataclass(frozen=True)
class Predict(_OfARun):
    """Write a run's prediction for each row of some files, in order."""

    data: tuple[str, ...]
    """The files to score. They need no labels."""
    out: str
    """The file to write, in the format of its ending, such as .csv, .csv.gz, .parquet or .npz."""
    keep: UseAppendAction[tuple[tuple[str, ...], ...]] = ()
    """Columns to copy into it, such as ids."""
    encoding: str | None = None
    """Of text files without a byte-order mark, such as cp1252 or gbk. By default UTF-8."""
    device: str = "auto"


def predict_command(arguments: list[str]) -> None:
    options = parse(Predict, arguments, "predict")
    out = Path(full_path(options.out))
    if not options.data:
        raise ShoalError("shoal predict has no files to read; name them after --data.")
    inputs = [file for file in map(Path, options.data) if file.exists()]
    if out.is_dir() or (out.is_file() and any(map(out.samefile, inputs))):
        raise ShoalError(f"--out {options.out} is a folder or an input; name a new file.")
    keep_freed_memory()
    share_threads(1)
    kind = options.kind("predict", *arguments)
    recipe, model, _ = open_run(options.run, options.device, kind=kind, encoding=options.encoding)
    with writing(options.out, out.parent):
        recipe.predict_rows(model, options.data, out, [*chain(*options.keep)])
    log.info(f"Wrote {options.out}")


@dataclass(frozen=True)
class Export(_OfARun):
    """Write a run's model as a Hugging Face folder, or as Parquet and safetensors."""

    out: str
    """The folder to write."""
    dtype: Literal["bf16", "fp16", "fp32", "fp64"] | None = None
    """Of a language model's weights. By default fp32 for gpt, and for lm the source's."""
    adapter: bool = False
    """Write only a LoRA run's adapters, for peft. By default they are merged into the model."""
    since: str | None = None
    """Write only what a click model has changed since this export, which may be a delta too."""


def export_command(arguments: list[str]) -> None:
    options = parse(Export, arguments, "export")
    if not options.out:
        raise ShoalError("--out is empty; name a folder for the model.")
    share_threads(1)
    recipe = saved_recipe(options.run, options.kind("export", *arguments))
    if options.since is not None and not recipe.exports_deltas:
        raise ShoalError("--since is for runs of ctr; leave it out.")
    since = None if options.since is None else Path(full_path(options.since))
    weights = SavedWeights(RunFolder.named(options.run).model_checkpoint())
    with writing(options.out, folder := Path(options.out).expanduser()):
        how = Exporting(_DTYPES.get(options.dtype or ""), options.adapter, since)
        advice = recipe.export_model(weights, folder, how)
    log.info(f"Wrote {options.out}; {advice}")
