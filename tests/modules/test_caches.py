"""KV caches are held in bf16, and state that accumulates is not."""

import functools

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mpjax
from tests.autocast.checks import error
from tests.modules.helpers import KEY, abstract_init, dtypes, init

LENGTH = 5
TOKENS = np.random.default_rng(0).normal(size=(LENGTH, 1, 1, 16)).astype(np.float32)
WHOLE = np.zeros((1, LENGTH, 16), np.float32)
EXACT = {"xla_allow_excess_precision": False}


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return x + nn.MultiHeadAttention(2, decode=True)(x), None


class Latent(nn.Module):
    """A cache with a name of its own, beside state that is summed and a cache that is rotated."""

    @nn.compact
    def __call__(self, x, _=None):
        names = ("latent", "total", "k", "v")
        latent, total, k, v = (self.variable("cache", n, jnp.zeros, (LENGTH, 16)) for n in names)
        h = nn.Dense(16)(x)[0]
        for cache in (latent, k, v):
            cache.value = jnp.concatenate([cache.value[1:], h])
        total.value += h
        keys = nn.Dense(16)(latent.value) + nn.Dense(16)(total.value) + jnp.sin(k.value)
        return nn.softmax(h @ keys.T) @ v.value, None


def stack(layer):
    axes = {"params": 0, "cache": 0}
    return nn.scan(layer, variable_axes=axes, split_rngs={"params": True}, length=3)()


def widened(tree):
    return jax.tree.map(lambda x: x.astype("float32") if x.dtype.itemsize == 2 else x, tree)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("module", "x", "policy"),
    [
        (Layer(), WHOLE, "bf16/f32"),
        (stack(Layer), WHOLE, "bf16/f32"),
        (Latent(), TOKENS[0], "bf16/f32"),
    ],
    ids=["flax", "scanned", "own"],
)
def test_linen_decodes_as_from_an_f32_cache(module, x, policy):
    model = mpjax.wrap(module, policy)
    variables = init(model, x, None)

    def step(cache, token):
        (y, _), state = model.apply({**variables, "cache": cache}, token, None, mutable="cache")
        return state["cache"], y

    decode = jax.jit(lambda cache: jax.lax.scan(step, cache, TOKENS), compiler_options=EXACT)
    (narrow, ys), (wide, expected) = map(decode, (variables["cache"], widened(variables["cache"])))
    assert mpjax.get_policy(policy).compute_dtype.name in dtypes(narrow)
    assert dtypes(wide) <= {"float32", "int32"}
    np.testing.assert_array_equal(ys, expected)
    text = jax.jit(step).trace(narrow, TOKENS[0]).lower(lowering_platforms=("cuda",)).as_text()
    assert f"{LENGTH}x2x8xf32" not in text


@pytest.mark.thorough
@pytest.mark.parametrize("module", [Layer(), stack(Layer)], ids=["flax", "scanned"])
def test_a_cache_that_is_given_in_f16_has_no_wide_copy(module):
    model = mpjax.wrap(module, "f16/f32")
    variables = init(model, WHOLE, None)

    def decode(model, cache):
        def step(cache, token):
            (y, _), state = model.apply({**variables, "cache": cache}, token, None, mutable="cache")
            return state["cache"], y

        return jax.lax.scan(step, cache, TOKENS)

    narrow = mpjax.get_policy("f16/f32").cast_to_compute(variables["cache"])
    ours = jax.jit(functools.partial(decode, model), compiler_options=EXACT)
    cache, ys = ours(narrow)
    assert dtypes(cache) == {"float16", "int32"}
    assert error(ys, decode(module, variables["cache"])[1]) < 3e-3
    text = ours.trace(narrow).lower(lowering_platforms=("cuda",)).as_text()
    assert f"{LENGTH}x2x8xf32" not in text


