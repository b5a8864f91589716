"""Tables that are too large to hold in memory, or to save whole each time."""

import json
import os
import shutil
from itertools import pairwise

import pytest
import torch

import shoal
from shoal import sparse
from shoal.checkpoint import Base, Draft, Manifest, tables
from shoal.distributed import everyone
from tests.clicks import SMALL, plain_log, saved
from tests.runs import assert_same_curve, command

RULES = {"admission": sparse.Admission(count=2), "eviction": sparse.Eviction(max_age=12, every=5)}


def train(table, steps, first=0, ids_in_a_step=600):
    """Returns what it pulled. A few ids are in every step, and most are rare."""
    pulled = []
    for step in range(first, first + steps):
        draws = torch.Generator().manual_seed(step)
        ids = (torch.rand(ids_in_a_step, generator=draws) ** 4 * 5000).long()
        pulled.append(table.pull(ids))
        table.push(ids, torch.randn(len(ids), table.dim, generator=draws))
    return torch.cat(pulled)


def contents(table):
    ids, rows = (torch.cat(parts) for parts in zip(*table.items(), strict=True))
    return ids.sort().values, rows[ids.argsort()]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("rules", [{}, RULES], ids=["plain", "rules"])
@pytest.mark.parametrize("optimizer", [sparse.SGD, sparse.RowwiseAdagrad, sparse.Adam])
def test_rows_on_disk_change_no_bit(servers, count, rules, optimizer):
    """Memory holds fewer rows than one step has."""
    same = {"dim": 6, "name": "ids", "optimizer": optimizer(0.1), **rules}
    whole, spilling = (
        sparse.Table(**same),
        sparse.Table(**same, memory_mb=0.005, servers=servers(count)),
    )
    assert_equal(train(spilling, 30), train(whole, 30))
    assert_equal(contents(spilling), contents(whole))


def test_cold_rows_are_in_tmpdir_and_leave_nothing(tmp_path, monkeypatch):
    def on_disk():
        files = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
        return [os.stat(f).st_size for f in files if os.path.realpath(f).startswith(str(tmp_path))]

    if not os.path.isdir("/proc/self/fd"):
        pytest.skip("open files are listed only by Linux")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    table = sparse.Table(64, optimizer=sparse.SGD(), memory_mb=0.25)
    table.pull(torch.arange(10_000))
    assert sum(on_disk()) >= 10_000 * 64 * 4 - 2**18
    assert not [*tmp_path.iterdir()]
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    with pytest.raises(shoal.ShoalError, match="set TMPDIR"):
        sparse.Table(4, memory_mb=1).pull(torch.arange(3))


@pytest.fixture
def layered(monkeypatch):
    monkeypatch.setattr(tables, "_LAYERED_BYTES", 0)


def model_with(**options):
    return sparse.Embedding(sparse.Table(6, name="ids", optimizer=sparse.Adam(0.1), **options))


def save_on(base, folder, model):
    """As the trainer does."""
    earlier = Base.at(base) if base.exists() else None
    Draft(folder, model, None, {}, False, earlier).write(everyone())


def new_bytes(folder):
    files = (path.stat() for path in folder.glob("*table*"))
    return sum(file.st_size for file in files if file.st_nlink == 1)


@pytest.mark.usefixtures("layered")
@pytest.mark.parametrize(("count", "memory_mb"), [(0, None), (0, 0.01), (3, 0.01)])
def test_checkpoint_costs_what_changed_and_stands_alone(servers, tmp_path, count, memory_mb):
    model = model_with(servers=servers(count), memory_mb=memory_mb)
    model.table.pull(torch.arange(20_000))
    train(model.table, 2)
    shoal.save(tmp_path / "0", model=model)
    whole = new_bytes(tmp_path / "0")
    for step in range(1, 5):
        train(model.table, 1, 1 + step, 200)
        save_on(tmp_path / str(step - 1), tmp_path / str(step), model)
        assert 0 < new_bytes(tmp_path / str(step)) < whole / 20
        shutil.rmtree(tmp_path / str(step - 1))
    loaded = model_with()
    shoal.load(tmp_path / "4", model=loaded)
    assert_equal(train(loaded.table, 3, 10), train(model.table, 3, 10))
    assert_equal(contents(loaded.table), contents(model.table))


