"""Times Shoal and its peers on one GPU, and turns the figures into rows of gpu_check.py's table."""

import json
import statistics
import tempfile
import traceback
from collections.abc import Callable, Generator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from harness import Setup, speedup, take_turns
from stand_in import gpu_or_stand_in

SHOAL, WARMUP = "Shoal", 3
# The rounds, and the steps in each.
TURNS = {"cuda": (7, 3), "cpu": (1, 1)}


class Row(NamedTuple):
    check: str
    result: str
    target: str = ""
    met: bool | None = None
    """None where nothing is asked, and for a speed that a CPU gave."""


def steps_taken(device: str) -> int:
    rounds, repeats = TURNS[device]
    return WARMUP + 1 + rounds * repeats


def _warmed(setup: Setup, device: str, report: Path) -> Callable[[], object]:
    """All contenders compile at once. One that fails says why, and leaves the others to go on."""
    try:
        kind = gpu_or_stand_in(device)
        step = setup()
        first, *_ = (step() for _ in range(WARMUP - 1))
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        step()
        loss = first["loss"] if isinstance(first, dict) else first
        report.write_text(json.dumps({"loss": loss, "bytes": kind.memory()[0]}))
        return step
    except Exception as error:
        traceback.print_exc()
        report.write_text(json.dumps({"error": repr(error)}))
    torch.cuda.empty_cache()
    return lambda: None


def compare(
    work: str, setups: Mapping[str, Setup], device: str, speed: float,
    memory: float | None = None, gap: float = 0.005, slower: float | None = None,
) -> Generator[Row, None, float | None]:  # fmt: skip
    """Judge `SHOAL` against the fastest peer that runs, and return its seconds for a step.

    A step returns its loss, of which the first may differ from that peer's by the share `gap`.
    Other contenders whose names start with Shoal's are only shown, unless they may take
    `slower` times its time.
    """
    with tempfile.TemporaryDirectory() as folder:
        warmed = {who: partial(_warmed, s, device, Path(folder, who)) for who, s in setups.items()}
        turns = take_turns(warmed, *TURNS[device], 1)
        reports = {who: json.loads(Path(folder, who).read_text()) for who in setups}
    seconds = {who: statistics.median(turns[who]) for who in setups if "error" not in reports[who]}
    for who, report in reports.items():
        is_ours = who.startswith(SHOAL)
        result = report.get("error") or (
            f"{1000 * seconds[who]:.1f} ms, {report['bytes'] / 2**30:.2f} GiB"
        )
        yield Row(f"{work}: {who}", result, "runs" * is_ours, who in seconds if is_ours else None)
    for who in (who for who in seconds if slower and SHOAL in seconds and f"{SHOAL}," in who):
        met = seconds[who] <= slower * seconds[SHOAL] if device == "cuda" else None
        yield Row(f"{work}: {who}, time", speedup(turns[SHOAL], turns[who]), f"{slower:g}×", met)
    peer = min((who for who in seconds if not who.startswith(SHOAL)), key=seconds.get, default=None)
    if peer is None:
        yield Row(f"{work}: speed", "no peer ran", f"{speed:g}×", False)
    elif SHOAL in seconds:
        ours, theirs, judged = reports[SHOAL], reports[peer], device == "cuda" or None
        off, size = abs(ours["loss"] / theirs["loss"] - 1), ours["bytes"] / theirs["bytes"]
        faster = statistics.median(b / a for a, b in zip(turns[SHOAL], turns[peer], strict=True))
        ratio = f"{speedup(turns[SHOAL], turns[peer])} against {peer}"
        yield Row(f"{work}: speed", ratio, f"{speed:g}×", judged and faster >= speed)
        yield Row(
            f"{work}: first loss", f"{off:.2%} from the peer's", f"under {gap:.1%}", off < gap
        )
        if memory:
            yield Row(f"{work}: memory", f"{size:.2f}×", f"{memory:g}×", judged and size <= memory)
    return seconds.get(SHOAL)
