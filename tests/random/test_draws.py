import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import shoal
from shoal.random.draws import random_words, uniform


def test_words_are_the_published_splitmix64_stream():
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [word % 2**64 for word in random_words(1234567, torch.arange(3)).tolist()] == expected


def test_normal_passes_kolmogorov_smirnov():
    values = shoal.random.normal(1, "weight", (200, 100), std=0.5).flatten()
    assert stats.kstest(values, stats.norm(0, 0.5).cdf).pvalue > 0.01


def test_uniform_passes_kolmogorov_smirnov_for_neighbouring_keys():
    assert stats.kstest(uniform(torch.arange(200), (50,)).flatten(), "uniform").pvalue > 0.01


@given(st.slices(5), st.slices(6), st.slices(7))
def test_a_part_equals_that_part_of_the_whole(first, second, third):
    index = tuple(slice(part.start, part.stop) for part in (first, second, third))
    whole = shoal.random.normal(3, "weight", (5, 6, 7))
    assert torch.equal(shoal.random.normal(3, "weight", (5, 6, 7), index), whole[index])


def test_seed_and_name_each_change_the_draw():
    draws = [shoal.random.normal(*key, (4000,)) for key in ((0, "a"), (1, "a"), (0, "b"))]
    assert (torch.corrcoef(torch.stack(draws)) - torch.eye(3)).abs().max() < 0.05
