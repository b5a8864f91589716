"""What a program holds becomes files that say the same, and keywords become options."""

import datetime
import json
from pathlib import Path

import numpy as np
import pandas
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

import shoal
from shoal.api.records import Records
from shoal.api.values import as_table, recipe_name
from shoal.cli.train import parse_recipe
from shoal.jobs import config_of
from shoal.launch import Job
from tests.runs import words

ROWS = [{"text": "café 北京", "label": 1}, {"text": "two\nlines", "label": 0}]


def read(path):
    if path.endswith(".parquet"):
        return parquet.read_table(path).to_pylist()
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture
def records(tmp_path):
    return Records(tmp_path / "run" / "records")


def test_every_kind_of_table_keeps_its_rows(records):
    import datasets

    frame = pandas.DataFrame(ROWS)
    kinds = (
        *(ROWS, tuple(ROWS), iter(ROWS), frame.to_dict("list"), pa.Table.from_pylist(ROWS)),
        *(frame, frame.set_index("text"), frame.astype(object), frame.set_axis([7, 3])),
        datasets.Dataset.from_list(ROWS[::-1]).select([1, 0]),
        datasets.Dataset.from_list(ROWS).to_iterable_dataset(),
        datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)),
    )
    for data in kinds:
        (path,) = records.paths(data, "data")
        assert read(path) == ROWS, type(data)
    assert len(records.paths([frame, ROWS, "more.jsonl"], "data")) == 3


def test_values_that_json_lacks_are_kept_and_a_frames_objects_stay_apart(records):
    day = "2024-03-01 00:00:00"
    row = {"n": np.int64(3), "ids": torch.arange(2), "at": datetime.datetime(2024, 3, 1)}
    row |= {"ns": np.datetime64("2024-03-01", "ns"), "no": pandas.NA, "never": pandas.NaT}
    expected = {"n": 3, "ids": [0, 1], "at": day, "ns": day, "no": None, "never": None}
    assert read(records.write([row], "data")) == [expected]
    calls = [{"arguments": {"city": "Oslo"}, "x": None}, {"arguments": {"n": 2}, "x": 1.5}]
    assert read(records.write(pandas.DataFrame(calls), "data")) == calls


def test_strings_are_texts_unless_they_are_paths(records, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("corpus").mkdir()
    Path("tokens.idx").touch()
    for paths in (
        ["corpus"],
        ["tokens"],
        ["corpus", "corpsu"],
        ["my data.csv"],
        ["a/b", "hf://a/b:train"],
    ):
        assert records.paths(paths, "data") == paths
    for texts in (
        ["Hello there"],
        ["北京是中国的首都。"],
        ["corpus", "It rains.", "Yes!", "x" * 9999],
    ):
        assert read(*records.paths(texts, "data")) == [{"text": text} for text in texts]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (["corpsu"], "data has single words such as 'corpsu'"),
        ([], "data has no records"),
        (7, "data is 7; give paths"),
        ([*ROWS, None], r"data\[2\] is None"),
        ([{"text": b"raw"}], r"data\[0\] cannot be stored: b'raw'"),
        (ROWS[0], "put a single record in a list"),
    ],
)
def test_bad_data_is_named_and_leaves_no_folder(data, message, tmp_path):
    with pytest.raises(shoal.ShoalError, match=message):
        shoal.train("gpt", data=data, out=tmp_path / "runs" / "a")
    assert not list(tmp_path.iterdir())


def test_the_same_records_get_the_same_path(records):
    paths = [records.write(rows, "data") for rows in (ROWS, ROWS[:1], [*ROWS])]
    assert paths[0] == paths[2] != paths[1]
    message = records.reworded(f"{paths[1]}, line 1 is bad, and {paths[1]} is short")
    assert message == "data[0] is bad, and data is short"


def config_from(recipe, **keywords):
    job = Job("train", recipe, as_table(keywords))
    return config_of(Job.among(job.arguments()[3:]))[1]


@pytest.mark.parametrize(
    ("recipe", "keywords", "typed"),
    [
        (
            "gpt",
            {"data": Path("a.txt"), "steps": np.int64(4), "epochs": None, "recompute": True}
            | {"layout": {"dp": 2, "ep": 2}, "optim": {"lr": 1}, "optim.weight-decay": 0}
            | {"model": {"tie_embeddings": True}, "add_tokens": ["x" * 70_000]},
            "--data a.txt --steps 4 --recompute --layout dp=2,ep=2 --optim.lr 1 --add-tokens "
            f"{'x' * 70_000} --optim.weight-decay 0 --model.tie-embeddings",
        ),
        (
            "ctr",
            {"servers": 2, "label": "click", "columns": {"a": "id"}, "model": {"hidden": 8}},
            "--servers 2 --label click --columns a=id --model.hidden 8",
        ),
    ],
    ids=["gpt", "ctr"],
)
def test_keywords_mean_what_the_options_do(recipe, keywords, typed):
    assert config_from(recipe, **keywords) == parse_recipe(words(recipe, typed), "train")[1]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"learning_rate": 1}, 'no option learning_rate; .*optim={"lr"'),
        ({"lora": {"r": 8}}, "no option lora.r; .*lora.rank"),
        ({"lora": 8}, "no option lora; .*lora.rank"),
        ({"steps": "4"}, "steps is '4'; use a whole number"),
        ({"steps": 0}, "^--steps is 0"),
        ({"precision": torch.bfloat16}, "precision is torch.bfloat16; give text"),
    ],
)
def test_a_wrong_keyword_is_named(keywords, message):
    with pytest.raises(shoal.ShoalError, match=message):
        config_from("gpt", **keywords)


def test_a_recipe_that_no_worker_could_import_is_refused():
    class Local(shoal.Recipe):
        pass

    with pytest.raises(shoal.ShoalError, match="Local is defined in a notebook or a function"):
        shoal.train(Local)
    assert recipe_name(shoal.recipes.gpt.GPTRecipe) == "gpt"