@pytest.mark.thorough
def test_a_new_cache_has_f32s_range_under_f16():
    plain = nn.MultiHeadAttention(2, decode=True)
    variables = init(model := mpjax.wrap(plain, "f16/f32"), WHOLE)
    found, expected = (m.apply(variables, 1e6 * TOKENS[0], mutable="cache") for m in (model, plain))
    assert error(found, expected) < 3e-3


@pytest.mark.parametrize(
    "join",
    [lambda a, b: jnp.concatenate([a, b]), lambda a, b: a.astype("f").at[:1].set(b)],
    ids=["concatenated", "set"],
)
def test_what_is_joined_to_an_f16_argument_keeps_its_range(join):
    def fn(memory, x, w):
        return join(memory, x) @ w

    args = jnp.ones((4, 16), jnp.float16), 1e6 * TOKENS[0, 0], jnp.eye(16)
    assert error(jax.jit(mpjax.autocast(fn, "f16/f32"))(*args), fn(*args)) < 1e-3


def test_what_is_read_wide_stays_wide_whatever_its_name():
    cache = abstract_init(mpjax.wrap(Latent(), "bf16/bf16"), TOKENS[0])["cache"]
    assert {name for name, x in cache.items() if x.dtype == jnp.bfloat16} == {"latent", "v"}


@pytest.mark.parametrize(
    ("policy", "rules"),
    [("f32/bf16", None), ("bf16/f32", {nn.MultiHeadAttention: "f32/f32"}), ("f16/f16", None)],
)
def test_only_bf16_attention_has_a_narrow_cache(policy, rules):
    cache = abstract_init(mpjax.wrap(Layer(), policy, rules), WHOLE)["cache"]
    assert dtypes(cache) == {"float32", "int32"}


def test_nnx_decodes_as_from_an_f32_cache():
    attention = nnx.MultiHeadAttention(2, 16, decode=True, rngs=nnx.Rngs(KEY))
    model = mpjax.wrap(attention, "bf16/f32")
    model.init_cache(WHOLE.shape)
    graph, cache, rest = nnx.split(model, nnx.Cache, ...)

    def step(cache, token):
        model = nnx.merge(graph, cache, rest, copy=True)
        y = model(token)
        return nnx.state(model, nnx.Cache), y

    decode = jax.jit(lambda cache: jax.lax.scan(step, cache, TOKENS), compiler_options=EXACT)
    (narrow, ys), (wide, expected) = decode(cache), decode(widened(cache))
    assert (dtypes(narrow), dtypes(wide)) == ({"bfloat16", "int32"}, {"float32", "int32"})
    np.testing.assert_array_equal(ys, expected)
    text = jax.jit(step).trace(cache, TOKENS[0]).lower(lowering_platforms=("cuda",)).as_text()
    assert f"{LENGTH}x2x8xf32" not in text


def test_nnx_narrows_only_a_pair_of_keys_and_values():
    names = ("k_cache", "v_cache", "kv", "k_sum", "key", "ssm_state")
    model = nnx.Dict({name: nnx.Cache(jnp.zeros((2, 4))) for name in names})
    wrapped = mpjax.wrap(model, "bf16/bf16")
    assert {name for name in names if wrapped[name].dtype == jnp.bfloat16} == set(names[:2])


def nnx_table(start, policy):
    class Table(nnx.Module):
        def __init__(self):
            self.keys, self.values = nnx.Cache(start()), nnx.Cache(start())

    return nnx.state(mpjax.wrap(Table(), policy))


def nnx_late_table(start, policy):
    class Table(nnx.Module):
        def init_cache(self):
            self.keys, self.values = nnx.Cache(start()), nnx.Cache(start())

    model = mpjax.wrap(Table(), policy)
    model.init_cache()
    return nnx.state(model)


def linen_table(start, policy):
    class Table(nn.Module):
        @nn.compact
        def __call__(self):
            for name in ("keys", "values"):
                self.variable("cache", name, start)

    return mpjax.wrap(Table(), policy).init(KEY)


