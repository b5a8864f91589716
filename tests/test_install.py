"""Installs Shoal as a user would: outside the checkout, with no extras and no compiler."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RECIPES = ("gpt --preset tiny", "ernie --preset tiny", "ctr --servers 1", "fno --grid 16")


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_every_recipe_trains_from_a_wheel_and_from_a_git_url(tmp_path):
    programs = tmp_path / "venv" / "bin"

    def run(*words, **options):
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr

    run(sys.executable, "-m", "venv", "venv")
    run(programs / "pip", "wheel", "--no-deps", f"git+{ROOT.as_uri()}")
    (wheel,) = tmp_path.glob("shoal-*-py3-none-any.whl")
    for number, source in enumerate((wheel, f"git+{ROOT.as_uri()}")):
        run(programs / "pip", "uninstall", "--yes", "shoal")
        run(
            programs / "pip",
            "install",
            "--only-binary=:all:",
            "-c",
            ROOT / "constraints.txt",
            source,
        )
        for recipe in RECIPES:
            words = f"train {recipe} --steps 2 --val-limit 4 --out {number}/{recipe[:3]}".split()
            run(programs / "shoal", *words, env={**os.environ, "PATH": str(programs)})
            assert (tmp_path / words[-1] / "report.html").exists()
