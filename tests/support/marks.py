"""Sharing a parametrized test among `make test`, `make test-slow` and `make test-full`."""

import pytest


def slow_except(quick, cases):
    assert set(quick) < set(cases)
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


def full_except(quick, slow, cases):
    assert {*quick, *slow} < set(cases)
    marks = dict.fromkeys(quick, ()) | dict.fromkeys(slow, pytest.mark.slow)
    return [pytest.param(case, marks=marks.get(case, pytest.mark.full)) for case in cases]
