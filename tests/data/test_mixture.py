import numpy as np
import pytest
import torch

from shoal.data.mixture import Mixture
from shoal.data.pairs import Pairs
from tests.runs import TINY_GPT, assert_same_curve, command, refusal


def numbers(start, stop):
    return Pairs((torch.arange(start, stop), torch.arange(start, stop)), torch.float32)


@pytest.mark.parametrize("start", [0, 10**12 + 99_990])
def test_every_stretch_has_the_shares_and_each_corpus_its_own_epochs(start):
    mixture = Mixture([numbers(0, 10), numbers(100, 1100)], [0.75, 0.25])
    indices, epochs = mixture.order(start, start + 400, seed=1)
    parts = [mixture.order(at, at + 8, seed=1)[0] for at in range(start, start + 400, 8)]
    assert np.concatenate(parts).tolist() == indices.tolist()
    values = mixture.batch(indices, epochs)[0].numpy()
    assert values.tolist() == np.where(indices < 10, indices, indices + 90).tolist()
    assert ((values < 10).reshape(-1, 4).sum(1) == 3).all()
    middle = (values < 10) & (epochs == epochs[values < 10][150])
    assert sorted(values[middle]) == list(range(10))
    assert len(set(zip(values, epochs, strict=True))) == 400


@pytest.mark.parametrize(
    "recipe", [f"gpt {TINY_GPT}", "ernie --preset tiny --seq-len 24 --batch 4"]
)
def test_mixture_is_the_same_on_any_layout_and_across_a_resume(on, recipe, text, tmp_path):
    (other := tmp_path / "other.txt").write_text("One. Two, three. Four. " * 60)
    options = f"train {recipe} --steps 4 --precision fp64 --data-weights 1 2 --data", text, other
    command(*options, "--out", tmp_path / "one")
    on(2, command, *options, "--nproc 2 --stop-at 2 --out", tmp_path / "two")
    command(*options, "--out", tmp_path / "two")
    assert_same_curve(tmp_path / "two", tmp_path / "one")
    assert "--data-weights was" in refusal(*options, "--data-weights 1 1 --out", tmp_path / "one")


@pytest.mark.parametrize(
    ("weights", "phrase"), [("1 2", "one weight for each"), ("0", "at least 1 part")]
)
def test_weights_that_do_not_fit_are_refused(weights, phrase, text, tmp_path):
    assert phrase in refusal(
        "train gpt", TINY_GPT, "--data", text, "--data-weights", weights, "--out", tmp_path
    )