@pytest.mark.usefixtures("layered")
@pytest.mark.parametrize("count", [0, 2])
def test_layers_keep_evictions_and_waiting_ids_through_every_resumption(servers, tmp_path, count):
    unbroken, depths = model_with(**RULES), []
    for step in range(0, 60, 3):
        model = model_with(**RULES, servers=servers(count * (step % 2)))
        if step:
            shoal.load(tmp_path / str(step - 3), model=model)
        size = 6000 if step % 15 == 0 else 100
        assert_equal(train(model.table, 3, step, size), train(unbroken.table, 3, step, size))
        save_on(tmp_path / str(step - 3), tmp_path / str(step), model)
        (table,) = json.loads((tmp_path / str(step) / "manifest.json").read_text())[
            "tables"
        ].values()
        assert table["rows"] == len(unbroken.table)
        depths.append(len(table.get("layers", [table["files"]])))
    assert_equal(contents(model.table), contents(unbroken.table))
    assert max(depths) > 2
    assert 1 in depths[1:]


@pytest.mark.usefixtures("layered")
def test_run_resumes_and_exports_from_layers_whose_first_checkpoints_have_gone(tmp_path):
    data = saved(plain_log(3000).assign(visit=range(3000)), tmp_path / "log.csv")
    options = (
        "train ctr",
        SMALL,
        "--steps 40 --keep-checkpoints 1 --columns visit=id price=skip --data",
    )
    options += data, "--out"
    command(*options, tmp_path / "unbroken")
    command(*options, run := tmp_path / "run", "--stop-at 30")
    for stop in (34, 40):
        command(*options, run, f"--checkpoint-every 2 --stop-at {stop}")
    (last,) = run.glob("checkpoints/step-*")
    assert len(Manifest.read(last).tables["ids.table"]["layers"]) == 6
    assert_same_curve(run, tmp_path / "unbroken", 0)
    command("export", run, "--out", tmp_path / "export")
    exported, whole = (shoal.ClickPredictor(tmp_path / name) for name in ("export", "unbroken"))
    assert exported.identity == whole.identity


def table_files(run):
    """For each checkpoint in order, its table's files as the file system knows them."""
    folders = sorted(run.glob("checkpoints/step-*"))
    return [{path.stat().st_ino for path in folder.glob("*table*")} for folder in folders]


@pytest.fixture
def days(tmp_path):
    """A first run with many rows, and the command for a second that changes few of them."""
    log = plain_log(3000).assign(user=[f"u{n % 1500}" for n in range(3000)])
    data, first = saved(log, tmp_path / "log.csv"), tmp_path / "first"
    command("train ctr", SMALL, "--steps 40 --data", data, "--out", first)
    later = saved(log[:100], tmp_path / "later.csv")
    return first, ("train ctr --checkpoint-every 1 --data", later, "--init-from", first, "--out")


@pytest.mark.usefixtures("layered")
@pytest.mark.parametrize(
    "kept",
    ["", "--keep-checkpoints 2", "--keep-checkpoints 0", "--keep-checkpoints 1 --keep-every 3"],
)
def test_checkpoint_shares_no_file_with_the_one_before_or_with_another_run(days, tmp_path, kept):
    first, options = days
    for stop in (1, 5):
        command(*options, run := tmp_path / "run", kept, f"--steps 5 --stop-at {stop}")
    files = table_files(run)
    assert len(files) > 1
    assert all(a.isdisjoint(b) for a, b in pairwise(files))
    assert table_files(first)[0].isdisjoint(set().union(*files))
    assert "layers" in Manifest.read(run / "checkpoints" / "step-000005").tables["ids.table"]


@pytest.mark.usefixtures("layered")
def test_run_with_a_damaged_table_file_goes_back_one_checkpoint(days, tmp_path):
    _, options = days
    command(*options, unbroken := tmp_path / "unbroken", "--steps 8")
    command(*options, run := tmp_path / "run", "--steps 8 --stop-at 5")
    largest = max(run.glob("checkpoints/step-000005/*table*"), key=os.path.getsize)
    with largest.open("r+b") as file:
        file.write(b"lost")
    command(*options, run, "--steps 8")
    assert [path.name for path in run.glob("checkpoints/damaged-*")] == ["damaged-000005"]
    assert shoal.ClickPredictor(run).identity == shoal.ClickPredictor(unbroken).identity
