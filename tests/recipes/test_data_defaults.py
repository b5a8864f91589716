"""The options that a run takes from its data and its model."""

import json

import pytest

from shoal.cli.train import parse_recipe
from tests import families
from tests.chats import lines
from tests.runs import TINY_GPT, command, metrics, refusal, words


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return families.publish("llama", folder, num_hidden_layers=1, max_position_embeddings=4096)


def config_of(*options):
    return parse_recipe(words(*options), "train")[1].with_full_paths()


@pytest.mark.parametrize("recipe", ["gpt", "lm"])
@pytest.mark.parametrize(
    ("record", "options", "rate"),
    [
        ({"rejected_response": "c"}, "", 1e-6),
        ({"rejected_response": "c"}, "--lora.rank 4", 1e-5),
        ({"rejected_response": "c"}, "--optim.lr 0.5", 0.5),
        ({}, "", 5e-5),
        ({}, "--lora.rank 4", 2e-4),
    ],
)
def test_the_rate_and_the_length_suit_the_data(model, recipe, record, options, rate, tmp_path):
    data = lines(tmp_path / "a.jsonl", {"prompt": "a", "completion": "b", **record})
    config = config_of(
        recipe, "--init-from", model, "--data", data, options, "--out", tmp_path / "r"
    )
    assert (config.optim.lr, config.seq_len) == (rate, 1024)


@pytest.mark.parametrize("recipe", ["gpt", "lm"])
def test_a_published_model_needs_data(model, recipe, tmp_path):
    assert "give it --data" in refusal("train", recipe, "--init-from", model, "--out", tmp_path)


def test_a_table_of_other_columns_is_told_of_the_options_that_name_them(model, tmp_path):
    (data := tmp_path / "a.csv").write_text("question,answer\na,b\n")
    message = refusal("train lm --init-from", model, "--data", data, "--out", tmp_path / "run")
    assert "--prompt-field" in message and "--label" not in message


@pytest.mark.parametrize("recipe", ["gpt", "ernie", "ctr"])
@pytest.mark.parametrize(
    "names",
    [
        ("data/train-00000-of-00001.parquet", "data/validation-0.parquet", "data/test-0.parquet"),
        ("train/a.jsonl", "dev/a.jsonl", "test/a.jsonl"),
        ("sst2_train.tsv.gz", "sst2_val.tsv.gz", "sst2_test.tsv.gz"),
        ("wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"),
    ],
)
def test_a_data_sets_folder_gives_its_files_to_the_splits(recipe, names, tmp_path):
    for name in (*names, "README.md", "dataset_infos.json"):
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / name).touch()
    config = config_of(recipe, "--data", tmp_path / "set", "--out", tmp_path / "run")
    expected = [(str(tmp_path / "set" / name),) for name in names]
    assert [config.data, config.val_data, config.test_data] == expected


def test_a_folder_of_prose_has_no_splits(tmp_path):
    for name in ("the-last-train.txt", "a-blood-test.txt"):
        (tmp_path / name).touch()
    assert config_of("gpt --data", tmp_path, "--out", tmp_path / "run").data == (str(tmp_path),)


def test_a_run_on_a_data_sets_folder_tests_on_its_test_file_and_resumes(tmp_path, capsys):
    (folder := tmp_path / "set").mkdir()
    for split in ("train", "test"):
        lines(folder / f"{split}.jsonl", *({"text": f"{split} {n} " * 9} for n in range(9)))
    options = words("train gpt", TINY_GPT, "--steps 2 --data", folder, "--out", tmp_path / "run")
    command(options, "--stop-at 1")
    command(options)
    capsys.readouterr()
    command("eval", tmp_path / "run", "--data", folder / "test.jsonl")
    expected = json.loads(capsys.readouterr().out)["val_loss"]
    assert metrics(tmp_path / "run", "test_loss")[-1]["test_loss"] == pytest.approx(expected)
