"""Programs written against a release keep working. Each release's folder is never changed.

Its results.json holds what they gave on one process at that release.
"""

import contextlib
import importlib
import io
import json
import runpy
import sys
from pathlib import Path

import pytest

from tests.released import interface
from tests.released.ff9ea6d import manual
from tests.runs import command, metrics, words

RELEASE = Path(__file__).with_name("ff9ea6d")
INTERFACE = json.loads((RELEASE / "interface.json").read_text())
RESULTS = json.loads((RELEASE / "results.json").read_text())
# Defaults that CHANGELOG.md gives an upgrade step for.
CHANGED = {("TrainConfig.__init__", "precision='fp32'"): "precision='auto'"}
SPLITS = ["dp=2", "fsdp=2", "ep=2", "tp=2", "dp=2,fsdp=2", "fsdp=2,ep=2"]
PROGRAMS = {
    "own_loop": SPLITS,
    "meta_plan_and_checkpoint": [*SPLITS, "pp=2", "fsdp=2,pp=2"],
    "plain_tensors": ["dp=2", "fsdp=2", "tp=2", "pp=2"],
    "single_tensors": ["tp=4"],
    "collectives": ["dp=2,ep=2"],
    "tables": ["dp=2", "fsdp=2"],
}


@pytest.mark.parametrize("module", INTERFACE["modules"])
def test_module_keeps_its_names_and_their_arguments(module):
    now = interface.signatures(importlib.import_module(module))
    for name, before in INTERFACE["modules"][module].items():
        before = [CHANGED.get((name, each), each) for each in before]
        positional = [each for each in before if each[0] != "*"]
        assert now[name][: len(positional)] == positional, name
        assert set(before) <= set(now[name]), name
        assert all("=" in added for added in set(now[name]) - set(before)), name


@pytest.mark.parametrize("name", INTERFACE["commands"])
def test_command_keeps_its_options(name):
    assert set(INTERFACE["commands"][name]) <= set(interface.options(name))


@pytest.mark.parametrize(
    ("name", "layout"), [(name, layout) for name in PROGRAMS for layout in PROGRAMS[name]]
)
@pytest.mark.sampled
def test_manuals_program_gives_what_it_gave(on, tmp_path, name, layout):
    for result in on(layout, getattr(manual, name), layout, tmp_path / "saved"):
        assert result == pytest.approx(RESULTS[name], rel=1e-8 if name != "plain_tensors" else 1e-5)


def printed_losses(path, *arguments):
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as out:
        patch.setattr(sys, "argv", [path.name, *arguments])
        runpy.run_path(str(path))
    return [float(line.split()[-1]) for line in out.getvalue().splitlines()]


@pytest.mark.parametrize(
    ("name", "layout"),
    [("moe_loop", "ep=2"), ("sparse_loop", None), ("transformers_plan", "fsdp=2,pp=2")],
)
@pytest.mark.drill
def test_example_prints_what_it_printed(on, name, layout):
    losses = on(layout or 1, printed_losses, RELEASE / f"{name}.py", *[layout] * bool(layout))[0]
    assert losses == pytest.approx(RESULTS[name], abs=2e-3)


@pytest.mark.parametrize("layout", ["dp=2,pp=2", "fsdp=2,tp=2"])
@pytest.mark.sampled
def test_digits_recipe_learns_what_it_learned(on, tmp_path, layout):
    options = words("--steps 3 --batch 16 --precision fp64 --device cpu --layout", layout)
    options += ["--val-split", "even"]  # As CHANGELOG.md says.
    on(layout, command, "train", [f"{RELEASE}/digits.py:Digits"], options, "--out", tmp_path)
    assert [line["loss"] for line in metrics(tmp_path)] == pytest.approx(RESULTS["digits"], 1e-8)


def test_demos_config_file_is_read(text, tmp_path, capsys):
    command(
        "train gpt --dry-run --config", RELEASE / "demo.toml", "--data", text, "--out", tmp_path
    )
    assert "Dry run of gpt on ep=2" in capsys.readouterr().out
