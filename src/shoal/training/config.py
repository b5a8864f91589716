"""The options that every recipe shares."""

import math
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from shoal.data import is_hub_name, is_on_hub, pinned_dataset
from shoal.devices import HALVES, Device, check_operators
from shoal.distributed import Layout
from shoal.errors import ShoalError, _require_at_least, _suggest
from shoal.parallel import Precision, Schedule
from shoal.training.optimizer import OptimConfig

PrecisionName = Literal["fp32", "bf16", "fp16", "fp64"]


@dataclass(frozen=True)
class TrainConfig:
    data: tuple[str, ...] = ()
    """Files, folders, token stores or hf://NAME:SPLIT to train on. By default, built-in data."""
    val_data: tuple[str, ...] = ()
    """What to evaluate on. By default, a held-out share of --data."""
    val_share: float = 0.02
    """The share of --data to hold out, up to --val-limit samples."""
    val_limit: int = 1024
    """The most samples to hold out."""
    val_split: Literal["auto", "random", "even", "before"] = field(default="auto", kw_only=True)
    """auto holds out the latest samples, or random ones; before scores some, then trains on all."""
    test_data: tuple[str, ...] = field(default=(), kw_only=True)
    """What to evaluate the run's model on once, at the end."""
    test_share: float = field(default=0.0, kw_only=True)
    """In place of that, the share of --data to hold out for it, up to --val-limit samples."""
    encoding: str | None = field(default=None, kw_only=True)
    """Of text files without a byte-order mark, such as cp1252 or gbk. By default UTF-8."""
    out: str | None = None
    """The run folder; by default runs/RECIPE. The same command again resumes it."""
    init_from: str | None = None
    """Another run or a Hugging Face model, whose architecture and weights this one starts from."""
    branch_from: str | None = field(default=None, kw_only=True)
    """Another run's checkpoint to go on from, under another schedule or mixture."""
    preset: str | None = None
    """A named set of defaults, for recipes that have them."""
    config: str | None = None
    """A TOML file with the same fields as these options. Options win."""
    layout: str | None = None
    """How to split the work over processes: auto, or such as dp=2,ep=2; also fsdp, tp, pp, cp."""
    nproc: int | None = None
    """The number of processes. Alone, it means --layout dp=N."""
    device: str = "auto"
    """auto, cpu, cuda or npu. shoal doctor shows what is usable."""
    precision: Literal["auto", PrecisionName] = "auto"
    """auto is bf16 on an accelerator that has it, and else fp32. Master weights stay in fp32."""
    half_weights: bool | None = field(default=None, kw_only=True)
    """Keep weights and activations in half precision. On for gpt, lm and ernie in bf16 on a GPU."""
    allow_ops: tuple[str, ...] = ()
    """Further operators to run in half precision, such as softmax."""
    deny_ops: tuple[str, ...] = ()
    """Operators to keep in fp32 under bf16 or fp16."""
    loss_scale: float = 65536.0
    """What fp16 first multiplies the loss by. It halves at an overflow, and grows again."""
    steps: int | None = None
    """The length of the run and of its schedule. More steps extend a run."""
    epochs: float | None = None
    """The length in passes over the data. With --steps too, the shorter one counts."""
    stop_at: int | None = None
    """Save and leave after this step."""
    batch: int = 16
    """Samples in a step, over all processes."""
    micro_batch: int | None = None
    """The most samples in one forward pass. By default Shoal chooses it and --recompute to fit."""
    recompute: Literal["blocks", "experts"] | None = None
    """Keep no activations of these, and compute them again in backward. Alone, it means blocks."""
    sharding_stage: Literal[2, 3] | None = field(default=None, kw_only=True)
    """Under fsdp, 2 keeps weights whole between forward and backward. By default 3 frees them."""
    pipeline_schedule: Schedule | None = field(default=None, kw_only=True)
    """Under pp, the order of the micro-batches. By default 1f1b."""
    offload: tuple[Literal["optimizer", "activations"], ...] = field(default=(), kw_only=True)
    """Keep either or both in host memory, to free a device's. It changes no result."""
    compile: bool = False
    """Run the model's blocks through torch.compile. It is for GPUs; CPU kernels are faster."""
    seed: int = 0
    """Sets the initial weights, the order of samples and all noise."""
    checkpoint_every: int = 250
    """Steps between checkpoints; 0 for only the one at the end."""
    keep_checkpoints: int = 3
    """How many of the latest checkpoints to keep; 0 for all."""
    keep_every: int = field(default=0, kw_only=True)
    """Also save and keep a checkpoint at each multiple of this many steps."""
    keep_best: bool = field(default=False, kw_only=True)
    """Also save and keep the one with the lowest val_loss, which other commands then take."""
    patience: int | None = field(default=None, kw_only=True)
    """Stop after this many evaluations in a row without a better one, and keep the best."""
    eval_every: int | None = None
    """Steps between evaluations; 0 for first and last only. By default 250, less in short runs."""
    track: tuple[Literal["wandb", "mlflow"], ...] = field(default=(), kw_only=True)
    """Also send the options and each line of metrics to Weights & Biases, or to MLflow."""
    timeout: float = 600.0
    """Seconds within which a stalled process or server is named."""
    max_restarts: int = 0
    """How often to go on from the last checkpoint after a process or server dies or stalls."""
    time_limit: float | None = None
    """Save and leave after the step that passes this many seconds since the command began."""
    dry_run: bool = False
    """Print the run's size, length and memory for each process, and do not train."""
    profile: bool = False
    """Write a trace of three steps for each rank, to profile/ in the run folder."""
    optim: OptimConfig = field(default_factory=OptimConfig)

    # For each preset, a table of options like a config file's.
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {}
    # The length of a run that is given neither.
    USUAL_LENGTH: ClassVar[dict[str, Any]] = {"steps": 1000}
    # What a stored run that is older than an option had in its place.
    EARLIER: ClassVar[dict[str, Any]] = {"half_weights": False, "val_split": "even"}
    # These describe one attempt, and a resumed run does not take them from its folder.
    PER_ATTEMPT: ClassVar[tuple[str, ...]] = (
        *("out", "config", "layout", "nproc", "device", "stop_at", "micro_batch", "recompute"),
        *("max_restarts", "time_limit", "dry_run", "profile", "compile"),
        *("sharding_stage", "pipeline_schedule", "offload"),
    )
    # A resumed run may change these too. The data is compared by content, so it may move.
    ADJUSTABLE: ClassVar[tuple[str, ...]] = (
        *("data", "val_data", "steps", "checkpoint_every", "keep_checkpoints", "eval_every"),
        *("epochs", "timeout", "keep_every", "keep_best", "test_data", "patience", "encoding"),
        "track",
    )
    # And a branch these.
    BRANCHING: ClassVar[tuple[str, ...]] = (
        *("branch_from", "data_weights", "optim.lr", "optim.schedule", "optim.warmup"),
        *("optim.final_ratio", "optim.decay_share", "optim.clip"),
    )
    # What --init-from takes from the other run as defaults, and what of that may not change.
    INHERITED: ClassVar[tuple[str, ...]] = ()
    FIXED: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        _require_at_least(
            1,
            {
                "--steps": self.steps,
                "--stop-at": self.stop_at,
                "--batch": self.batch,
                "--micro-batch": self.micro_batch,
                "--nproc": self.nproc,
                "--val-limit": self.val_limit,
                "--timeout": self.timeout,
                "--loss-scale": self.loss_scale,
            },
        )
        _require_at_least(
            0,
            {
                "--checkpoint-every": self.checkpoint_every,
                "--keep-checkpoints": self.keep_checkpoints,
                "--keep-every": self.keep_every,
                "--patience": self.patience,
                "--eval-every": self.eval_every,
                "--max-restarts": self.max_restarts,
                "--time-limit": self.time_limit,
            },
        )
        if self.epochs is not None and not 0 < self.epochs < 1e9:
            raise ShoalError(f"--epochs is {self.epochs}; use a number above 0.")
        if self.half_weights and self.precision not in ("auto", *HALVES):
            raise ShoalError(
                f"--half-weights has no meaning in {self.precision}; add --precision bf16 or fp16."
            )
        check_operators(self.allow_ops, self.deny_ops)
        if self.preset is not None and self.preset not in self.PRESETS:
            cure = _suggest(self.preset, self.PRESETS) if self.PRESETS else "this recipe has none."
            raise ShoalError(f"--preset {self.preset} is unknown; {cure}")
        if not 0 < self.val_share <= 0.5:
            raise ShoalError(f"--val-share is {self.val_share}; use a share above 0, up to 0.5.")
        if not 0 <= self.test_share <= 0.5 or (self.test_share and self.test_data):
            raise ShoalError("--test-share takes a share up to 0.5, and no --test-data beside it.")
        if self.val_split == "before" and (self.val_data or self.keeps_best):
            raise ShoalError(
                "--val-split before evaluates only before the first step, so it takes no "
                "--val-data, --keep-best or --patience; for those, give --val-split auto."
            )
        if abs(self.seed) >= 2**63:
            raise ShoalError(f"--seed is {self.seed}; use one that fits in 64 bits.")

    @property
    def _scores_first(self) -> bool:
        """Whether the run trains on its validation samples, and so scores them only at step 0."""
        return self.val_split == "before"

    @property
    def keeps_best(self) -> bool:
        return bool(self.keep_best or self.patience)

    @property
    def _is_auto(self) -> bool:
        return (self.layout or "").strip().lower() == "auto"

    def _as_source(self) -> Self:
        """Return these options as the defaults of a run that starts from this one's model."""
        return self

    def _suited_to(self, given: Mapping[str, Any]) -> Self:
        """Adjust these defaults to a new run's given options, named like "optim.lr"."""
        return self

    def _heeded(self, table: dict[str, Any], typed: Mapping[str, str], file: str) -> dict[str, Any]:
        """Return those of a config file's options that count. It may be a stranger's."""
        return table

    def _fixed(self) -> set[str]:
        """Return what such a run may not change."""
        return set(self.FIXED)

    def length(self, samples: int) -> int:
        """Return the number of steps, for this many samples in an epoch."""
        if self.steps is self.epochs is None:
            return replace(self, **self.USUAL_LENGTH).length(samples)
        by_epochs = self.epochs and math.ceil(round(self.epochs * samples / self.batch, 9))
        return int(min(steps for steps in (self.steps, by_epochs) if steps is not None)) or 1

    def autocast(self, device: Device) -> AbstractContextManager[None]:
        # Torch's cache would hold every block's rounded weights to the end of the forward pass.
        frees = self.recompute or self.offload or "fsdp" in (self.layout or "")
        return self._policy().autocast(device, caches=not frees)

    def _policy(self, rounds_weights: bool = False) -> Precision:
        """Return the precision policy.

        `rounds_weights` says that autocast would round the matmuls' weights anyway.
        """
        half, on_copies = HALVES.get(self.precision), bool(self.half_weights)
        gathers_half = half is not None and (on_copies or (rounds_weights and not self.deny_ops))
        return Precision(half, gathers_half, on_copies, self.allow_ops, self.deny_ops)

    def with_full_paths(self) -> Self:
        """Make the paths absolute, so that the run resumes from any working directory."""
        return replace(
            self,
            test_data=tuple(map(data_path, self.test_data)),
            branch_from=self.branch_from and full_path(self.branch_from),
            data=tuple(map(data_path, self.data)),
            val_data=tuple(map(data_path, self.val_data)),
            init_from=self.init_from and path_or_hub_name(self.init_from),
        )

    def arrangement(self, running: int | None) -> Layout:
        """Return the layout, given how many processes a launcher has started, if one has."""
        layout = Layout.parse(self.layout) if self.layout else Layout(dp=self.nproc or running or 1)
        needs = f"--layout {layout} needs {layout.size()} process(es)"
        if self.nproc not in (None, layout.size()):
            raise ShoalError(f"{needs}, but --nproc is {self.nproc}; leave --nproc out.")
        if running not in (None, layout.size()):
            raise ShoalError(f"{needs}, but the launcher started {running}; make them agree.")
        return layout


def path_or_hub_name(name: str) -> str:
    return name if is_hub_name(name) else full_path(name)


def data_path(path: str) -> str:
    """Return a path in full, or a data set on the hub with its commit."""
    return pinned_dataset(path) if is_on_hub(path) else full_path(path)


def full_path(path: str) -> str:
    if not path:
        raise ShoalError("an empty path was given; check the command's variables and quotes.")
    return os.path.abspath(os.path.expanduser(path))
