"""Tests here compile for accelerators with no device. `make compilers` installs what they need."""

import functools

import pytest

from benchmarks import compilers


def _compiler(target):
    if not compilers.is_installed(target):
        pytest.skip(f"the {target} compiler is not installed: run `make compilers`")
    return functools.partial(compilers.compile_for, target)


@pytest.fixture
def h100():
    """`h100(fn, *args)` compiles `fn` for an H100."""
    return _compiler("h100")


@pytest.fixture
def v5e():
    """`v5e(fn, *args)` compiles `fn` for a TPU v5e."""
    return _compiler("v5e")
