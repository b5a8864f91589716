"""The one model of cost: two shallow traces, taken on to the whole depth and all the passes."""

import copy
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from shoal.data import Indices
from shoal.distributed import DATA_AXES, Layout
from shoal.errors import ShoalError
from shoal.parallel import Recompute
from shoal.planning.blocks import Blocks, NoChain
from shoal.planning.hardware import Hardware
from shoal.planning.meter import Counts
from shoal.planning.sizes import Stage, stages_of
from shoal.planning.trace import trace
from shoal.planning.twin import Twin
from shoal.training import (
    Recipe,
    RunSpec,
    built_model,
    require_fit,
    sample_lengths,
    short_name,
    split_of,
)

# For each schedule: its idle time, and the passes in flight, as multiples of 1f1b's.
_SCHEDULES = {"1f1b": (1, 1), "interleaved": (0.5, 1.5)}
_OPERATORS_OF_A_SCHEDULE = 100  # For each pass. A trace has no pipeline, and does not see them.
_KINDS = ("matmuls", "memory", "host", "exposed", "hidden")


class Choice(NamedTuple):
    layout: Layout
    micro_batch: int
    recompute: Recompute | None


@dataclass(frozen=True)
class Estimate:
    choice: Choice
    memory: dict[str, float]
    """The bytes of the fullest process at its peak, by what they hold."""
    seconds: dict[str, float]
    """A step's, by what they go to."""
    sent: float
    """The bytes that leave a process in a step."""
    fits: bool
    host: float = 0.0
    """The bytes of host memory that the fullest process pins for --offload."""

    @property
    def peak(self) -> float:
        return sum(self.memory.values())

    @property
    def step_seconds(self) -> float:
        return sum(self.seconds.values())


