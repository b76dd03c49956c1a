"""Tests here compile for accelerators with no device. `make compilers` installs what they need."""

import functools

import pytest

from benchmarks import compilers


def _compiler(target, config):
    if not (config.getoption("compile_only") and compilers.is_installed(target)):
        pytest.skip(f"it needs the {target} compiler: run `make compilers`")
    return functools.partial(compilers.compile_for, target)


@pytest.fixture
def h100(pytestconfig):
    """`h100(fn, *args)` compiles `fn` for an H100."""
    return _compiler("h100", pytestconfig)


@pytest.fixture
def v5e(pytestconfig):
    """`v5e(fn, *args)` compiles `fn` for a TPU v5e."""
    return _compiler("v5e", pytestconfig)
