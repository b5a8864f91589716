"""Time and memory of reading 100 MB and 1 GB of text, and of a click log."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from ctr import write_clicks

from shoal.data.text.builtin import python_text
from shoal.data.text.documents import TextReader

READ_CLICKS = """
import sys
from shoal.recipes.ctr.config import CTRConfig
from shoal.recipes.ctr.recipe import CTRRecipe
CTRRecipe(CTRConfig(data=(sys.argv[1],)), None).samples(sys.argv[1:])
"""


def measure(arguments: list[str], folder: Path) -> tuple[float, float]:
    """CPU seconds, and the peak MiB less mapped files' pages, which the system may drop."""
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        began, peak = os.times(), 0
        environment = {**os.environ, "SHOAL_CACHE": cache}
        child = psutil.Popen(
            [sys.executable, *arguments], env=environment, stdout=subprocess.DEVNULL
        )
        while child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                memory = child.memory_info()
                peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.02)
        assert child.returncode == 0
        return sum(os.times()[2:4]) - sum(began[2:4]), peak / 2**20


def as_lines(data: str | None) -> bytes:
    pieces = TextReader([Path(data or python_text())])
    return "".join(json.dumps({"text": piece.text}) + "\n" for piece in pieces).encode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="text to repeat; by default the built-in data")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    options = parser.parse_args()
    print("| Input | MB | CPU seconds | Peak memory (MiB) |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_clicks(folder / "some.csv", 100_000)
        header, _, rows = (folder / "some.csv").read_bytes().partition(b"\n")
        inputs = {
            "text.jsonl": (b"", as_lines(options.data)),
            "clicks.csv": (header + b"\n", rows),
        }
        for file, (start, part) in inputs.items():
            for size in options.megabytes:
                with (path := folder / file).open("wb") as out:
                    out.writelines([start, *[part] * max(1, round(size * 1e6 / len(part)))])
                prepare = ["-m", "shoal", "prepare", str(path), "--out", f"{path}-{size}"]
                seconds, peak = measure(
                    ["-c", READ_CLICKS, str(path)] if start else prepare, folder
                )
                print(f"| {file} | {path.stat().st_size / 1e6:,.0f} | {seconds:.0f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
