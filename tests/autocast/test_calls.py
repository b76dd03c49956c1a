"""Arguments, results, eager calls and errors."""

import contextlib
import gc
import traceback
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax

import mpjax
from mpjax.fields import ATOMISTIC
from tests.autocast.checks import W, X, error, matmuls

clipped_gradient = jax.custom_vjp(lambda x: x)
clipped_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_results_have_the_output_dtype_except_scalars():
    def fn(x):
        return {"state": x + 1, "loss": x.sum(), "index": x.argmax(0), "phase": x * 1j}

    result = jax.eval_shape(mpjax.autocast(fn, "f32/f16"), X.astype(np.float16))
    dtypes = {name: leaf.dtype.name for name, leaf in result.items()}
    assert dtypes == {"state": "float16", "loss": "float32", "index": "int32", "phase": "complex64"}


def test_values_that_are_not_arrays_pass_through():
    def fn(x, rows, *, name, activation, train, key):
        assert jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
        return activation(x[:rows] @ W) if train else x, name.upper(), None, rows, 0.5

    result, *rest = mpjax.autocast(fn, "f16/f32")(
        X, np.int64(2), name="a", activation=jnp.sin, train=True, key=jax.random.key(0)
    )
    assert rest == ["A", None, 2, 0.5]
    assert error(result, np.sin(X[:2] @ W)) < 3e-3


def test_fields_with_a_role_are_never_narrowed():
    def fn(batch):
        atoms = batch["molecules"][0]
        return {"E": (atoms["Ra"][::-1] @ W).sum(1), "other": atoms["other"] @ W[:, :16]}

    batch = {"molecules": [{"Ra": X, "other": X}]}
    result = jax.jit(mpjax.autocast(fn, "f16/f16", fields=ATOMISTIC))(batch)
    assert error(result["E"], (X[::-1] @ W).sum(1)) < 1e-6
    assert result["other"].dtype == jnp.float16
    assert matmuls(mpjax.autocast(fn, "f16/f16", fields=ATOMISTIC), batch) == {"f32": 1, "f16": 1}


def test_what_an_index_field_gathers_is_no_field():
    def fn(batch):
        return jnp.take(batch["h"], batch["idx_j"], axis=0, mode="clip") @ W

    batch = {"h": X, "idx_j": np.arange(4)}
    assert matmuls(mpjax.autocast(fn, "f16/f32", fields=ATOMISTIC), batch) == {"f16": 1}


def test_an_argument_whose_dtype_the_function_fixes_keeps_it():
    def fn(x, cache):
        return lax.dynamic_update_slice(cache, (x @ W).astype(jnp.bfloat16), (0, 0))

    cache = jnp.ones((64, 32), jnp.bfloat16)
    result = jax.jit(mpjax.autocast(fn, "f16/f32"))(X, cache)
    assert result.dtype == cache.dtype
    assert error(result, fn(X, cache)) < 5e-3


@pytest.mark.thorough
def test_a_stock_lstm_runs_under_f64(x64):
    model, x = linen.RNN(linen.LSTMCell(4)), X[None, :3]
    variables = jax.jit(model.init)(jax.random.key(0), x)
    result = jax.jit(mpjax.wrap(model, "f64/f32").apply)(variables, x)
    assert error(result, jax.jit(model.apply)(variables, x)) < 1e-6


def test_an_eager_call_compiles_once():
    def fn(x, w, rate):
        x, _ = lax.scan(lambda x, _: (jax.nn.relu(x @ w), None), x, length=2)
        x = lax.cond(x.sum() > 0, lambda: x @ w, lambda: x)
        return jax.nn.softmax(x * rate) @ w

    narrow = mpjax.autocast(fn, "bf16/f32")
    with compilations() as first:
        narrow(X, W, 0.5)
    with compilations() as second:
        result = narrow(-X, W, 0.25)
    assert first and not second
    assert error(result, jax.jit(fn)(-X, W, 0.25)) < 2e-2


def test_an_eager_gradient_compiles_once():
    step = jax.grad(mpjax.autocast(lambda w: jnp.sin(jax.nn.relu(X @ w) @ w).sum(), "bf16/f32"))
    step(W)
    with compilations() as seen:
        step(-W)
    assert not seen


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.softplus, clipped_gradient])
def test_an_eager_gradient_of_a_jitted_scan_compiles_once(activation):
    @jax.jit
    def fn(w):
        return lax.scan(lambda x, _: (activation(x @ w), None), X, length=2)[0].sum()

    step = jax.grad(mpjax.autocast(fn, "bf16/f32"))
    step(W)
    with compilations() as seen:
        step(-W)
    assert not seen


