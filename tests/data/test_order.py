import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from shoal.data.order import shuffled
from shoal.data.samples import evenly, from_each_stride, hold_out


@given(st.integers(1, 300), st.integers(0, 2**40), st.integers(0, 5))
def test_each_epoch_has_every_sample_once(size, seed, epoch):
    assert sorted(shuffled(epoch * size, (epoch + 1) * size, size, seed)) == list(range(size))


@given(st.integers(0, 250), st.integers(0, 50))
def test_any_run_of_the_order_is_computed_alone(start, count):
    expected = shuffled(0, 300, 70, 1)[start : start + count]
    assert shuffled(start, start + count, 70, 1).tolist() == expected.tolist()


def test_far_step_of_a_huge_store_is_uniform():
    places = shuffled(10**15, 10**15 + 5000, 10**12, 0)
    assert stats.kstest(places / 10**12, "uniform").pvalue > 0.01


def test_epochs_and_seeds_are_uncorrelated():
    orders = [np.arange(5000), *shuffled(0, 10_000, 5000, 0).reshape(2, -1)]
    orders.append(shuffled(0, 5000, 5000, 1))
    assert np.abs(np.corrcoef(orders) - np.eye(4)).max() < 0.05


@pytest.mark.parametrize("pick", [evenly, from_each_stride])
@given(st.integers(2, 200), st.floats(0, 0.5))
def test_held_out_samples_and_the_rest_make_up_the_whole(pick, size, share):
    count = max(1, int(size * share))
    rest, held = hold_out(range(size), count, pick)
    assert len(held) == count
    found = [part.to_whole(np.arange(len(part))) for part in (rest, held)]
    assert sorted(np.concatenate(found)) == list(range(size))


def test_labels_that_take_turns_are_all_held_out_and_all_trained_on():
    places = from_each_stride(1000, 100)
    assert (places // 10).tolist() == list(range(100))
    assert 0 < np.bincount(places % 10, minlength=10).min() <= np.bincount(places % 10).max() < 25
