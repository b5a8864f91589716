"""Evaluates a trained run, scores rows with it, and exports it."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch

from shoal.checkpoint import SavedWeights
from shoal.data import file_digest
from shoal.devices import HALVES, keep_freed_memory, share_threads
from shoal.distributed import Layout, Place
from shoal.errors import ShoalError, _require_at_least
from shoal.jobs.opening import Opened, opened
from shoal.launch import IN_CALLER, Failure, Job, give_result, has_caller, launch
from shoal.recipes import (
    find_recipe,
    find_rewards,
    is_published,
    recipe_for_model,
    recipe_of,
    require_trusted,
    saved_recipe,
)
from shoal.recipes.language import LanguageRecipe
from shoal.training import (
    Exporting,
    PrecisionName,
    Recipe,
    RunFolder,
    checked,
    evaluate,
    full_path,
    require_layout,
    samples_of,
    saved_config,
    split_samples,
)
from shoal.usage import Positional, Repeated
from shoal.writing import writing

log = logging.getLogger("shoal")

_DTYPES = {**HALVES, "fp32": torch.float32, "fp64": torch.float64}


@dataclass(frozen=True)
class _OfARun:
    run: Positional[str]
    """The run folder, for its latest or --keep-best checkpoint; or any checkpoint's folder."""
    recipe: str | None = field(default=None, kw_only=True)
    """The recipe's code, if its file has moved or you have never trained with it."""

    @classmethod
    def of(cls, job: Job) -> Self:
        method = "evaluate" if job.command == "eval" else job.command
        return cls(**checked(cls, job.options | {"run": job.subject}, f"run.{method}"))

    def kind(self, job: Job) -> type[Recipe[Any]]:
        return recipe_of(self.run, self.recipe, job.typed)


@dataclass(frozen=True, kw_only=True)
class OfAModel(_OfARun):
    """The options of the commands that also take a published model, on any layout."""

    run: Positional[str]
    """A run folder or a checkpoint's folder; or a language model's folder or name on the hub."""
    reward: tuple[str, ...] = ()
    """Reward functions that score a language model's answers."""
    prompt_field: str | None = None
    """The field of a record that holds its prompt."""
    device: str = "auto"
    """auto, cpu, cuda or npu."""
    precision: PrecisionName | None = None
    """The precision to compute in. By default the run's, or for a published model bf16 on an
    accelerator that has it, and else fp32."""
    layout: str | None = None
    """The parallelism, such as dp=2 or tp=2, to share the work or to split a model that is too
    large for one process. By default, one process."""
    encoding: str | None = None
    """The encoding of text files that have no byte-order mark, such as cp1252 or gbk. By default
    UTF-8, or for its own data the run's."""

    def kind(self, job: Job) -> type[Recipe[Any]]:
        if is_published(self.run) and self.recipe is None:
            return recipe_for_model(self.run)
        return find_recipe(self.recipe or "") if is_published(self.run) else super().kind(job)

    def needs_launch(self, kind: type[Recipe[Any]]) -> bool:
        """Return whether the layout's processes have yet to start, and refuse one that cannot."""
        if Place.from_environment() or (layout := Layout.parse(self.layout or "dp=1")).size() == 1:
            return False
        require_layout(saved_recipe(self.run, kind, batch=layout.size()), layout)
        return True

    def launch(self, job: Job) -> Failure | None:
        return launch(job.arguments(), Layout.parse(self.layout or "").size())

    def open(self, kind: type[Recipe[Any]], **changes: Any) -> Opened:
        keep_freed_memory()
        share_threads(place.local_size if (place := Place.from_environment()) else 1)
        changes |= {"precision": self.precision} if self.precision else {}
        changes |= {"half_weights": False} if self.precision in ("fp32", "fp64") else {}
        return opened(self.run, self.device, self.layout, kind, **changes)

    def identity(self, recipe: Any) -> object:
        """Return what differs if the weights do."""
        if is_published(self.run):
            return [recipe.origin.model_digest, recipe.origin.adapter_digest]
        return file_digest(RunFolder.named(self.run).model_checkpoint() / "manifest.json")


@dataclass(frozen=True)
class Eval(OfAModel):
    """Print the validation metrics of a run's model, as one JSON object."""

    data: tuple[str, ...] = ()
    """The data to evaluate on, all of it. By default, the run's validation data."""
    micro_batch: int | None = None
    """The batch size of one forward pass. By default, the run's."""
    max_tokens: int | None = None
    """The maximum length of an answer that --reward scores, in tokens. By default, the run's
    --grpo.max-tokens."""
    completion_field: str | None = None
    """With --prompt-field, the field of a record that holds the answer to take the loss on."""

    def of_language(self, kind: type[Recipe[Any]], job: Job) -> dict[str, Any]:
        """Return its changes to a language model's options."""
        fields = {name: vars(self)[name] for name in ("prompt_field", "completion_field")}
        if not issubclass(kind, LanguageRecipe):
            if self.reward or self.max_tokens or any(fields.values()):
                raise ShoalError("--reward, --max-tokens and fields are for runs of gpt and lm.")
            return {}
        _require_at_least(1, {"--max-tokens": self.max_tokens})
        saved: Any = (
            kind.config_type()
            if is_published(self.run)
            else saved_config(kind, RunFolder.named(self.run))
        )
        for name in () if self.reward else saved.reward:
            if not (has_caller() and name.startswith(IN_CALLER)):
                require_trusted(name, RunFolder.named(self.run), job.typed, "reward")
        find_rewards(reward := self.reward or saved.reward)
        grpo = replace(saved.grpo, max_tokens=self.max_tokens or saved.grpo.max_tokens)
        return {"reward": reward, "grpo": grpo, **(fields if any(fields.values()) else {})}


