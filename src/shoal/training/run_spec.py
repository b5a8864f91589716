"""Everything that can be checked and prepared before a run's processes meet."""

import copy
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from shoal.checkpoint import Damaged, Manifest
from shoal.data import Samples
from shoal.devices import Device, require_precision, select_device
from shoal.distributed import Layout, Place
from shoal.errors import ShoalError
from shoal.ops import compile_ahead
from shoal.training.config import TrainConfig, full_path, path_or_hub_name
from shoal.training.model import ModelSize, require_layout, with_precision
from shoal.training.options import differences, updated
from shoal.training.recipe import Recipe, short_name
from shoal.training.run_folder import RunFolder, read_options
from shoal.training.splits import split_samples


@dataclass(frozen=True)
class RunSpec:
    recipe: Recipe[Any]
    run: RunFolder
    layout: Layout
    device: Device
    training: Samples
    validation: Samples
    steps: int
    start: int
    """The step of the checkpoint to resume from, or 0. Its files have yet to be verified."""
    extends: bool
    asked: TrainConfig
    """The options before the device settled the precision."""
    size: ModelSize
    test: Samples | None = None
    branch: Path | None = None
    """That checkpoint, if it is another run's."""

    @property
    def config(self) -> TrainConfig:
        return self.recipe.config

    @property
    def last(self) -> int:
        """The step that this attempt ends with."""
        return min(self._patient_until, self.config.stop_at or self.steps)

    @cached_property
    def _patient_until(self) -> int:
        has_ended = self.start and not self.branch and self.is_out_of_patience(self.start)
        return self.start if has_ended else self.steps

    def is_out_of_patience(self, step: int) -> bool:
        """Return whether --patience had run out when the checkpoint of `step` was written."""
        with suppress(Damaged):  # The run then goes back to an earlier one.
            if patience := self.config.patience:
                extra = Manifest.read(self.run.checkpoint(step)).extra
                return bool(extra.get("since_best", 0) >= patience)
        return False

    def for_device(self, has_fast_bf16: bool) -> "RunSpec":
        """Return the run with the precision that another device would give it."""
        recipe, is_fast = copy.copy(self.recipe), has_fast_bf16 and not self.size.is_complex
        recipe.config = with_precision(recipe.config, self.asked, type(recipe), is_fast)
        return replace(self, recipe=recipe)

    def first_checkpoint(self) -> Path | None:
        """Return where the weights come from, unless the recipe supplies them."""
        if self.start:
            return self.branch or self.run.checkpoint(self.start)
        source = self.recipe.init_checkpoint
        return None if source is None or self.recipe.converts_checkpoint(source) else source

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return {"data": self.training.fingerprint(), "val_data": self.validation.fingerprint()}


def saved_config(kind: type[Recipe[Any]], run: RunFolder) -> TrainConfig:
    """Return the options of a run that has a checkpoint."""
    run.latest_checkpoint()
    recipe, table = read_options(run.config)
    if short_name(str(recipe)) != short_name(kind.recipe_name):
        raise ShoalError(
            f"{run.path} is a run of {recipe}, not of {kind.recipe_name}; name another."
        )
    config = kind.config_type()
    return _with_own_records(updated(config, config.EARLIER | table, run.config), run)


def _with_own_records(config: TrainConfig, run: RunFolder) -> TrainConfig:
    """Find the records that `shoal.train` copied into the run, also after the run has moved."""

    def found(path: str) -> str:
        own = re.search(r"/(records/[0-9a-f]{16})(\.\w+|)(.*)", path)
        is_here = own and (run.path / (own[1] + own[2])).exists()
        return full_path(str(run.path)) + own[0] if own and is_here else path

    moved: dict[str, Any] = {
        name: tuple(map(found, paths))
        for name in ("data", "val_data", "test_data", "join")
        if (paths := getattr(config, name, ()))
    }
    return replace(config, **moved)


def inherited_config(kind: type[Recipe[Any]], source: str) -> TrainConfig:
    """Return the defaults of a run that starts from `source`: another run, or a Hugging
    Face model.
    """
    if not (run := RunFolder.named(source)).config.exists():
        return kind.pretrained_config(path_or_hub_name(source))._as_source()
    saved, config = saved_config(kind, run)._as_source(), kind.config_type()
    return replace(config, out=source, **{name: getattr(saved, name) for name in config.INHERITED})


