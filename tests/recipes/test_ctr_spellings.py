"""Values as spreadsheets and keyboards spell them are the clean file's, or are refused."""

import json
import unicodedata
from datetime import datetime

import numpy as np
import pytest
import torch

import shoal
from shoal.recipes.ctr.config import CTRConfig
from shoal.recipes.ctr.recipe import CTRRecipe
from tests.recipes.test_ctr_files import read

DAYS = [datetime(2024, 1, 31), datetime(2024, 2, 3), datetime(2023, 12, 1)]
TIMES = [datetime(2024, 1, 31, 13, 5), datetime(2024, 2, 3), datetime(2023, 12, 1, 0, 30)]
USERS = ["7", "1126", "9876543210123"]
CITIES = ["São Paulo", "Zürich", "B2"]


def saved(folder, name, values, delimiter=","):
    cells = (f'"{value}"' if delimiter in value else value for value in values)
    lines = (f"{n % 2}{delimiter}{cell}{delimiter}a\n" for n, cell in enumerate(cells))
    path = folder / f"{len(list(folder.iterdir()))}.csv"
    path.write_text(f"label{delimiter}{name}{delimiter}zone\n{''.join(lines)}", encoding="utf-8")
    return path


def written(moments, form):
    return [moment.strftime(form) for moment in moments]


def inputs(path, trained_on, **options):
    recipe = CTRRecipe(CTRConfig(data=(str(trained_on),), **options), None)
    clicks = recipe.samples([str(path)])
    return *clicks.batch(np.arange(3))[0], torch.tensor(clicks.rows.times)


@pytest.mark.parametrize(
    ("clean", "other"),
    [
        (CITIES, [unicodedata.normalize("NFD", city) for city in CITIES]),
        (CITIES, ["São\xa0Paulo", "Zürich\xa0", "Ｂ２"]),
        (["-1", "O'Neil", "a-b"], ["−1", "O’Neil", "a–b"]),
        *(
            (written(DAYS, "%Y-%m-%d"), written(DAYS, form))
            for form in ("%d.%m.%Y", "%Y/%m/%d", "%d %b %Y", "%B %d, %Y", "%Y-%m-%d %H:%M:%S")
        ),
        (written(DAYS, "%Y-%m-%d"), ["45322", "45325", "45261"]),
        *(
            (written(TIMES, "%Y-%m-%d %H:%M:%S"), written(TIMES, form))
            for form in ("%Y-%m-%dT%H:%M:%S.000", "%d.%m.%Y %H:%M", "%Y/%m/%d %I:%M %p")
        ),
        (["2024-01-31T23:00:00Z"] * 3, ["2024-02-01 00:00+01:00", *["2024-01-31 18:00-0500"] * 2]),
    ],
)
def test_other_spelling_is_the_same_in_training_and_later(tmp_path, clean, other):
    clean, other = saved(tmp_path, "day", clean), saved(tmp_path, "day", other)
    for trained_on in (clean, other):
        torch.testing.assert_close(inputs(other, trained_on), inputs(clean, clean), rtol=0, atol=0)


@pytest.mark.parametrize(("form", "order"), [("%d/%m/%Y", "dmy"), ("%m/%d/%y", "mdy")])
def test_order_of_day_and_month_is_learned_given_or_asked_for(tmp_path, form, order):
    days = [DAYS[1], DAYS[2], DAYS[1]]
    clean, unclear, clear = (
        saved(tmp_path, "day", written(*each))
        for each in ((days, "%Y-%m-%d"), (days, form), (DAYS, form))
    )
    expected = inputs(clean, clean)
    torch.testing.assert_close(inputs(unclear, clear), expected)
    torch.testing.assert_close(inputs(unclear, unclear, columns=(f"day=date:{order}",)), expected)
    for trained_on in (clean, unclear):
        with pytest.raises(shoal.ShoalError, match=r"line 2: day is .* day=date:dmy"):
            inputs(unclear, trained_on)


@pytest.mark.parametrize("name", ["user", "count"])
@pytest.mark.parametrize(
    ("values", "delimiter"),
    [
        (["7", "1,126", "5"], ","),
        (["7", "1.126", "5"], ";"),
        (["7", "1\xa0126", "5"], ";"),
        (["7", "1'126", "5"], "\t"),
    ],
)
def test_thousands_marks_are_refused(tmp_path, name, values, delimiter):
    clean, other = saved(tmp_path, name, USERS), saved(tmp_path, name, values, delimiter)
    for trained_on in (clean, other):
        with pytest.raises(shoal.ShoalError, match=name):
            inputs(other, trained_on)


@pytest.mark.parametrize(
    "values", [["7", "1126", "9.87654E+12"], ["(1.5)", "2.5", "(3.5)"], ["1.5-", "2.5", "3.5-"]]
)
def test_spoilt_numbers_are_refused(tmp_path, values):
    with pytest.raises(shoal.ShoalError, match="user"):
        read(saved(tmp_path, "user", values))


@pytest.mark.parametrize("values", [["45322", "45325"], ["1.2.10", "1.3.11"], ["10-12", "3/4"]])
def test_what_only_resembles_a_date_is_an_id(tmp_path, values):
    assert read(saved(tmp_path, "code", values))[0].columns[0].spelling in ("text", "whole")


def test_columns_of_version_1_keep_every_spelling_apart(tmp_path):
    path = saved(tmp_path, "city", ["é", unicodedata.normalize("NFD", "é"), "é"])
    column = {"name": "city", "kind": "id", "separator": None, "width": 1, "note": ""}
    fields = {"version": 1, "label": "label", "columns": [column], "means": [], "deviations": []}
    (tmp_path / "columns.json").write_text(json.dumps(fields))
    first, second, third = CTRRecipe(CTRConfig(), tmp_path).samples([str(path)]).rows.ids
    assert first == third != second
