"""Puts single cases of a parametrized test in a longer tier than `make test`."""

import pytest


def integration(*values):
    """A case for `make integration`."""
    return pytest.param(*values, marks=pytest.mark.integration)


def slow(*values):
    """A case for `make test-all`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def integration_except(cases, *quick):
    """The cases of a shared list, of which only those named stay in `make test`."""
    cases = list(cases)
    assert all(case in cases for case in quick), quick
    return [
        case if case in quick else integration(*(case if isinstance(case, tuple) else [case]))
        for case in cases
    ]
