"""The report's charts, for one run or for several."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from shoal.report.charts import (
    Line,
    card,
    duration,
    figure,
    heat_map,
    key,
    line_chart,
    shares_bar,
    table,
)
from shoal.report.history import Points
from shoal.report.run import Run

_PHASES = ("compute", "communication", "data", "checkpoint")
_OF_ANSWERS = {
    "reward": "Reward",
    "reward_std": "Reward's spread within a group",
    "answer_tokens": "Tokens in an answer",
    "cut_off": "Share of answers cut off",
    "entropy": "Entropy",
}
_DIAGONAL = Line("", [(0, 0), (1, 1)], -1)


def _lines(runs: Sequence[Run], points: Callable[[Run], Points], dots: bool = False) -> list[Line]:
    several = len(runs) > 1
    return [Line(run.name * several, points(run), place, dots) for place, run in enumerate(runs)]


def _metric(runs: Sequence[Run], name: str, scale: float = 1) -> list[Line]:
    def points(run: Run) -> Points:
        return [(step, scale * np.sum(value)) for step, value in run.history.means(name)]

    return _lines(runs, points, dots=name.startswith("val_"))


def _speed(run: Run) -> Points:
    return [(step, run.facts.per_step / taken) for step, taken in run.history.means("step_seconds")]


def _share_of_peak(run: Run) -> Points:
    taken = dict(run.history.means("step_seconds"))
    least = run.history.means("peak_seconds")
    return [
        (step, 100 * seconds / taken[step]) for step, seconds in least if seconds and step in taken
    ]


def _phases(runs: Sequence[Run]) -> str:
    bars = []
    for run in runs:
        others = [run.history.total(f"{phase}_seconds") for phase in _PHASES[1:]]
        if total := run.history.total("step_seconds") + others[-1]:
            shares = [part / total for part in (total - sum(others), *others)]
            listed = ", ".join(f"{p} {s:.1%}" for p, s in zip(_PHASES, shares, strict=True))
            each = f"{duration(total / run.history.step)} a step; {listed}"
            bars.append(shares_bar(f"{run.name}: {each}" if runs[1:] else each, shares))
    return "".join(bars) and "".join(bars) + key([(p, n) for n, p in enumerate(_PHASES)])


def _against_cost(runs: Sequence[Run]) -> Iterator[tuple[str, str, str]]:
    """Chart by cost, since runs with other batches or speeds cannot be compared by steps."""
    is_held_out = all(len(run.history.evaluations) > 2 for run in runs)
    name, title = ("val_loss", "Validation loss") if is_held_out else ("loss", "Loss")

    def by_samples(run: Run) -> Points:
        return [(step * run.facts.per_step, loss) for step, loss in run.history.means(name)]

    def by_time(run: Run) -> Points:
        points = run.history.means(name)
        seconds = run.history.seconds_until([step for step, _ in points])
        return [(taken, loss) for taken, (_, loss) in zip(seconds, points, strict=True)]

    if len(units := {run.facts.unit for run in runs}) == 1:
        lines, (unit,) = _lines(runs, by_samples, is_held_out), units
        yield f"{title} by {unit}", line_chart(lines, unit, log=True), ""
    lines = _lines(runs, by_time, is_held_out)
    yield f"{title} by time", line_chart(lines, "seconds", log=True), "Of training steps alone."


def _charts(runs: Sequence[Run]) -> Iterator[tuple[str, str, str]]:
    """Return each one's title, picture and note.

    The picture is empty if the runs have no such figures.
    """
    width = max(run.history.width for run in runs)
    losses, note = _metric(runs, "loss"), f"Means over {width:,} steps." * (width > 1)
    if not runs[1:]:
        held_out = _metric(runs, "val_loss")[0]._replace(label="validation", colour=1)
        losses = [losses[0]._replace(label="training"), held_out]
    yield "Loss", line_chart(losses, log=True), note
    yield from _against_cost(runs) if runs[1:] else ()
    names = (name for run in runs for line in run.history.evaluations[-1:] for name in line)
    # One run's only evaluation is in the table above.
    drawn = runs[1:] or runs[0].history.evaluations[1:]
    for name in dict.fromkeys(name for name in names if drawn and name.startswith("val_")):
        title = f"Validation: {name.removeprefix('val_').replace('_', ' ')}"
        yield title, line_chart(_metric(runs, name), log=True), ""
    for name, title in _OF_ANSWERS.items():
        yield title, line_chart(_metric(runs, name)), ""
    yield "Gradient norm", line_chart(_metric(runs, "grad_norm"), log=True), "Before clipping."
    yield "Learning rate", line_chart(_metric(runs, "lr"), from_zero=True), ""
    units = " or ".join(dict.fromkeys(run.facts.unit for run in runs))
    yield f"Throughput, {units} a second", line_chart(_lines(runs, _speed), from_zero=True), ""
    note = "The step's matmuls, against the best matmul measured on the same devices."
    yield "Share of peak, %", line_chart(_lines(runs, _share_of_peak), from_zero=True), note
    yield "Where a step's time goes", _phases(runs), "On rank 0. Communication includes waiting."
    note = "Those with under a tenth of an even share of a step's tokens, over all layers."
    yield "Idle experts, %", line_chart(_metric(runs, "idle_experts", 100), from_zero=True), note
    note = "1 if a layer's experts get even shares, and 0 if one gets all. The mean over layers."
    yield "Routing entropy", line_chart(_metric(runs, "routing_entropy")), note
    if any(np.any(run.history.total("dropped_tokens")) for run in runs):
        yield "Dropped tokens", line_chart(_metric(runs, "dropped_tokens")), "Over all layers."
    yield "Table rows", line_chart(_metric(runs, "table_rows"), from_zero=True), ""
    yield "Table memory, MiB", line_chart(_metric(runs, "table_bytes", 2**-20), from_zero=True), ""
    for name in dict.fromkeys(name for run in runs for name in run.facts.figures):
        if name.partition("_")[0] == "roc":
            yield from _label_charts(runs, name.removeprefix("roc"))


def _label_charts(runs: Sequence[Run], suffix: str) -> Iterator[tuple[str, str, str]]:
    label = suffix.replace("_", ": ", 1)
    curves = _lines(runs, lambda run: run.facts.figures.get(f"roc{suffix}", []))
    note = "The share of clicks above each threshold, on the validation rows."
    yield f"ROC curve{label}", line_chart([_DIAGONAL, *curves], "share of other rows"), note
    bins = _lines(runs, lambda run: run.facts.figures.get(f"calibration{suffix}", []), dots=True)
    note = "The real click rate, in groups of equal size. A calibrated model is on the line."
    yield f"Calibration{label}", line_chart([_DIAGONAL, *bins], "predicted rate"), note


def _expert_load(run: Run, suffix: str) -> Iterator[str]:
    if spans := run.history.means("tokens_per_expert"):
        loads = np.stack([load for _, load in spans], -1)
        shades = np.log2((loads / loads.mean(1, keepdims=True).clip(1e-9)).clip(1e-9)) / 2
        maps = "".join(heat_map(f"layer {number}", layer) for number, layer in enumerate(shades))
        note = (
            f"A row for each of {loads.shape[1]} experts; steps 1 to {run.history.step:,} run from "
            "left to right. White is an even share, red four times that, and blue a quarter."
        )
        yield card(f"Expert load by layer{suffix}", f'<div class="maps">{maps}</div>', note, True)


def _fields(run: Run, suffix: str) -> Iterator[str]:
    for number, pair in enumerate(run.facts.figures.get("fields", []), 1):
        title, (truth, guess) = f"Prediction beside truth, sample {number}{suffix}", np.array(pair)
        if truth.ndim == 1:
            places = np.linspace(0, 1, len(truth))
            ours, real = (list(zip(places, values, strict=True)) for values in (guess, truth))
            yield card(title, line_chart([Line("prediction", ours), Line("truth", real, -1)], "x"))
            continue
        low, high = truth.min(), truth.max()
        half, worst = (high - low) / 2 or 1, np.abs(guess - truth).max()
        pictures = {"truth": (truth - low) / half - 1, "prediction": (guess - low) / half - 1}
        pictures["error"] = (guess - truth) / (worst or 1)
        maps = "".join(heat_map(name, values, square=True) for name, values in pictures.items())
        note = f"From blue at {figure(low)} to red at {figure(high)}; errors to ±{figure(worst)}."
        yield card(title, f'<div class="trio">{maps}</div>', note)


def _errors(run: Run, suffix: str) -> Iterator[str]:
    if (confusions := run.facts.figures.get("confusions")) and (labels := confusions["labels"]):
        counts = zip(labels, confusions["counts"], strict=True)
        rows = ([label, *(f"{count:,}" for count in row)] for label, row in counts)
        note = "A row for each true label, and a column for each that the model gave."
        yield card(f"Confusions{suffix}", table(["", *labels], rows), note)
    if mistakes := run.facts.figures.get("mistakes"):
        listed = f'<div class="prose">{table(["text", "truth", "the model"], mistakes)}</div>'
        note = "The validation examples that it was most surely wrong about."
        yield card(f"Worst mistakes{suffix}", listed, note, True)


def _answers(run: Run, suffix: str) -> Iterator[str]:
    if answers := run.facts.figures.get("answers"):
        listed = f'<div class="prose">{table(["prompt", "answer", "reward"], answers)}</div>'
        yield card(f"Answers{suffix}", listed, "The first of the latest evaluation.", True)


def sections(runs: Sequence[Run]) -> Iterator[str]:
    yield from (card(*chart) for chart in _charts(runs) if chart[1])
    for draw in (_answers, _fields, _expert_load, _errors):
        for run in runs:
            yield from draw(run, f": {run.name}" if runs[1:] else "")
