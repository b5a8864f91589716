"""The report as one HTML file, with no scripts and nothing to fetch."""

import math
from collections.abc import Sequence
from datetime import timedelta
from html import escape
from importlib.resources import files
from pathlib import Path
from statistics import median

from shoal.report.charts import card, figure, table
from shoal.report.history import scalars
from shoal.report.run import Run
from shoal.report.sections import sections

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_OPENING = (
    '<!doctype html><html lang="en"><meta charset="utf-8">'
    f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
)


def _summary(run: Run) -> dict[str, str]:
    history, options = run.history, run.options
    seconds = history.total("step_seconds")
    # The median, since the first step of each attempt also compiles.
    times = [taken for _, taken in history.means("step_seconds")]
    usual = median(times[1:] or times or [math.inf])
    latest = {"loss": history.means("loss")[-1][1]} if history.means("loss") else {}
    return {
        "run": run.name,
        "layout": f"{options.get('layout')}, {options.get('precision')}",
        "step": f"{history.step:,} of {int(options.get('steps', 0)):,}",
        "time": str(timedelta(seconds=round(seconds))),
        f"{run.facts.unit}/s": figure(round(run.facts.per_step / (usual or 1))),
        **{name: figure(value) for name, value in latest.items()},
    }


def _origins(runs: Sequence[Run]) -> str:
    rows = (
        [
            *(run.name, run.options.get("recipe", "").rpartition("/")[2], run.base, run.data),
            *("" if n is None else f"{n:,}" for n in (run.facts.parameters, run.facts.trained)),
        ]
        for run in runs
    )
    return table(["run", "recipe", "base", "data", "parameters", "trained parameters"], rows)


def _evaluations(runs: Sequence[Run]) -> str:
    """Set each run's evaluation at step 0 beside its best and its latest."""
    rows: list[dict[str, str]] = []
    for run in runs:
        lines, best = {line["step"]: line for line in run.history.evaluations}, run.facts.best_step
        latest = max(lines, default=0)
        for step in sorted({0, best or 0, latest} & lines.keys()):
            found = {k: v for k, v in lines[step].items() if k.startswith("val_")}
            if step == (best or latest):  # The test data is scored with the run's model.
                found |= {k: v for k, v in lines[latest].items() if not k.startswith("val_")}
            row = {
                "run": run.name,
                "evaluated at step": f"{step:,}" + ", the best" * (step == best),
            }
            rows.append(row | {k: figure(v) for k, v in scalars(found).items()})
    return _table_of(rows) if rows else ""


def _table_of(rows: Sequence[dict[str, str]]) -> str:
    columns = dict.fromkeys(name for row in rows for name in row)
    return table(columns, ([row.get(name, "") for name in columns] for row in rows))


def _options(runs: Sequence[Run]) -> str:
    names = dict.fromkeys(name for run in runs for name in run.options if name != "format-version")
    rows = [[name, *(run.options.get(name, "") for run in runs)] for name in names]
    if not runs[1:]:
        return f"<details><summary>Options</summary>{table(['option', 'value'], rows)}</details>"
    differing = (row for row in rows if len(set(row[1:])) > 1)
    return card("Options that differ", table(["option", *(r.name for r in runs)], differing))


def page(runs: Sequence[Run], refresh: int | None = None) -> str:
    """Return the report's HTML. A browser loads it again after `refresh` seconds."""
    title = escape(" · ".join(run.name for run in runs))
    overview = _origins(runs) + _table_of(list(map(_summary, runs))) + _evaluations(runs)
    style = files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    return (
        f'{_OPENING}<meta name="viewport" content="width=device-width, initial-scale=1">'
        + (f'<meta http-equiv="refresh" content="{refresh}">' if refresh else "")
        + f"<title>{title}</title><style>{style}</style><h1>{title}</h1>{overview}"
        f"<main>{''.join(sections(runs))}</main>{_options(runs)}</html>\n"
    )


def is_page(path: Path) -> bool:
    """Say whether the file is a report."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_OPENING)) == _OPENING.encode()
