import pytest


def slow_but(quick, cases):
    """`cases` as parameters, of which all but those in `quick` are slow."""
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]
