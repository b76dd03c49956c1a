"""Tracing leaves the warnings of other threads alone."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest

import mpjax

X = jax.ShapeDtypeStruct((32, 32), jnp.float32)
PATIENCE = 60


def trace_pausing(itemsize, pause):
    """Calls `pause` inside the trace whose arrays have that many bytes."""

    def fn(w, x):
        if x.dtype.itemsize == itemsize:
            pause()
        return jnp.tanh(x @ w) @ w

    narrow = X.update(dtype=jnp.bfloat16)  # Widening it makes the wide trace a strict one.
    jax.eval_shape(mpjax.autocast(fn, "bf16/f32"), X, narrow)


@pytest.mark.parametrize("itemsize", [2, 4], ids=["the narrow trace", "the wide trace"])
def test_overlapping_traces_leave_the_filters_as_they_were(itemsize):
    entered, overlapped = threading.Event(), threading.Event()
    before = list(warnings.filters)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(
            trace_pausing, itemsize, lambda: (entered.set(), overlapped.wait(PATIENCE))
        )
        assert entered.wait(PATIENCE)
        trace_pausing(itemsize, lambda: (overlapped.set(), first.result(PATIENCE)))
    assert warnings.filters == before


@pytest.mark.parametrize("itemsize", [2, 4], ids=["the narrow trace", "the wide trace"])
def test_another_threads_warning_is_neither_silenced_nor_raised(itemsize):
    def warn():
        warnings.warn_explicit("elsewhere", FutureWarning, "a.py", 1, module="jax.a")

    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trace_pausing(itemsize, lambda: pool.submit(warn).result(PATIENCE))
    assert {str(each.message) for each in caught} == {"elsewhere"}
