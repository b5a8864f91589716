"""The loops over table rows and click rows, against NumPy, torch and plain Python."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from shoal.data.tabular.batches import Coding, batch_of, signed_logarithms, unpadded
from shoal.data.tabular.scanning import ids_of_cells
from shoal.sparse.storage.bags import pool, spread


def test_logarithms_keep_sign_and_nan():
    values = np.append(np.arange(-5000, 5000, 0.5), [-0.0, 1e-300, 1e300, np.nan]).reshape(-1, 4)
    expected = np.copysign(np.log1p(np.abs(values)), values).astype(np.float32)
    np.testing.assert_array_equal(signed_logarithms(values), expected)


@pytest.mark.parametrize("size", [0, 1, 40])
def test_batch_of_ragged_rows(threads, size):
    draws = np.random.default_rng(0)
    counts = draws.integers(0, 3, (30, 3)).astype(np.uint16)
    bounds = np.append(0, counts.sum(1, dtype=np.int64).cumsum())
    ids, chosen = draws.integers(1, 2**63, bounds[-1]), draws.integers(0, 30, size)
    numbers = np.where(draws.random((30, 2)) < 0.3, np.nan, draws.normal(size=(30, 2))).astype("f4")
    scales = np.array([[0.5, -1], [0.25, 2]], np.float32)
    edges, hours = np.array([[np.inf] * 2, [-0.5, 1]]), np.where(chosen % 4, chosen, np.nan)
    coding = Coding(scales, edges, np.array([0, 0, 0, 64, 128]), np.array([0, 7, 0, 9, 0]))
    padded, sizes, flagged = batch_of(
        (ids, bounds, counts, numbers), chosen, coding, hours[:, None], 1.5
    )

    def cells_of(row):
        own = np.split(ids[bounds[row] : bounds[row + 1]], counts[row, :2].cumsum())
        first, second, third = (cell.tolist() for cell in own)
        bucket = 9 if np.isnan(numbers[row, 1]) else 64 + np.digitize(numbers[row, 1], edges[1])
        return first, second or [7], third, [bucket], [128 + row] * bool(row % 4)

    rows = [[each for cell in cells_of(row) for each in cell] for row in chosen]
    assert padded.tolist() == [row + [0] * (padded.shape[1] - len(row)) for row in rows]
    assert sizes.tolist() == [[*map(len, cells_of(row))] for row in chosen]
    standard = ((numbers[chosen] - scales[0]) / scales[1]).clip(-1.5, 1.5)
    np.testing.assert_array_equal(flagged, np.hstack([np.nan_to_num(standard), np.isnan(standard)]))
    present = unpadded(torch.from_numpy(padded), torch.from_numpy(sizes).sum(1))
    assert present.tolist() == [each for row in rows for each in row]


def test_pool_and_spread_on_threads(threads):
    rows, places, weights = torch.randn(9, 11), torch.randint(9, (50,)).int(), torch.randn(50)
    bounds = torch.tensor([0, 0, 7, 8, 8, 30, 41, 50])
    expected = F.embedding_bag(places, rows, bounds[:-1], mode="sum", per_sample_weights=weights)
    arrays = [tensor.numpy() for tensor in (rows, places, bounds, weights)]
    torch.testing.assert_close(torch.from_numpy(pool(*arrays, threads=True)), expected)
    assert spread(*arrays[:2], threads=True).tolist() == rows[places].tolist()


def stored_id(text):
    """Saved tables are keyed by this, so it may never change."""

    def scrambled(word):
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        return word ^ word >> 31

    state = scrambled(len(text))
    for start in range(0, len(text), 8):
        state = scrambled(state ^ int.from_bytes(text[start : start + 8], "little"))
    return state


@given(st.lists(st.from_regex(rb"[0-9]{0,12}[#a\xe9][!-@]{0,12}", fullmatch=True), min_size=1))
def test_id_of_a_text_is_the_same_wherever_it_lies(texts):
    offsets = np.cumsum([0, *map(len, texts)]).astype(np.int32)
    ids, _ = ids_of_cells(offsets, np.frombuffer(b"".join(texts), np.uint8), -1)
    assert ids.view(np.uint64).tolist() == list(map(stored_id, texts))