def specify_run(
    kind: type[Recipe[Any]], config: TrainConfig, place: Place | None, planned: bool = False,
    compiles: bool = False,
) -> RunSpec:  # fmt: skip
    """Check the options, the layout and the data, and fill the data cache. Changes no run.

    If it `compiles`, other cores start on the kernels meanwhile.
    """
    assert config.out is not None
    run, config = RunFolder(config.out), config.with_full_paths()
    layout = config.arrangement(place.size if place else None)
    # A dry run on a laptop may describe a cluster.
    name = "cpu" if config.dry_run else config.device
    device = select_device(name, place.local_size if place else layout.size())
    run.require_ours()
    if place is None and run.config.exists() and not config.dry_run:
        run.require_idle()

    start, assets, earlier, first = max(run.saved_steps(), default=0), None, None, None
    branch = None
    if start:
        saved = saved_config(kind, run)
        _require_same_run(saved, config := _as_saved(config, saved), run)
        assets, earlier = run.path, saved.steps
    elif config.branch_from:
        source = RunFolder.named(config.branch_from)
        saved = saved_config(kind, source)
        _require_branch(saved, config := _as_saved(config, saved))
        assets, branch = source.path, source.model_checkpoint()
        start = Manifest.read(branch).extra["step"]
    elif config.init_from:
        _require_same_model(inherited_config(kind, config.init_from), config)
        if (source := RunFolder.named(config.init_from)).config.exists():
            assets, first = source.path, source.model_checkpoint()
    settled = with_precision(config, config, kind, device._has_fast_bf16())
    require_precision(device, settled.precision)
    recipe = kind(replace(settled, layout=str(layout), nproc=layout.size()), assets)
    recipe.init_checkpoint, recipe.is_only_traced = first, planned
    recipe.check_options(Layout())
    if compiles and device.name == "cpu" and settled.precision in ("fp32", "bf16"):
        compile_ahead(recipe._slow_kernels(), rounds=settled.precision == "bf16")
    recipe.prepare()
    model = require_layout(recipe, layout)
    size = ModelSize.of(model, recipe.frozen_models(model))
    if size.is_complex:  # Torch has no complex numbers, and no FFT, in bf16.
        recipe.config = with_precision(recipe.config, config, kind, has_fast_bf16=False)
    training, validation, test = split_samples(recipe)
    steps = config.length(len(training))
    recipe.config = replace(recipe.config, steps=steps, optim=config.optim.settled(steps))
    extends = steps > (earlier or steps)
    spec = RunSpec(
        recipe,
        run,
        layout,
        device,
        training,
        validation,
        steps,
        start,
        extends,
        config,
        size,
        test,
        branch,
    )
    if branch and spec.last <= start:
        raise ShoalError(
            f"{branch} has done {start} steps; give the branch more --steps than that."
        )
    if start and not branch:
        _require_same_data(spec)
    if steps < (earlier or steps):
        raise ShoalError(
            f"{run.path} holds a run of {earlier} steps, which may only grow and not shrink to "
            f"{steps}; end it early with --stop-at, or start a new run with another --out."
        )
    return spec


def _as_saved(config: TrainConfig, saved: TrainConfig) -> TrainConfig:
    """Return it with the saved run's precision wherever it leaves that to the device."""
    precision = saved.precision if config.precision == "auto" else config.precision
    is_open = config.half_weights is None and precision == saved.precision
    half_weights = saved.half_weights if is_open else config.half_weights
    return replace(config, precision=precision, half_weights=half_weights)


def _require_same_run(saved: TrainConfig, config: TrainConfig, run: RunFolder) -> None:
    free = (*config.PER_ATTEMPT, *config.ADJUSTABLE)
    changes = [text for name, text in differences(saved, config).items() if name not in free]
    if changes:
        raise ShoalError(
            f"{run.path} holds a run whose {', and '.join(changes)}; go back to that to resume it, "
            "or start a new run with another --out."
        )


def _require_branch(saved: TrainConfig, config: TrainConfig) -> None:
    free = (*config.PER_ATTEMPT, *config.ADJUSTABLE, *config.BRANCHING)
    if changes := [text for name, text in differences(saved, config).items() if name not in free]:
        raise ShoalError(
            f"a branch changes only the schedule and the data, and {changes[0]}; leave that out, "
            "or start from the weights alone with --init-from."
        )


def _require_same_model(saved: TrainConfig, config: TrainConfig) -> None:
    for name, text in differences(saved, config).items():
        if name.split(".")[0] in (fixed := saved._fixed()) or name in fixed:
            raise ShoalError(
                f"--init-from {config.init_from} supplies the model, whose {text}; leave it out."
            )


def _require_same_data(spec: RunSpec) -> None:
    saved = spec.run.latest_manifest().extra["fingerprints"]
    for name, fingerprint in spec.fingerprints.items():
        if saved[name] != fingerprint:
            paths = " ".join(getattr(spec.config, name)) or "(built in)"
            raise ShoalError(
                f"--{name.replace('_', '-')} {paths} is not the data that {spec.run.path} was "
                "trained with, or an earlier release read it otherwise; restore it if it has "
                f"changed, or start a new run with --init-from {spec.run.path}."
            )