def check_run(job: Job) -> None:
    """Refuse a name that is neither a run with a checkpoint nor a published model."""
    if is_published(job.subject):
        recipe_for_model(job.subject)
    else:
        RunFolder.named(job.subject).latest_checkpoint()


def evaluate_run(job: Job) -> Failure | None:
    options = Eval.of(job)
    kind = options.kind(job)
    if is_published(options.run) and not options.data:
        raise ShoalError(f"{options.run} is a model and has no data of its own; give --data.")
    changes = options.of_language(kind, job)
    if options.needs_launch(kind):
        return options.launch(job)
    given = {name: vars(options)[name] for name in ("micro_batch", "encoding")}
    changes |= {name: value for name, value in given.items() if value is not None}
    if options.data:
        changes["encoding"] = options.encoding
    recipe, model, mesh = options.open(kind, **changes)
    paths = options.data or recipe.config.val_data
    if recipe.config._scores_first and not paths:
        raise ShoalError(
            f"{options.run} has trained on all of its data, which its metrics score at step 0; "
            "give --data that it has not seen."
        )
    samples = samples_of(recipe, paths) if paths else split_samples(recipe)[1]
    if options.reward and not paths and recipe.has_loss_on(samples):
        raise ShoalError("--reward needs the records to answer; give them as --data.")
    scores = evaluate(recipe, model, samples, mesh)[0] | recipe.task_scores(model, samples, paths)
    if mesh.rank == 0:
        recipe.review_data(model, samples)
        give_result(scores)
    return None


@dataclass(frozen=True)
class Predict(_OfARun):
    """Write a run's prediction for each row of some files, in order."""

    data: tuple[str, ...]
    """The files to score. They need no labels."""
    out: str
    """The file to write, in the format of its ending, such as .csv, .csv.gz, .parquet or .npz."""
    keep: Repeated[tuple[str, ...]] = ()
    """Columns of the input to copy into that file, such as ids."""
    top: int | None = None
    """For rec, how many items to write for each user. By default the run's --top."""
    encoding: str | None = None
    """The encoding of text files that have no byte-order mark, such as cp1252 or gbk. By default
    UTF-8."""
    device: str = "auto"
    """auto, cpu, cuda or npu."""


def predict(job: Job) -> None:
    options = Predict.of(job)
    out = Path(full_path(options.out))
    if not options.data:
        raise ShoalError("shoal predict has no files to read; name them after --data.")
    inputs = [file for file in map(Path, options.data) if file.exists()]
    if out.is_dir() or (out.is_file() and any(map(out.samefile, inputs))):
        raise ShoalError(f"--out {options.out} is a folder or an input; name a new file.")
    keep_freed_memory()
    share_threads(1)
    kind = options.kind(job)
    changes: dict[str, Any] = {"encoding": options.encoding}
    if options.top is not None:
        if not hasattr(kind.config_type, "top"):
            raise ShoalError("--top is for runs of rec; leave it out.")
        changes["top"] = options.top
    recipe, model, _ = opened(options.run, options.device, None, kind, **changes)
    with writing(options.out, out.parent):
        recipe.predict_rows(model, options.data, out, list(options.keep))
    if not has_caller():
        log.info(f"Wrote {options.out}")


@dataclass(frozen=True)
class Export(_OfARun):
    """Write a run's model as a Hugging Face folder, or as Parquet and safetensors."""

    out: str
    """The folder to write, or with --embeddings the file."""
    dtype: Literal["bf16", "fp16", "fp32", "fp64"] | None = None
    """The dtype of a language model's weights. By default fp32 for gpt, and for lm the source's."""
    adapter: bool = False
    """Write only a LoRA run's adapters, for peft. By default they are merged into the model."""
    since: str | None = None
    """Write only what a ctr or rec model has changed since this export, which may be a delta."""
    embeddings: str | None = None
    """Write only this column's ids and vectors, to the file --out, such as items.parquet."""


def export(job: Job) -> None:
    options = Export.of(job)
    if not options.out:
        raise ShoalError("--out is empty; name a folder for the model.")
    share_threads(1)
    if options.embeddings is not None:
        return _export_embeddings(options, options.kind(job))
    recipe = saved_recipe(options.run, options.kind(job))
    if options.since is not None and not recipe.exports_deltas:
        raise ShoalError("--since is for runs of ctr and rec; leave it out.")
    since = None if options.since is None else Path(full_path(options.since))
    weights = SavedWeights(RunFolder.named(options.run).model_checkpoint())
    with writing(options.out, folder := Path(options.out).expanduser()):
        how = Exporting(_DTYPES.get(options.dtype or ""), options.adapter, since)
        advice = recipe.export_model(weights, folder, how)
    log.info(f"Wrote {options.out}; {advice}")


def _export_embeddings(options: Export, kind: type[Recipe[Any]]) -> None:
    out = Path(full_path(options.out))
    if options.since is not None or options.adapter or options.dtype or out.is_dir():
        raise ShoalError("--embeddings takes only --out, with a file such as items.parquet.")
    recipe, model, _ = opened(options.run, "cpu", None, kind)
    if any(out == Path(path) for path in recipe.config.data):
        raise ShoalError(f"--out {options.out} is the run's own data; name a new file.")
    with writing(options.out, out.parent):
        advice = recipe.export_embeddings(model, str(options.embeddings), out)
    log.info(f"Wrote {options.out}; {advice}")
