import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import shoal
from shoal.sparse import Table
from shoal.sparse.storage.initializers import parse_initializer

DISTRIBUTIONS = {
    "truncated_gaussian_random&7&0.5&0.1": stats.truncnorm(-2, 2, 0.5, 0.1),
    "truncated_normal(0, 0.01)": stats.truncnorm(-2, 2, 0, 0.01),
    "truncated_normal(1, 2, 0, inf)": stats.truncnorm(-0.5, math.inf, 1, 2),
    "truncated_normal(0, 1, 2.9, 3.5)": stats.truncnorm(2.9, 3.5),
    "truncated_normal(0, 1, 3.1, inf)": stats.truncnorm(3.1, math.inf),
    "truncated_normal(0, 1, 40, 41)": stats.truncnorm(40, 41),
    "truncated_normal(0, 1, -inf, -9)": stats.truncnorm(-math.inf, -9),
    "normal(1, 3)": stats.norm(1, 3),
    "gaussian_random&0&0&2": stats.norm(0, 2),
    "uniform(-1, 3)": stats.uniform(-1, 4),
    "uniform_random&0&-0.1&0.1": stats.uniform(-0.1, 0.2),
}


@pytest.mark.parametrize("init", DISTRIBUTIONS)
def test_quantiles_are_scipys(init):
    shares = np.array([1e-6, 0.01, 0.3, 0.5, 0.9, 1 - 1e-6])
    actual = parse_initializer(init).quantiles(torch.tensor(shares))
    np.testing.assert_allclose(actual, DISTRIBUTIONS[init].ppf(shares), rtol=1e-8, atol=1e-14)


@pytest.mark.parametrize("init", DISTRIBUTIONS)
def test_rows_through_servers_are_bounded_and_pass_kolmogorov_smirnov(servers, init):
    table = Table(8, init, name="t", servers=servers(2))
    values, (low, high) = table.pull(torch.arange(3000)).double(), DISTRIBUTIONS[init].support()
    assert low <= values.min() and values.max() <= high
    assert stats.kstest(values.flatten(), DISTRIBUTIONS[init].cdf).pvalue > 1e-3
    assert abs(np.corrcoef(values[:-1].flatten(), values[1:].flatten())[0, 1]) < 0.03


@pytest.mark.parametrize("init", [*DISTRIBUTIONS][:6:5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_first_value_ignores_arrival_order_and_shard_count(servers, init, dtype):
    ids = torch.randint(-(2**63), 2**63 - 1, (500,))
    expected = Table(5, init, seed=3, name="t", dtype=dtype).pull(ids)
    for count in (0, 1, 3):
        table = Table(5, init, seed=3, name="t", dtype=dtype, servers=servers(count))
        for some in ids[torch.randperm(500)].split([1, 2, 17, 480]):
            table.pull(some)
        assert torch.equal(table.pull(ids), expected)


def test_seed_name_and_paddles_seed_each_change_the_rows():
    init = "gaussian_random&1&0&1"
    tables = Table(4, init), Table(4, init, seed=1), Table(4, init, name="b")
    rows = [t.pull(torch.arange(9)) for t in (*tables, Table(4, "gaussian_random&2&0&1"))]
    assert torch.stack(rows).unique().numel() == 4 * 4 * 9


@pytest.mark.parametrize("init", ["constant(0.25)", "fill_constant&0.25", "normal(0.25, 0)"])
def test_constant(init):
    assert Table(2, init).pull(torch.tensor([5])).tolist() == [[0.25, 0.25]]


@pytest.mark.parametrize(
    ("init", "phrase"),
    [
        ("norml(0, 1)", "did you mean normal"),
        ("truncated_gaussian_random&0&1", "write truncated_gaussian_random&seed&mean&std"),
        ("normal(0, -1)", "std above 0"),
        ("uniform(1, 0)", "low below the high"),
        ("normal(0, nan)", "not finite"),
    ],
)
def test_bad_string_is_refused(init, phrase):
    with pytest.raises(shoal.ShoalError, match=phrase):
        Table(2, init)


NUMBERS = st.sampled_from(["0", "1", "-2", "1e-320", "1e29", "inf", "-inf", "nan", "", "x"])


@given(
    st.sampled_from(["truncated_normal({})", "normal({})", "uniform({})", "gaussian_random&{}"]),
    st.lists(st.lists(NUMBERS, min_size=2, max_size=4), min_size=20, max_size=20),
)
def test_any_string_gives_finite_rows_or_a_refusal(form, arguments):
    for numbers in arguments:
        try:
            table = Table(3, form.format(("&" if "&" in form else ",").join(numbers)))
        except shoal.ShoalError:
            continue
        assert table.pull(torch.arange(20)).isfinite().all()
