"""Small files are read together, and must give what they would one at a time."""

import zlib

import numpy as np
import pandas
import pytest

from shoal.data.tabular import Corrections, merging, open_tabular, survey_files
from shoal.errors import ShoalError
from shoal.recipes.ctr.data import Clicks
from tests.clicks import SMALL, plain_log, saved
from tests.recipes.test_ctr_files import read
from tests.runs import assert_identical, command, refusal


def timed_log(rows):
    return plain_log(rows).assign(timestamp=1_700_000_000 + 600 * np.arange(rows))


def in_files(frame, folder, suffix, each=20):
    starts = range(0, len(frame), each)
    return [saved(frame[at : at + each], folder / f"{at:04}{suffix}") for at in starts]


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".jsonl"])
def test_many_files_give_the_rows_of_one(tmp_path, suffix):
    log = timed_log(200)
    in_files(log, tmp_path / "many", suffix)
    (schema, many), (wanted, one) = read(tmp_path / "many"), read(saved(log, tmp_path / "a.csv"))
    assert schema == wanted
    assert many.fingerprint() == one.fingerprint()
    assert many.rows.times[:, 0].tolist() == log.timestamp.tolist()


def test_merging_changes_no_survey_and_no_row(tmp_path, monkeypatch):
    """Each file rises by itself, one has lists, one a day that is none, and two have no data."""
    log = plain_log(100).assign(
        clock=1_700_000_000 + np.arange(100) % 20,
        tags=["a"] * 20 + ["a|b|c", "b|c"] * 10 + [None, "c"] * 30,
        day=[20240101] * 99 + [20240231],
    )
    paths = in_files(log, tmp_path / "many", ".csv")
    paths[1].write_text(f"Title\n{paths[1].read_text()}\n,,,,,,\n")
    paths[2].write_text(paths[2].read_text().rstrip())
    files = [open_tabular(path, "auto", ["label"]) for path in paths]
    found = []
    for most in (256, 1):
        monkeypatch.setattr(merging, "_MOST_PARTS", most)
        monkeypatch.setenv("SHOAL_CACHE", str(tmp_path / str(most)))
        summary = read(tmp_path / "many")[1].summary
        found.append((survey_files(files, Corrections([])), summary))
    assert found[0] == found[1]
    assert found[0][0]["tags"].sizes == [2, 3]
    assert (summary["lines"], summary["blank"]) == (2, 1)


def test_first_mistake_is_named_by_its_own_file_and_line(tmp_path):
    log = plain_log(200).astype(object)
    log.loc[43, "price"], log.loc[90, "label"] = "cheap", 7
    in_files(log, tmp_path / "many", ".csv")
    with pytest.raises(ShoalError, match=r"0040\.csv, line 5: price is 'cheap'"):
        read(tmp_path / "many")


def test_final_newline_does_not_change_the_fingerprint(tmp_path):
    path = saved(timed_log(50), tmp_path / "a.csv")
    (bare := tmp_path / "b.csv").write_text(path.read_text().rstrip())
    (later := tmp_path / "c.csv").write_text(path.read_text().replace("1700000600", "1700000601"))
    assert read(path)[1].fingerprint() == read(bare)[1].fingerprint()
    assert read(path)[1].fingerprint() != read(later)[1].fingerprint()


def test_run_that_stored_a_checksum_by_block_resumes(tmp_path, monkeypatch):
    def earlier_fingerprint(clicks):
        rows, running = clicks.rows, 0
        for at in range(0, len(clicks), 20):
            running = zlib.crc32(rows.ids[rows.bounds[at] : rows.bounds[at + 20]], running)
            running = zlib.crc32(rows.times[at : at + 20], running)
        return f"{len(clicks)}:{running:08x}{clicks.summary['checksum'][8:32]}"

    paths = in_files(timed_log(200), tmp_path / "many", ".csv")
    train = "train ctr", SMALL, "--data", tmp_path / "many", "--steps 6 --out"
    with monkeypatch.context() as patch:
        patch.setattr(Clicks, "fingerprint", earlier_fingerprint)
        command(*train, tmp_path / "run", "--stop-at 2")
    command(*train, tmp_path / "run", "--stop-at 4")
    paths[0].write_text((text := paths[0].read_text()).replace("1700000600", "1700000601"))
    assert "is not the data" in refusal(*train, tmp_path / "run")
    paths[0].write_text(text)
    command(*train, tmp_path / "run")
    command(*train, tmp_path / "straight")
    assert_identical(tmp_path / "run", tmp_path / "straight")


def ratings(last):
    rows = [(f"b{n % 7}", n % 11, 1 + n % 5) for n in range(59)]
    frame = pandas.DataFrame([*rows, last], columns=["brand", "item", "rating"])
    return frame.astype({"item": "Int64"})


@pytest.mark.parametrize("last", [("Total", None, 175), ("TOTAL:", 281, 175), ("合计", None, 2.9)])
def test_row_of_totals_is_refused(tmp_path, last):
    paths = in_files(ratings(last), tmp_path / "many", ".csv")
    paths[-1].write_text(paths[-1].read_text().rstrip())
    with pytest.raises(ShoalError, match=r"0040\.csv, line 21 is a row of totals"):
        read(tmp_path / "many", label=("rating>=4",))


def test_brand_called_total_is_data(tmp_path):
    path = saved(ratings(("Total", 3, 5)), tmp_path / "a.csv")
    assert len(read(path, label=("rating>=4",))[1]) == 60
