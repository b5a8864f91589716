"""Commands on a small disk of their own, in a mount namespace."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from pyarrow import parquet

from shoal.cli.entry import run
from shoal.cli.failures import failure_of
from tests.jobs import APART, require_namespaces
from tests.runs import TINY_GPT, assert_identical, command, words

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[2]


def apart(function, *arguments):
    """Call a function of this file where it may mount."""
    require_namespaces()
    code = f"import sys, tests.cli.test_full_disk as t; t.{function.__name__}(*sys.argv[1:])"
    done = subprocess.run(
        [*APART, sys.executable, "-c", code, *arguments],
        cwd=ROOT, capture_output=True, text=True, timeout=240,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr


def mount(folder):
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=8m", "none", folder], check=True, timeout=20
    )


def squeeze(disk, *parts):
    """Give the command ever more room until it succeeds. Yields after each time that it fails."""
    for spare in (0, *(4096 << doubling for doubling in range(11))):
        (disk / "filler").unlink(missing_ok=True)
        status = os.statvfs(disk)
        (disk / "filler").write_bytes(bytes(max(0, status.f_bavail * status.f_frsize - spare)))
        try:
            run(words(*parts))
        except Exception as error:
            failure = failure_of(error, "")
            assert failure and failure.code == 2 and f"make room in {disk}" in failure.message, (
                error
            )
            yield
        else:
            assert spare
            return (disk / "filler").unlink()
    raise AssertionError(f"{parts} never succeeded")


def contents(path):
    """A table's rows are in no order."""
    return (
        parquet.read_table(path).sort_by("id") if path.suffix == ".parquet" else path.read_bytes()
    )


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.name != "filler")
    return {path.relative_to(folder): contents(path) for path in found}


def fill_disks(folder, text):
    os.chdir(folder)
    (disk := Path(folder, "disk")).mkdir()
    mount(disk)
    Path("a.csv").write_text("label,a\n" + "".join(f"{n % 2},x{n}\n" for n in range(999)))
    for name, options in (("gpt", [*TINY_GPT.split(), "--data", text]), ("ctr", "--data a.csv")):
        training = "train", name, options, "--steps 4 --checkpoint-every 2 --device cpu --out"
        command(*training, name)
        for _ in squeeze(disk, *training, disk / name):
            assert not list(disk.rglob("*.partial"))
        assert_identical(disk / name, Path(name))
    writers = (
        "export gpt",
        "export ctr",
        ["prepare", text],
        "predict ctr --data a.csv",
        "report ctr",
    )
    for number, writer in enumerate(writers):
        name, before = f"{number}/out{'.html' * (writer == 'report ctr')}", files(disk)
        command(writer, "--out", name)
        for _ in squeeze(disk, writer, "--out", disk / name):
            assert files(disk) == before
        assert files(disk / str(number)) == files(Path(str(number)))
    os.environ["SHOAL_CACHE"] = str(disk / "cache")
    for _ in squeeze(disk, "train ctr --data a.csv --dry-run"):
        assert not list(disk.rglob("*.partial"))


def test_full_disk_is_named_and_the_command_goes_on_once_there_is_room(tmp_path, text):
    apart(fill_disks, tmp_path, text)


def count_cores():
    from shoal.devices import usable_cores

    mount(root := Path("/sys/fs/cgroup"))
    (root / "cpu").mkdir()
    for name in ("quota", "period"):
        (root / "cpu" / f"cpu.cfs_{name}_us").write_text("100000\n")
    assert usable_cores() == 1
    for quota, cores in (("max", len(os.sched_getaffinity(0))), ("100000", 1)):
        (root / "cpu.max").write_text(f"{quota} 100000\n")
        assert usable_cores() == cores


def test_cores_follow_the_quota_under_either_version_of_cgroups():
    apart(count_cores)