def haiku_table(start, policy):
    def table():
        for name in ("k_cache", "v_cache"):
            hk.get_state(name, (2, 4), init=lambda *_: start())

    return mpjax.wrap(hk.transform_with_state(table), policy).init(KEY)[1]


STARTS = {
    "zeros": lambda: jnp.zeros((2, 4)),
    "mapped zeros": lambda: jax.vmap(lambda _: jnp.zeros(4))(jnp.arange(2)),
    "NumPy's zeros": lambda: jnp.asarray(np.zeros((2, 4), np.float32)),
    "digits": lambda: jnp.full((2, 4), 1001.0),
    "range": lambda: jnp.zeros((2, 4)).at[1, 1].set(100001.0),
    "random": lambda: jax.random.normal(KEY, (2, 4)),
}


@pytest.mark.parametrize("build", [nnx_table, nnx_late_table, linen_table, haiku_table])
@pytest.mark.parametrize("policy", ["bf16/f32", "f16/f16"])
def test_a_cache_keeps_its_starting_values(build, policy):
    for name, start in STARTS.items():
        make = functools.partial(build, start, policy)
        dtype = "bfloat16" if "zeros" in name and policy == "bf16/f32" else "float32"
        assert dtypes(jax.eval_shape(make)) == {dtype}, name
        for cache in jax.tree.leaves(make()):
            assert cache.dtype == dtype
            np.testing.assert_array_equal(cache.astype(jnp.float32), start())


def test_an_abstract_cache_stays_wide_for_what_is_restored_into_it():
    abstract = nnx.eval_shape(lambda: nnx.Dict({n: nnx.Cache(jnp.ones((2, 4))) for n in "kv"}))
    assert dtypes(nnx.state(mpjax.wrap(abstract, "bf16/f32"))) == {"float32"}


def test_a_linen_cache_that_is_multiplied_and_returned_stays_wide():
    class Table(nn.Module):
        @nn.compact
        def __call__(self, x):
            table = self.variable("cache", "table", jnp.full, (16, 16), 1001.0).value
            return nn.Dense(16)(table) + x, table[0]

    model = mpjax.wrap(Table(), "bf16/f32")
    assert (model.apply(init(model, WHOLE[0, 0]), WHOLE[0, 0])[1] == 1001).all()