class Estimator:
    def __init__(self, spec: RunSpec, hardware: Hardware) -> None:
        spec = spec.for_device(hardware.has_bf16)
        self.spec, self.hardware, self.model = (
            spec,
            hardware,
            built_model(spec.recipe, on_meta=True),
        )
        self._listed = split_of(spec.recipe, self.model, Layout()).blocks
        self.blocks = Blocks(self.model, self._listed, thins=True)
        self._counts: dict[tuple[Choice, int], Counts] = {}
        self._checking = cache(self._recipe)  # A recipe remembers what its checks have found.
        self._twin: Twin | None = None
        self.operators = 0
        """How many it has traced, which is what planning costs."""

    def share(self, layout: Layout) -> int:
        return -(-self.spec.config.batch // layout.size(*DATA_AXES))

    def _recipe(self, **changes: Any) -> Recipe[Any]:
        recipe = copy.copy(self.spec.recipe)
        recipe.config = replace(recipe.config, **changes)
        return recipe

    def with_options(self, **changes: Any) -> "Estimator":
        """Return one for the same run with other options, or refuse those."""
        return Estimator(replace(self.spec, recipe=self._recipe(**changes)), self.hardware)

    def takes(self, layout: Layout, recompute: Recompute | None = None) -> bool:
        try:
            require_fit(self._checking(recompute=recompute), self.model, layout)
        except ShoalError:
            return False
        return True

    @cached_property
    def _samples(self) -> tuple[Indices, Indices]:
        indices, lengths = sample_lengths(self.spec)
        return indices, np.ones_like(indices) if lengths is None else lengths

    def _fullest(self, count: int) -> tuple[Indices, float]:
        """Return the pass of `count` samples that has the most tokens, and a usual one's share."""
        indices, lengths = (np.resize(x, (max(1, len(x) // count), count)) for x in self._samples)
        tokens = lengths.sum(1)
        return indices[tokens.argmax()], float(tokens.mean() / tokens.max())

    def counts(self, choice: Choice, passes: int) -> Counts:
        """Trace a step of one or two micro-batches through all blocks, on a layout without `pp`."""
        if (choice, passes) not in self._counts:
            try:
                self._counts[choice, passes] = defaultdict(float, self._traced(choice, passes))
            except ShoalError:
                raise
            except Exception as error:  # A user's model may need its values in any way.
                name = short_name(self.spec.recipe.recipe_name)
                raise ShoalError(
                    f"a step of {name} cannot be traced without its "
                    f"values ({' '.join(repr(error).split()):.200}); give a --layout by hand."
                ) from error
        return self._counts[choice, passes]

    def _traced(self, choice: Choice, passes: int) -> Counts:
        try:
            return self._at_full_depth(choice, passes)
        except (NoChain, AttributeError):  # The model needs what was left out.
            self.blocks = Blocks(self.model, self._listed, thins=False)
            return self._at_full_depth(choice, passes)

    def _trace(self, choice: Choice, passes: int, kept: set[str]) -> tuple[Counts, int]:
        (layout, micro_batch, recompute), config = choice, self.spec.config
        recipe = self._recipe(
            batch=passes * micro_batch * layout.size(*DATA_AXES),
            layout=str(layout),
            micro_batch=micro_batch,
            recompute=recompute,
            compile=False,
            precision="bf16" if config.precision == "fp16" else config.precision,
            **({"offload": ()} if self.hardware.threads and config.offload else {}),
        )
        spec = replace(self.spec, recipe=recipe, layout=layout)
        samples = np.tile(self._fullest(micro_batch)[0], passes)
        return trace(spec, self.hardware, self.blocks, kept, samples)

    def use_second_core(self) -> None:
        def trace_few(request: list[Any]) -> Any:
            layout, micro_batch, recompute, passes = request
            choice = Choice(Layout.parse(layout), micro_batch, recompute)
            counts, operators = self._trace(choice, passes, self.blocks.few)
            return [*counts.items()], operators

        self._twin = Twin(trace_few) if self.blocks.more else None

    def _at_full_depth(self, choice: Choice, passes: int) -> Counts:
        blocks, twin = self.blocks, self._twin if self.blocks.more else None
        self._twin = None  # After an error, its answer would be taken for the next one's.
        if twin:
            twin.start([str(choice.layout), *choice[1:], passes])
        more, operators = self._trace(choice, passes, blocks.few | blocks.more)
        self.operators += operators
        if not blocks.more:
            return more
        if theirs := twin and twin.result():
            few, operators, self._twin = {tuple(k): n for k, n in theirs[0]}, theirs[1], twin
        else:
            few, operators = self._trace(choice, passes, blocks.few)
        self.operators += operators
        left_out = sum(size for name, size in blocks.sizes.items() if name not in blocks.few)
        times = left_out / sum(blocks.sizes[name] for name in blocks.more)
        added = {key: max(0, count - few.get(key, 0)) for key, count in more.items()}
        # A peak also grows by what is fetched ahead, but further blocks add only what they leave.
        held = [added.get(("bytes", name), 0) for name in ("resident", "kept", "after")]
        left = max(held[0] + held[1], held[2])
        added |= {key: min(size, left) for key, size in added.items() if key[0] == "peak"}
        whole = {key: count + (times - 1) * added[key] for key, count in more.items()}
        # The traces' own figure has what is kept outside the blocks too.
        depth = times * sum(blocks.sizes.values()) / left_out
        return whole | {("bytes", "kept"): depth * added.get(("bytes", "kept"), 0)}

    def period(self, counts: Counts, name: str) -> np.ndarray[Any, Any]:
        """Return a period's seconds of work, and those that traffic adds."""
        matmuls, memory, host, exposed, hidden = (counts[name, kind] for kind in _KINDS)
        if self.hardware.threads:
            return np.array([matmuls + memory + host, exposed + hidden])
        work = max(matmuls + memory, host)
        return np.array([work, max(exposed, hidden - work)])

    def estimate(self, choice: Choice) -> Estimate:
        layout, recipe = choice.layout, self.spec.recipe
        passes = -(-self.share(layout) // choice.micro_batch)
        choice = choice._replace(micro_batch=-(-self.share(layout) // passes))
        traced, inner = 2 if passes * layout.pp > 1 else 1, replace(layout, pp=1)
        counts = self.counts(choice._replace(layout=inner), traced)
        stages = stages_of(recipe, self.model, layout)
        whole = stages_of(recipe, self.model, inner)[0] if layout.pp > 1 else stages[0]
        shares = [sum(each.parts().values()) / sum(whole.parts().values()) for each in stages]
        idle, flying = _SCHEDULES[recipe.config.pipeline_schedule or "1f1b"]

        peaks = [
            _peak(counts, stage, share, min(passes, flying * (layout.pp - n)), n == layout.pp - 1)
            for n, (stage, share) in enumerate(zip(stages, shares, strict=True))
        ]
        offloads = "optimizer" in recipe.config.offload and not self.hardware.threads
        memory = stages[peaks.index(max(peaks))].parts(offloads)
        memory["activations and buffers"] = max(0, max(peaks) - sum(memory.values()))

        usual = self._fullest(choice.micro_batch)[1]
        one, last, head, before, update = (
            self.period(counts, name)
            for name in ("pass 1", f"pass {traced}", "head", "before", "update")
        )
        handed = 2 * counts["bytes", "handed"] * (layout.pp > 1)
        link = self.hardware.link_seconds("send", handed, [0, inner.size()]) if handed else 0.0
        link += _OPERATORS_OF_A_SCHEDULE * self.hardware.operator_seconds * (layout.pp > 1)
        each = [(one - head) * stage.blocks + [0, link] for stage in stages]
        each[-1] += head
        slowest = max(each, key=sum)
        work, waiting = usual * passes * (slowest + before / traced) + max(shares) * (
            last - one + update
        )
        seconds = {"work": work, "traffic": max(0, waiting)}
        seconds["idle"] = usual * idle * (sum(map(sum, each)) - sum(slowest))
        sent = (passes - traced) * counts["pass 1", "sent"]
        sent += sum(n for (name, kind), n in counts.items() if kind == "sent" and name != "head")
        sent = sent * max(shares) + passes * handed
        host = max(
            stage.state * offloads
            + counts["pass 1", "pinned"] * stage.blocks * min(passes, flying * (layout.pp - n))
            for n, stage in enumerate(stages)
        )
        return Estimate(
            choice, memory, seconds, sent, sum(memory.values()) <= self.hardware.room, host
        )


def _peak(counts: Counts, stage: Stage, share: float, flying: float, is_last: bool) -> float:
    """Return a stage's peak: its `share` of what stays, and the activations in flight."""
    resident, kept = counts["bytes", "resident"], counts["bytes", "kept"]
    # What passes between stages is held as it came and as it was sent, and so is its gradient.
    own = kept * stage.blocks + (2 * counts["bytes", "handed"] if stage.blocks < 1 else 0)
    added = dict.fromkeys(("forward", "top", *["head"] * is_last), own * flying - kept)
    added |= {"before": 0, "bottom": own * (flying - 1), "update": 0}
    return max(counts["peak", phase] + more for phase, more in added.items()) - resident * (
        1 - share
    )
