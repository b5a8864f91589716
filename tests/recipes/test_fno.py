"""The fno recipe: its solvers, its layers, its layouts and its files."""

import math
import sys

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from safetensors.torch import load_file
from scipy.sparse.linalg import spsolve

from shoal.nn.spectral import SpectralConv
from shoal.recipes.fno import burgers, darcy
from tests.runs import assert_same_curve, command, metrics, refusal, weights
from tests.tiers import integration

TINY = "train fno --model.hidden 6 --model.layers 2 --model.modes 3 --batch 5"


def test_burgers_solver_matches_cole_hopf():
    start, end = (fields[:, 0] for fields in burgers(4, grid=2048))
    x, k = np.arange(2048) * 2 * math.pi / 2048, np.arange(1025)
    potential = np.fft.irfft(np.fft.rfft(start) / (1j * np.maximum(k, 1)))
    # u(x, 1) is the mean of x - y, weighted by the heat kernel times exp(-potential(y) / 2 nu).
    gaps = x[::8, None] - np.concatenate([x - 2 * math.pi, x, x + 2 * math.pi])
    for sample, solved in zip(potential, end, strict=True):
        weight = np.exp(-(gaps**2 / 2 + np.tile(sample, 3)) / 0.2)
        exact = (gaps * weight).sum(1) / weight.sum(1)
        assert np.linalg.norm(solved[::8] - exact) < 1e-5 * np.linalg.norm(exact)


def test_burgers_starts_have_the_stated_variance(monkeypatch):
    monkeypatch.setattr(sys.modules[burgers.__module__], "solve", lambda spectrum: spectrum)
    expected = sum(625 / (k**2 + 25) ** 2 for k in range(1, 1000)) / math.pi
    assert burgers(2000)[0].var() == pytest.approx(expected, rel=0.03)


def test_darcy_solver_matches_a_direct_solve():
    (a,), (u,) = (fields[0] for fields in darcy(1, grid=20))
    step, inner = sp.diags([-1.0, 1.0], [0, 1], (19, 20)), sp.eye(20).tocsr()[1:-1]
    operator = sum(
        gradient.T @ sp.diags(abs(gradient) @ a.ravel() / 2) @ gradient
        for gradient in (sp.kron(step, sp.eye(20)), sp.kron(sp.eye(20), step))
    )
    interior = sp.kron(inner, inner)
    exact = spsolve((interior @ operator @ interior.T).tocsc(), np.full(18 * 18, 1 / 19**2))
    assert set(a.ravel()) == {3, 12}
    np.testing.assert_allclose(u.ravel(), interior.T @ exact, atol=1e-11)


def test_spectral_layer_multiplies_the_lowest_frequencies():
    layer, x = SpectralConv(2, modes=3, dims=2), torch.randn(4, 2, 9, 8)
    torch.nn.init.normal_(layer.weight)
    spectrum, weight = np.fft.rfft2(x.numpy(), (10, 11)), layer.weight.detach().numpy()
    out = np.zeros_like(spectrum)
    for row in range(-3, 3):
        for column in range(3):
            out[:, :, row, column] = spectrum[:, :, row, column] @ weight[column, row + 3]
    expected = np.fft.irfft2(out, (10, 11))[:, :, :9, :8]
    np.testing.assert_allclose(layer(x, (9, 8), (10, 11)).detach(), expected, atol=1e-5)


def saved(path, x, y):
    np.savez(path, x=x, y=y)
    return path


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    """For each kind of data, the options of a run, and that run in one process."""
    folder, found = tmp_path_factory.mktemp("fno"), {}
    for name, pairs in {"even": darcy(20, 8), "odd": darcy(20, 9), "line": burgers(20, 15)}.items():
        options = [TINY, "--precision fp64 --steps 6 --data", saved(folder / f"{name}.npz", *pairs)]
        command(*options, "--out", folder / name)
        found[name] = options, folder / name
    return found