@pytest.mark.thorough
@pytest.mark.parametrize("transform", [lambda f: f, jax.grad])
def test_an_eager_call_keeps_no_closed_over_array_alive(transform):
    def call(table):
        def fn(w):
            return lax.scan(lambda x, _: (x @ w + table, None), X @ w + table, length=2)[0].sum()

        transform(mpjax.autocast(jax.jit(fn), "bf16/f32"))(W)
        return weakref.ref(table)

    table = call(jnp.array(X))
    gc.collect()
    assert table() is None


@pytest.mark.parametrize("policy", ["bf16/f32", "f32/f16"])
def test_an_eager_call_lets_go_of_its_arrays_with_no_collection(policy):
    def call(table):
        mpjax.autocast(lambda x: jax.nn.gelu(x @ table) @ table, policy)(X)
        return weakref.ref(table)

    gc.disable()
    try:
        table = call(jnp.array(W))
        assert table() is None
    finally:
        gc.enable()


def test_an_eager_call_sees_a_closure_that_changed():
    factor = 1.0
    fn = mpjax.autocast(
        lambda x: lax.fori_loop(0, 2, lambda _, x: x @ jnp.eye(16) * factor, x), "bf16/f32"
    )
    fn(jnp.ones(16))
    factor = 3.0
    np.testing.assert_array_equal(fn(jnp.ones(16)), 9)


def test_with_jit_disabled():
    fn = mpjax.autocast(jax.jit(lambda x: x @ W), "bf16/f32")
    with jax.disable_jit():
        assert 1e-4 < error(fn(X), X @ W) < 1e-2


def test_no_tracer_leaks():
    fn = mpjax.autocast(lambda w: lax.scan(lambda h, x: (h @ w + x, h), X[0], X)[1], "bf16/f32")
    with jax.checking_leaks():
        assert matmuls(jax.grad(lambda w: fn(w).sum()), W) == {"bf16": 3}


@pytest.mark.parametrize(
    "fn", [lambda x: x if x.sum() > 0 else -x, lambda x: np.sin(x), lambda x: x[x > 0]]
)
def test_what_cannot_be_traced_names_the_line_and_the_way_out(fn):
    line = f"test_calls.py:{fn.__code__.co_firstlineno}"
    with pytest.raises((TypeError, IndexError), match=rf"{line} cannot read.*jnp\.where"):
        mpjax.autocast(fn, "bf16/f32")(X)


def test_the_users_own_error_keeps_its_type_and_traceback():
    def broken(x):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as caught:
        mpjax.autocast(broken, "bf16/f32")(X)
    assert traceback.extract_tb(caught.tb)[-1].name == "broken"


@pytest.mark.parametrize(
    ("args", "kind", "message"),
    [
        (("bf16/f32", jnp.sin), TypeError, "function first"),
        ((jnp.sin, "bf16"), ValueError, "bf16/f32"),
        ((jnp.sin, "f64/f32"), ValueError, "jax_enable_x64"),
    ],
)
def test_bad_arguments_fail_at_once(args, kind, message):
    with pytest.raises(kind, match=message):
        mpjax.autocast(*args)


def sixteen_bit_kernel(x):
    """Refuses f32 while it is traced, as cuDNN's attention does."""
    if x.dtype.itemsize != 2:
        raise NotImplementedError(f"It takes no {x.dtype}.")
    return x * jax.pure_callback(np.sign, x, jax.lax.stop_gradient(x))


@pytest.mark.parametrize("policy", ["bf16/f32", "f16/f32", "bf16/bf16"])
def test_a_kernel_that_takes_only_16_bits_gets_them_from_wide_parameters(policy):
    def loss(w, kernel):
        return mpjax.autocast(lambda w, x: kernel(x @ w) @ w, policy)(w, X).astype(W.dtype).var()

    ours = jax.jit(jax.value_and_grad(lambda w: loss(w, sixteen_bit_kernel)))(W)
    exact = jax.value_and_grad(lambda w: (jnp.abs(X @ w) @ w).var())(W)
    assert ours[1].dtype == jnp.float32 and error(ours, exact) < 0.03


def test_code_that_refuses_f32_and_has_no_kernel_is_not_narrowed_for_it():
    def fn(x):
        if x.dtype == jnp.float32:
            raise TypeError("Not f32.")
        return x.cumsum()

    with pytest.raises(TypeError, match="Not f32"):
        mpjax.autocast(fn, "bf16/f32")(X)
