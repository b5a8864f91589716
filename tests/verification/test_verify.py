import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

import shoal
from shoal.cli.verify import _record, verification_spec
from shoal.distributed.rendezvous import Place
from shoal.verification.steps import compare
from tests.closeness import assert_tensors_equal
from tests.runs import TINY_GPT, assert_same_curve, command, metrics, refusal, weights, words
from tests.verification.faults import Scaled

FAULTS = Path(__file__).with_name("faults.py")
DIGITS = Path(__file__).parents[2] / "examples" / "digits.py"


def on_the_layout(arguments, folder):
    spec = verification_spec(arguments, folder, Place.from_environment())
    return compare(spec, shoal.init(str(spec.layout), device="cpu"), folder)


@pytest.fixture
def verified(on, tmp_path):
    def report(recipe, layout, *options):
        arguments = words([recipe], "--device cpu --layout", layout, *options)
        _record(arguments, tmp_path)
        return on(layout, on_the_layout, arguments, tmp_path)[0]

    return report


@pytest.mark.integration
def test_function_raises_with_the_parameter_the_ratio_and_the_table():
    with pytest.raises(AssertionError) as caught:
        shoal.verify(Scaled, "dp=2", "--device", "cpu")
    finding, *table = str(caught.value).splitlines()
    assert finding.startswith("dp=2 does not follow one process")
    assert finding.endswith("the gradient of 0.weight at step 1 is 2.00× too large.")
    assert any(row.startswith("0.weight") and row.endswith("DIFFERS") for row in table)


@pytest.mark.parametrize(
    ("recipe", "layout", "finding"),
    [
        ("Unreduced", "dp=2", ("the gradient of 2.bias at step 1", "never reduced")),
        ("PerRank", "fsdp=2", ("the initial value of 2.weight", "depends on the rank")),
        ("PerRank", "tp=2", ("the initial value of 2.weight", "depends on the rank")),
    ],
)
def test_planted_fault_is_named(verified, recipe, layout, finding):
    report = verified(f"{FAULTS}:{recipe}", layout)
    assert report.first_difference.startswith(finding[0])
    assert finding[1] in report.first_difference


def test_torchs_own_draws_are_explained(verified):
    report = verified(f"{FAULTS}:Noisy", "dp=2")
    assert report.first_difference is not None
    assert "draws from torch's generator" in report.table()


@pytest.mark.parametrize("layout", ["dp=2", "fsdp=2", "tp=2", "pp=2"])
def test_digits_example_verifies(verified, layout):
    report = verified(f"{DIGITS}:Digits", layout)
    assert (report.first_difference, report.notes, report.precision) == (None, [], "fp64")


@pytest.mark.parametrize("precision", ["fp64", "fp32"])
def test_built_in_recipes_verify(verified, text, precision):
    options = "--model.style gpt2 --recompute --precision", precision, "--data", text
    assert verified("gpt", "tp=2,pp=2", TINY_GPT, *options).first_difference is None
    assert verified("ctr", "fsdp=2", "--batch 32 --precision", precision).first_difference is None


def test_users_recipe_learns_resumes_evaluates_and_exports(on, tmp_path, capsys):
    assert len(DIGITS.read_text().splitlines()) < 60
    arguments = words(
        "train",
        [f"{DIGITS}:Digits"],
        "--steps 40 --batch 32 --precision fp64 --val-share 0.1 --out",
    )
    command(arguments, tmp_path / "one")
    for layout, stop in (("pp=2", 5), ("dp=2", 10), ("dp=1", 40)):
        on(layout, command, arguments, tmp_path / "split", f"--layout {layout} --stop-at {stop}")
    assert_same_curve(tmp_path / "split", tmp_path / "one", 1e-7)
    command("eval", tmp_path / "split")
    scores = json.loads(capsys.readouterr().out)
    assert (
        scores["val_accuracy"] == metrics(tmp_path / "one", "val_loss")[-1]["val_accuracy"] > 0.85
    )
    command("export", tmp_path / "split", "--out", tmp_path / "model")
    assert_tensors_equal(
        load_file(tmp_path / "model" / "model.safetensors"), weights(tmp_path / "one"), 1e-6
    )


@pytest.mark.parametrize(
    ("recipe", "options", "phrase"),
    [
        (f"{FAULTS}:Suond", "", "did you mean Sound"),
        ("missing.py:Sound", "", "missing.py does not exist"),
        (
            f"{FAULTS}:Sound",
            "--layout pp=2",
            "On 2 process(es), 'dp=2', 'fsdp=2' or 'tp=2' would work.",
        ),
        (f"{FAULTS}:Sound", "--recompute experts", "finds nothing to recompute"),
        (f"{FAULTS}:Sound", "", "has no layout to check"),
    ],
)
def test_mistake_is_named(recipe, options, phrase):
    assert phrase in refusal("verify", [recipe], options)
