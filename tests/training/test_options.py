from dataclasses import dataclass

import pytest

from shoal.cli.train import parse_recipe
from shoal.compat.dtensor import install_rules
from shoal.training.options import read_toml, updated
from tests.runs import TINY_GPT, command, words
from tests.workers import Workers


@dataclass(frozen=True)
class Options:
    T_max: float = 1.0
    top_k: int = 1


def test_keys_find_their_fields_in_any_letter_case(tmp_path):
    (path := tmp_path / "config.toml").write_text("T_max = 2.5\nTop-K = 3\n")
    assert updated(Options(), read_toml(path), path) == Options(2.5, 3)


def rules_after(*parts):
    command(*parts)
    return install_rules.cache_info().currsize > 0


def test_rules_for_complex_dtensors_are_installed_only_for_a_complex_model(text, tmp_path):
    workers, common = Workers(2, tmp_path), "--layout fsdp=2 --steps 1 --val-limit 2 --out"
    try:
        real = workers.run(
            rules_after, "train gpt", TINY_GPT, "--data", text, common, tmp_path / "a"
        )
        fno = workers.run(rules_after, "train fno --preset tiny --grid 16", common, tmp_path / "b")
    finally:
        workers.close()
    assert (real, fno) == ([False, False], [True, True])


def test_resumed_preset_still_fits_and_keeps_its_own_precision(text, tmp_path):
    options = words("gpt --preset base", TINY_GPT, "--device cpu --data", text, "--out", tmp_path)
    command("train", options, "--precision fp32 --micro-batch 2 --stop-at 1")
    config = parse_recipe(options, "train")[1]
    assert (config.precision, config.micro_batch) == ("fp32", 32)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", (0.05, 15, "wsd", 0)),
        ("--preset tiny --optim.embedding-ratio 2", (0.05, 2, "wsd", 0)),
        ("--optim.schedule cosine", (0.05, 15, "cosine", 0.1)),
        ("--preset base", (0.02, 1, "cosine", 0.1)),
        ("--model.hidden=1024", (0.02, 1, "cosine", 0.1)),
        ("--model.style gpt2", (0.02, 1, "cosine", 0.1)),
        ("--config tied.toml", (0.02, 1, "cosine", 0.1)),
    ],
)
def test_quick_settings_are_for_small_new_models(options, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tied.toml").write_text("[model]\ntie-embeddings = true")
    config = parse_recipe(["gpt", *options.split()], "train")[1]
    optim = config.optim
    assert (
        config.model.init_std,
        optim.embedding_ratio,
        optim.schedule,
        optim.final_ratio,
    ) == expected
