"""What the tests of the adapters share."""

import jax
import pytest

from mpjax._jaxpr.control import read


def operations(fn, *args):
    """The name of each operation of `fn`, at any depth."""
    return [node.name for node, _ in read(jax.make_jaxpr(fn)(*args)).walk()]


def slow_but(quick, cases):
    """`cases` as parameters, of which all but those in `quick` are slow."""
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]
