"""Sharing a parametrized test between `make test` and `make test-slow`."""

import pytest


def slow_except(quick, cases):
    assert set(quick) < set(cases)
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]