@pytest.mark.parametrize(("is_projected", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_a_call_that_only_writes_rounds_only_a_layers_results(is_projected, dtype):
    class Prefill(nnx.Module):
        def __init__(self):
            self.layer = nnx.Linear(16, 16, rngs=nnx.Rngs(0))
            self.k, self.v = (nnx.Cache(jnp.zeros((4, 16))) for _ in "kv")

        def __call__(self, x):
            row = (self.layer(x) if is_projected else x)[0]
            self.k.set_value(self.k[...].at[0].set(row.astype(self.k.dtype)))

    model = mpjax.wrap(Prefill(), "bf16/f32")
    model(jnp.full((1, 16), 1001.0))
    assert (model.k.dtype, model.v.dtype) == (dtype, "bfloat16")
    assert is_projected or model.k[0, 0] == 1001


STEPS = 600  # In bf16 a sum of ones stalls at 256.
UPDATES = {
    "sum": lambda old, x: old + x,
    "average": lambda old, x: 0.999 * old + 0.001 * x,
    "cast": lambda old, x: old + x.astype(old.dtype),
    "one row": lambda old, x: old.at[0].set(old[0] + x[0]),
    "matmul": lambda old, x: jnp.dot(old, jnp.eye(16), precision="highest") + x,
}


@pytest.mark.parametrize(
    ("read", "dtype"),
    [
        (lambda k, x: x @ k.T, "bfloat16"),
        (lambda k, x: jnp.sin(k), "float32"),
        (lambda k, x: k[0], "float32"),
        (lambda k, x: jnp.dot(x, k.T, precision="highest"), "float32"),
        (lambda k, x: x @ k.at[1].apply(jnp.sin).T, "float32"),
    ],
    ids=["matmul", "sin", "returned", "wide matmul", "apply"],
)
def test_nnx_keeps_a_cache_narrow_only_for_matmuls(read, dtype):
    class Reader(nnx.Module):
        def __init__(self):
            self.k, self.v = (nnx.Cache(jnp.zeros((4, 16))) for _ in "kv")

        def __call__(self, x):
            self.k.set_value(self.k[...].at[0].set(x[0].astype(self.k.dtype)))
            return read(self.k[...], x)

    def step(model):
        return model(TOKENS[0, 0]), model.k.get_raw_value()

    assert nnx.eval_shape(lambda: step(mpjax.wrap(Reader(), "bf16/f32")))[1].dtype == dtype


def nnx_sums(update):
    class Sums(nnx.Module):
        def __init__(self):
            self.k_cache, self.v_cache = (nnx.Cache(jnp.zeros((1, 16))) for _ in "kv")

        def __call__(self, x):
            self.k_cache.set_value(self.k_cache[...].at[0].set(x[0]))
            self.v_cache.set_value(update(self.v_cache[...], x))

    graph, state = nnx.split(mpjax.wrap(Sums(), "bf16/f32"))

    def step(state, x):
        model = nnx.merge(graph, state, copy=True)
        model(x)
        return nnx.state(model)

    return step, state


def linen_sums(update):
    class Sums(nn.Module):
        @nn.compact
        def __call__(self, x):
            is_made = self.has_variable("cache", "k")
            k, v = (self.variable("cache", name, jnp.zeros, (1, 16)) for name in "kv")
            if is_made:  # As in Flax's attention, a step takes a shorter input than `init`.
                k.value, v.value = k.value.at[0].set(x[0]), update(v.value, x.reshape(1, 16))

    model = mpjax.wrap(Sums(), "bf16/f32")
    return lambda state, x: model.apply(state, x, mutable="cache")[1], init(model, WHOLE[0])


def haiku_sums(update):
    def sums(x):
        k, v = (hk.get_state(name, (1, 16), init=jnp.zeros) for name in ("k_cache", "v_cache"))
        hk.set_state("k_cache", k.at[0].set(x[0]))
        hk.set_state("v_cache", update(v, x))

    model = mpjax.wrap(hk.transform_with_state(sums), "bf16/f32")
    return lambda state, x: model.apply({}, state, None, x)[1], init(model, WHOLE[0, :1])[1]


def sums_under_autocast(update):
    """The function's results are 16 bits wide, and one of them reads the sum."""
    step, state = nnx_sums(update)
    arrays, structure = jax.tree.flatten(state)

    def with_result(arrays, row):  # An f32 argument of the sum's shape would keep it wide.
        arrays = jax.tree.leaves(step(structure.unflatten(arrays), row[None]))
        return arrays, jnp.tanh(arrays[1]).sum(0)

    return lambda arrays, x: mpjax.autocast(with_result, "bf16/bf16")(arrays, x[0])[0], arrays


@pytest.mark.parametrize(
    ("build", "update"),
    [
        *((nnx_sums, name) for name in UPDATES),
        (linen_sums, "sum"),
        (haiku_sums, "average"),
        (sums_under_autocast, "average"),
    ],
)
def test_what_is_named_as_a_cache_but_accumulates_does_not_stall(build, update):
    (step, state), x = build(UPDATES[update]), jnp.ones((1, 16))

    def repeated(step, state):
        loop = jax.jit(jax.lax.fori_loop, static_argnums=(0, 1, 2), compiler_options=EXACT)
        return loop(0, STEPS, lambda _, state: step(state, x), state)

    keys, values = jax.tree.leaves(repeated(step, state))
    assert keys.dtype == jnp.float32, "no matmul has made or read them"
    np.testing.assert_allclose(values, repeated(UPDATES[update], 0 * x), rtol=1e-5)
