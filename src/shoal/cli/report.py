"""shoal report."""

import logging
from dataclasses import dataclass
from pathlib import Path

from shoal.cli.arguments import parse
from shoal.errors import ShoalError
from shoal.report import Run, is_page, page
from shoal.usage import Positional
from shoal.writing import opened_for_user, require_ours, writing

log = logging.getLogger("shoal")


@dataclass(frozen=True)
class Report:
    """Draw a run, or compare several, in one HTML file."""

    runs: Positional[tuple[str, ...]]
    """The run folders."""
    out: str | None = None
    """The file to write. By default report.html in the run folder, or comparison.html for several
    runs."""
    recipe: str | None = None
    """It is accepted, as by the other commands, and ignored: a report runs no code."""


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
    is_stream = out.is_fifo() or out.is_char_device() or out == Path("/dev/stdout")
    if out.suffix.lower() not in (".html", ".htm") and not is_stream:
        raise ShoalError(f"--out {out} does not end in .html; name the page to write.")
    with writing(out, out.parent):
        if not options.out:
            require_ours([out], [out] if is_page(out) else [])
        with opened_for_user(out) as file:
            file.write(page(runs).encode(errors="replace"))
    if not is_stream:
        log.info(f"Wrote {out}")
