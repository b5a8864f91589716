"""shoal report."""

import logging
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from shoal.cli._arguments import parse
from shoal.errors import ShoalError
from shoal.report import Run, page, replace_file

log = logging.getLogger("shoal")


@dataclass(frozen=True)
class Report:
    """Draw a run, or compare several, in one HTML file."""

    runs: Positional[tuple[str, ...]]
    """The run folders."""
    out: str | None = None
    """By default report.html in the run folder, or comparison.html for several runs."""


def report_command(arguments: list[str]) -> None:
    options = parse(Report, arguments, "report")
    if not (folders := [Path(name).expanduser() for name in options.runs]):
        raise ShoalError("shoal report has no run to draw; name one or more run folders.")
    runs = list(map(Run.read, folders))
    if len({run.name for run in runs}) < len(runs):
        for run, folder in zip(runs, folders, strict=True):
            run.name = str(folder)
    usual = Path("comparison.html") if runs[1:] else folders[0] / "report.html"
    out = Path(options.out).expanduser() if options.out else usual
    if out.suffix.lower() not in (".html", ".htm"):
        raise ShoalError(f"--out {out} does not end in .html; name the page to write.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        replace_file(out, page(runs))
    except OSError as error:
        raise ShoalError(f"cannot write {out}: {error.strerror}; give another --out.") from None
    log.info(f"Wrote {out}")