@pytest.mark.parametrize("data", [integration("even"), "odd", integration("line")])
@pytest.mark.parametrize(
    ("first", "then"),
    [("dp=2", "fsdp=2"), ("fsdp=2", "tp=2"), ("tp=2", "dp=2,tp=2"), ("dp=2,tp=2", "dp=1"),
     ("tp=2,pp=2", "fsdp=2,tp=2")],
)  # fmt: skip
def test_layouts_follow_one_process_and_resume_on_each_other(
    on, references, tmp_path, data, first, then
):
    options, reference = references[data]
    on(first, command, *options, f"--layout {first} --stop-at 3 --out", tmp_path)
    on(then, command, *options, f"--layout {then} --out", tmp_path)
    assert_same_curve(tmp_path, reference)
    assert weights(tmp_path)["blocks.0.spectral.weight"].dtype == torch.complex128


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_keeps_the_weights_complex_and_the_curve_close(
    on, references, tmp_path, precision
):
    options, reference = references["odd"]
    on(2, command, *options, f"--precision {precision} --layout tp=2 --out", tmp_path)
    assert weights(tmp_path)["blocks.0.spectral.weight"].dtype == torch.complex64
    for key in ("loss", "grad_norm"):
        assert metrics(tmp_path)[0][key] == pytest.approx(metrics(reference)[0][key], rel=0.03)
    assert weights(tmp_path)["blocks.0.spectral.weight"].isfinite().all()


def test_learns_an_operator_that_carries_over_to_a_finer_grid(tmp_path):
    x, y = burgers(240, grid=128)
    options = "train fno --preset tiny --model.periodic --steps 250 --optim.lr 0.02 --data"
    command(
        options,
        saved(tmp_path / "a.npz", x[:220, :, ::2], y[:220, :, ::2]),
        "--out",
        tmp_path / "run",
    )
    np.savez_compressed(tmp_path / "fine.npz", x=x[220:, 0])
    command(
        "predict", tmp_path / "run", "--data", tmp_path / "fine.npz", "--out", tmp_path / "y.npz"
    )
    errors = np.linalg.norm(np.load(tmp_path / "y.npz")["y"] - y[220:], axis=2)
    assert (errors / np.linalg.norm(y[220:], axis=2)).mean() < 0.2


def test_built_in_data_is_solved_when_there_is_none(tmp_path):
    command(TINY, "--problem darcy --grid 7 --steps 1 --out", tmp_path)
    _, scores = metrics(tmp_path, "val_loss")
    assert scores["val_relative_l2"] == pytest.approx(scores["val_loss"])


def test_export_keeps_complex128_as_pairs(references, tmp_path):
    command("export", references["odd"][1], "--out", tmp_path)
    name = "blocks.1.spectral.weight"
    exported = torch.view_as_complex(load_file(tmp_path / "model.safetensors")[name])
    assert torch.equal(exported, weights(references["odd"][1])[name])


GOOD = np.ones((6, 1, 8))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": GOOD, "u": GOOD}, "no array x, only a, u"),
        ({"x": GOOD, "y": GOOD[:5]}, "may differ only in their channels"),
        ({"x": GOOD * 1j, "y": GOOD}, "x is complex"),
        ({"x": GOOD, "y": GOOD * np.nan}, "y[0] has a value that is not finite"),
        ({"x": GOOD.astype(object), "y": GOOD}, "values of type object"),
        ({"x": np.ones((6, 1, 4, 4, 4)), "y": GOOD}, "x has shape (6, 1, 4, 4, 4)"),
        ({"x": np.ones((6, 8, 1)), "y": np.ones((6, 8, 1))}, "x has a grid of (1,)"),
    ],
)
def test_a_bad_file_is_named(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    refused = refusal(TINY, "--data", tmp_path / "bad.npz", "--out", tmp_path / "run")
    assert message in refused
    assert "bad.npz" in refused


def test_predict_refuses_fields_of_another_kind(references, tmp_path):
    data = saved(tmp_path / "line.npz", GOOD, GOOD)
    refused = refusal("predict", references["odd"][1], "--data", data, "--out", tmp_path / "y.npz")
    assert "make it (samples, 1, rows, columns)" in refused
