"""A run folder from somebody else is data. The code in these only leaves a file behind."""

import json
import logging
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.runs import command, refusal

LINE = Path(__file__).parents[1] / "launch" / "line.py"
MARKED = f"{LINE.read_text()}\nPath('ran').touch()\n"
COMMANDS = ("eval", "generate", "export --out hf", "predict --data a.csv --out b.csv")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    shutil.copy(LINE, project)
    command("train", [f"{project}/line.py:Line"], "--steps 2 --device cpu --out", project / "run")
    return project / "run"


@pytest.fixture
def received(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("run", "second"):
        (shutil.copytree(trained, tmp_path / name) / "x.py").write_text(MARKED)
    Path("x.py").write_text(MARKED)
    Path("inward.py").symlink_to("run/x.py")
    Path("alias").symlink_to("run")
    Path("run/outward").symlink_to(tmp_path)

    def naming(file):
        config, line = Path("run/config.toml"), f"recipe = {json.dumps(f'{file}:Line')}"
        config.write_text(re.sub("recipe = .*", lambda _: line, config.read_text()))

    return naming


@pytest.mark.parametrize(
    "file",
    [
        *("run/x.py", "x.py", "~/x.py", "{}/run/x.py", "{}/second/../run/x.py", "{}/inward.py"),
        *("{}/alias/x.py", "{}/run/outward/x.py", "{}/second/x.py", "/proc/self/cwd/x.py"),
        *("//proc/self/cwd/x.py", "{}/\x1b[2Jx.py", "{}/x.py"),
    ],
)
def test_no_command_runs_code_that_came_with_a_run(received, tmp_path, file):
    received(file.format(tmp_path))
    for words in COMMANDS:
        for folder in ("run", "alias"):
            message = refusal(words, folder)
            assert "--recipe" in message and message.isprintable()
    command("report run")
    assert not Path("ran").exists()


def test_file_that_this_user_has_trained_with_is_run_and_named(received, tmp_path, caplog):
    received(file := tmp_path / "x.py")
    command("train x.py:Line --steps 1 --out mine")
    with caplog.at_level(logging.INFO, "shoal"):
        command("eval run")
    assert f"Running the recipe in {file}" in caplog.text


def test_changed_file_is_run_only_for_the_users_own_run(received, tmp_path):
    received(tmp_path / "x.py")
    shutil.copy(LINE, "x.py")
    command("train x.py:Line --steps 1 --out mine")
    Path("x.py").write_text(MARKED)
    assert "you have not trained with" in refusal("eval run")
    command("eval mine")


def test_what_another_user_has_trained_with_does_not_count(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert "you have not trained with" in refusal("eval", trained)
    command("train", [f"{trained.parent}/line.py:Line"], "--out", trained)
    command("eval", trained)


def test_moved_project_opens_with_the_command_in_the_message(trained, tmp_path, capsys):
    command("eval", trained)
    expected = capsys.readouterr().out
    moved = trained.parent.rename(tmp_path / "my project")
    try:
        _, *words = shlex.split(refusal("eval", moved / "run").partition("type: ")[2])
        command(words)
    finally:
        moved.rename(trained.parent)
    assert capsys.readouterr().out == expected
