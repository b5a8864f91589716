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
from shoal.errors import ShoalError, _one_of, _require_at_least, _suggest
from shoal.parallel import Precision, Schedule
from shoal.training.optimizer import OptimConfig

PrecisionName = Literal["fp32", "bf16", "fp16", "fp64"]


@dataclass(frozen=True)
class TrainConfig:
    data: tuple[str, ...] = ()
    """The training data: files, folders, token stores, or a data set of the hub as hf://NAME:SPLIT.
    By default, the recipe's built-in data."""
    val_data: tuple[str, ...] = ()
    """The validation data. By default, a share of --data is held out."""
    val_share: float = 0.02
    """The share of --data to hold out for validation, up to --val-limit samples."""
    val_limit: int = 1024
    """The most samples to hold out."""
    val_split: Literal["auto", "random", "even", "before"] = field(default="auto", kw_only=True)
    """Which samples are held out. auto takes a log's latest, and else, like random, some from all
    over the data. even takes them at equal distances. before scores some at step 0, and then trains
    on all."""
    test_data: tuple[str, ...] = field(default=(), kw_only=True)
    """The test data, on which the run's model is evaluated once, at the end."""
    test_share: float = field(default=0.0, kw_only=True)
    """In place of --test-data, the share of --data to hold out for the test, up to --val-limit
    samples."""
    encoding: str | None = field(default=None, kw_only=True)
    """The encoding of text files that have no byte-order mark, such as cp1252 or gbk. By default
    UTF-8."""
    out: str | None = None
    """The output folder of the run. The same command again resumes from its latest checkpoint."""
    init_from: str | None = None
    """The pretrained model to fine-tune: another run, or a Hugging Face folder or hub name."""
    branch_from: str | None = field(default=None, kw_only=True)
    """Another run's checkpoint to go on from, with its optimizer state, under another schedule or
    mixture of data."""
    preset: str | None = None
    """A named set of defaults."""
    config: str | None = None
    """A TOML file with the same fields as these options. The command line wins over it."""
    layout: str | None = None
    """The parallelism over GPUs or processes, such as dp=2,ep=2, or auto. dp is data parallel
    (DDP), fsdp sharded (FSDP, ZeRO), ep expert parallel, tp tensor parallel, pp pipeline parallel
    and cp context parallel. By default, one process."""
    nproc: int | None = None
    """The number of GPUs or processes. Alone, it means --layout dp=N."""
    device: str = "auto"
    """auto, cpu, cuda or npu. shoal doctor shows which are usable."""
    precision: Literal["auto", PrecisionName] = "auto"
    """Mixed precision: bf16 and fp16 keep master weights in fp32. auto is bf16 on an accelerator
    that has it, and else fp32."""
    half_weights: bool | None = field(default=None, kw_only=True)
    """Whether to compute on half-precision copies of the weights, and keep activations so. By
    default, only for gpt, lm and ernie in bf16 on a GPU."""
    allow_ops: tuple[str, ...] = ()
    """Further operators to run in half precision, such as softmax."""
    deny_ops: tuple[str, ...] = ()
    """Operators to keep in fp32 under bf16 or fp16."""
    loss_scale: float = 65536.0
    """The initial loss scale of fp16. It halves at an overflow, and grows again."""
    steps: int | None = None
    """The number of training steps, in place of --epochs. More steps extend a run."""
    epochs: float | None = None
    """The number of epochs, which may be a fraction. It replaces a default of --steps, and if you
    give both, the shorter counts."""
    stop_at: int | None = None
    """Save and leave after this step, without changing the schedule."""
    batch: int = 16
    """The global batch size: the samples in a step, over all processes."""
    micro_batch: int | None = None
    """Sets gradient accumulation: a process takes its share of --batch in micro-batches of at most
    this many samples. It changes memory, and not the result. By default Shoal chooses one that
    fits."""
    recompute: Literal["blocks", "experts"] | None = None
    """Turns on activation checkpointing (gradient checkpointing), which saves memory: the backward
    pass computes these again. Alone, it means blocks. By default Shoal chooses it with
    --micro-batch."""
    sharding_stage: Literal[2, 3] | None = field(default=None, kw_only=True)
    """The ZeRO stage under fsdp. 2 keeps weights unsharded between the forward and the backward
    pass. By default 3, which frees them."""
    pipeline_schedule: Schedule | None = field(default=None, kw_only=True)
    """The order of the micro-batches under pp. By default 1f1b."""
    offload: tuple[Literal["optimizer", "activations"], ...] = field(default=(), kw_only=True)
    """CPU offload: keep either or both in host memory, to free a GPU's. It changes no result."""
    compile: bool = False
    """Run the model's blocks through torch.compile. It is for GPUs; CPU kernels are faster."""
    seed: int = 0
    """The random seed of the initial weights, the order of samples and all noise."""
    checkpoint_every: int = 250
    """Save a checkpoint every this many steps; 0 for only the one at the end."""
    keep_checkpoints: int = 3
    """How many of the latest checkpoints to keep; 0 for all."""
    keep_every: int = field(default=0, kw_only=True)
    """Also save and keep a checkpoint at each multiple of this many steps."""
    keep_best: bool = field(default=False, kw_only=True)
    """Also save and keep the checkpoint with the best evaluation, which other commands then take.
    """
    patience: int | None = field(default=None, kw_only=True)
    """Turns on early stopping: end the run after this many evaluations in a row without a better
    one, and keep the best checkpoint."""
    eval_every: int | None = None
    """Evaluate every this many steps; 0 for only at the start and the end. By default 250, or a
    quarter of a short run."""
    track: tuple[Literal["wandb", "mlflow"], ...] = field(default=(), kw_only=True)
    """Also log the options and the metrics to Weights & Biases, or to MLflow. TensorBoard's events
    are always written."""
    timeout: float = 600.0
    """The seconds within which a stalled process or server is named."""
    max_restarts: int = 0
    """How often to go on from the last checkpoint after a process or server dies or stalls."""
    time_limit: float | None = None
    """Save and leave after the step that passes this many seconds since the command began."""
    dry_run: bool = False
    """Print the run's size, length and memory for each process, and do not train."""
    profile: bool = False
    """Write a profiler's trace of three steps for each rank, to profile/ in the run folder."""
    optim: OptimConfig = field(default_factory=OptimConfig)

    # The options that --help shows first. It puts a recipe's own before them, up to ten in all.
    COMMON: ClassVar[tuple[str, ...]] = (
        *("data", "out", "steps", "batch", "optim.lr", "layout", "epochs", "val_data"),
        *("micro_batch", "precision"),
    )
    # The headings of the rest. A subclass's add to these.
    SECTIONS: ClassVar[dict[str, tuple[str, ...]]] = {
        "Data": ("data", "encoding"),
        "The run and its length": (
            *("out", "init_from", "branch_from", "preset", "config", "steps", "epochs", "batch"),
            *("seed", "stop_at", "time_limit", "dry_run"),
        ),
        "Evaluation and logging": (
            *("val_data", "val_share", "val_limit", "val_split", "test_data", "test_share"),
            *("eval_every", "patience", "track", "profile"),
        ),
        "Checkpoints and faults": (
            *("checkpoint_every", "keep_checkpoints", "keep_every", "keep_best", "max_restarts"),
            "timeout",
        ),
        "Devices and parallelism": (
            "layout",
            "nproc",
            "device",
            "sharding_stage",
            "pipeline_schedule",
        ),
        "Memory, speed and precision": (
            *("micro_batch", "recompute", "offload", "compile", "precision", "half_weights"),
            *("allow_ops", "deny_ops", "loss_scale"),
        ),
    }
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

    def help_notes(self) -> dict[str, str]:
        """Return what --help adds to the texts of some options, such as the rule for a default."""
        presets = f"Give {_one_of(self.PRESETS)}." if self.PRESETS else "This recipe has none."
        return {"preset": presets}

    def settled_for_help(self) -> Self:
        """Return the config with the defaults that follow from other options filled in."""
        config = (
            replace(self, **self._usual_length()) if self.steps is self.epochs is None else self
        )
        if config.steps and not config.epochs:
            return replace(config, optim=self.optim.settled(config.steps))
        return config

    def _usual_length(self) -> dict[str, Any]:
        return self.USUAL_LENGTH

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

    def _heeded(self, table: dict[str, Any], typed: Mapping[str, Any], file: str) -> dict[str, Any]:
        """Return those of a config file's options that count. It may be a stranger's."""
        return table

    def _fixed(self) -> set[str]:
        """Return what such a run may not change."""
        return set(self.FIXED)

    def length(self, samples: int) -> int:
        """Return the number of steps, for this many samples in an epoch."""
        if self.steps is self.epochs is None:
            return replace(self, **self._usual_length()).length(samples)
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
