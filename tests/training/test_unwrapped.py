"""What runs under `jax.value_and_grad` runs under mpjax's."""

import gc

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P, export, lax
from jax.experimental import io_callback
from jax.sharding import AxisType

import mpjax
from tests.autocast.checks import BUDGET, W, X, error, normal, strict
from tests.autocast.test_effects import (
    assert_as_without,
    layer,
    stash,
    under,
    value_and_grad,
)
from tests.devices import make_mesh
from tests.random_programs.check import small_thresholds
from tests.training.test_rescaling import RULES, with_rule
from tests.zoo import families

COMPILES = {"jit": strict, "eager": lambda fn: fn}


class Counted:
    def __init__(self, key):
        self.key, self.count = key, jnp.zeros((), int)

    def __next__(self):
        self.count += 1
        return jax.random.fold_in(self.key, self.count)


class Split:
    def __init__(self, key):
        self.key = jax.random.key_data(key)

    def __next__(self):
        self.key, key = jax.random.split(self.key)
        return key


@pytest.mark.thorough
@pytest.mark.parametrize("compile", COMPILES)
@pytest.mark.parametrize("sequence", [Counted, Split, hk.PRNGSequence])
def test_a_loss_may_advance_a_sequence_of_keys(sequence, compile):
    def program(policy):
        def steps(w, key):
            keys = sequence(key)

            def loss(w):
                return (under(policy, layer)(w, jax.random.normal(next(keys), X.shape)) ** 2).mean()

            results = [value_and_grad(policy, loss)(w) for _ in range(2)]
            return results, jax.random.normal(next(keys))

        return COMPILES[compile](steps)(W, jax.random.key(0))

    assert_as_without(program, "f16/f32")


@pytest.mark.parametrize("compile", COMPILES)
def test_a_loss_may_keep_a_table_that_it_made(compile):
    def program(policy):
        def steps(w, x):
            kept = {}

            def loss(w):
                table = kept.setdefault("table", jnp.cos(jnp.asarray(X[0]) * jnp.arange(32) + x))
                return (under(policy, layer)(w, table) ** 2).mean()

            return [value_and_grad(policy, loss)(w) for _ in range(2)], 2 * kept["table"]

        return COMPILES[compile](steps)(W, X)

    assert_as_without(program, "f16/f32")


def test_a_loss_uses_each_key_once():
    def step(w, key):
        def loss(w):
            return layer(w, jax.random.normal(jax.random.split(key)[0], X.shape)).sum()

        return value_and_grad("f16/f32", loss)(w)

    with jax.debug_key_reuse(True):
        jax.jit(step)(W, jax.random.key(0))


@pytest.fixture
def checking_leaks():
    gc.freeze()  # To describe a leak, JAX searches the whole heap.
    with jax.checking_leaks():
        yield
    gc.unfreeze()


@pytest.mark.usefixtures("checking_leaks")
@pytest.mark.parametrize("policy", ["bf16/bf16", "f16/f32"])
@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_training_step_leaks_no_tracer(family, policy):
    run = families.FAMILIES[family](policy)
    tx = mpjax.optimizer(optax.adam(1e-3), policy)

    def loss(params, state, batch):
        y, state = run.forward(params, state, batch["x"])
        batch["seen"] = [batch["x"].mean()]
        return (y**2).mean(), {"state": state, "outputs": [y]}

    def step(params, opt_state, state, x):
        grads, aux = mpjax.grad(loss, opt_state, has_aux=True)(params, state, {"x": x})
        return tx.update(grads, opt_state, params), aux

    jax.eval_shape(step, run.params, tx.init(run.params), run.state, families.X)


@pytest.mark.usefixtures("checking_leaks")
def test_a_step_on_nnx_objects_leaks_no_tracer():
    def step(x):
        model = mpjax.wrap(families.NnxNet(nnx.Rngs(0)), "f16/f32")
        return value_and_grad("f16/f32", lambda model: model(x).sum())(model)

    jax.eval_shape(step, families.X)


@pytest.mark.usefixtures("checking_leaks")
def test_attempts_that_fail_leak_no_tracer():
    def fn(w, x, cache):
        h = with_rule(RULES["clip"])(jax.checkpoint(layer)(w, x))
        return (lax.dynamic_update_slice(cache, h.astype(x.dtype), (0, 0)) @ w).sum()

    x = jnp.bfloat16(X)
    jax.eval_shape(value_and_grad("f16/f32", lambda w: under("bf16/f32", fn)(w, x, x)), W)


@pytest.mark.usefixtures("checking_leaks")
@pytest.mark.parametrize("policy", ["bf16/f32", "f16/f32,saved=int8", "fp8/f32", "bf16/nf4"])
def test_a_rewritten_step_leaks_no_tracer(policy):
    def step(variables, opt_state, x):
        def loss(variables):
            logits = model.apply(variables, x)
            return optax.softmax_cross_entropy_with_integer_labels(logits, np.arange(48)).mean()

        return mpjax.grad(loss, opt_state)(variables)

    with small_thresholds(2, 2):
        layers = [nn.Dense(32), jnp.tanh, nn.Dense(32), jnp.tanh, nn.Dense(256)]
        model = mpjax.wrap(nn.Sequential(layers), policy)
        variables = jax.eval_shape(model.init, jax.random.key(0), X)
        jax.jit(step).lower(variables, mpjax.optimizer(optax.sgd(1.0), policy).init(W), X)


@pytest.mark.thorough
@pytest.mark.parametrize("effect", ["pmean", "a callback", "an io_callback", "a ref", "a stash"])
@small_thresholds(2, 2)
def test_a_chunked_head_beside_an_effect_has_a_second_derivative(effect):
    weights, labels = (W, normal(32, 256, scale=0.2)), np.arange(48)
    mesh = make_mesh((2,), ("data",), axis_types=(AxisType.Auto,))

    def program(policy):
        seen, ref = [], jax.new_ref(jnp.zeros_like(X))

        def loss(w, x, labels, ref):
            x = stash(ref, 64 * x * w[0][0]) / 64 if effect == "a stash" else x
            logits = under(policy, lambda w, x: layer(w[0], x) @ w[1])(w, x)
            value = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
            if effect == "a callback":
                jax.debug.callback(seen.append, value)
            if effect == "an io_callback":
                io_callback(seen.append, None, jnp.sum(x))
            if effect == "a ref":
                ref[...] += lax.stop_gradient(value)
            return lax.pmean(value, "data") if effect == "pmean" else value

        def gradient(w, x, labels):
            own = jax.new_ref(jnp.zeros_like(x)) if effect == "a stash" else ref
            return value_and_grad(policy, loss)(w, x, labels, own)[1]

        if effect == "pmean":
            specs = P(), P("data"), P("data")
            gradient = jax.shard_map(gradient, mesh=mesh, in_specs=specs, out_specs=P())
        step = jax.jit(lambda w: gradient(w, X, labels))
        assert policy is None or "mpjax_chunked" in str(jax.make_jaxpr(step)(weights))
        results = strict(step)(weights), strict(lambda w: jax.jvp(step, (w,), (w,)))(weights)
        jax.block_until_ready(results)
        jax.effects_barrier()
        return results, seen, ref[...]

    assert_as_without(program, "bf16/f32")


@pytest.mark.thorough
@pytest.mark.parametrize("policy", ["bf16/bf16", "f16/f32", "f16/f32,saved=int8"])
@pytest.mark.parametrize("over", ["examples", "layers"])
def test_a_step_with_a_scan_of_symbolic_length_exports(over, policy):
    def block(w, h):
        return h + with_rule(RULES["clip"])(layer(w, layer(w, h)))

    def loss(w, x):
        if over == "examples":
            return (lax.map(lambda h: block(w, h), x) ** 2).mean()
        return (lax.scan(lambda h, w: (block(w, h), None), x, w)[0] ** 2).mean()

    args = [W, X]
    shapes = list(args)
    stacked = args[over == "examples"] = np.stack([args[over == "examples"]] * 2)
    shape = export.symbolic_shape("n, _, _", like=stacked.shape)
    shapes[over == "examples"] = jax.ShapeDtypeStruct(shape, np.float32)
    step = jax.jit(value_and_grad(policy.split(",")[0], under(policy, loss)))
    found = strict(export.export(step)(*shapes).call)(*args)
    assert error(found[1], jax.grad(loss)(*args)) < BUDGET["bf16/f32"]


def unreduced_gradient(policy, x, is_manual, rule=lambda h: h):
    mesh = make_mesh((2,), ("data",), axis_types=(AxisType.Explicit,))

    def gradient(w, x):
        return value_and_grad(policy, lambda w: (under(policy, layer)(rule(w), x) ** 2).sum())(w)[1]

    if is_manual:
        specs = P(reduced={"data"}), P("data")
        gradient = jax.shard_map(gradient, in_specs=specs, out_specs=P(unreduced={"data"}))

    def step(w, x):
        found = gradient(w, x)
        assert jax.typeof(found).sharding.spec.unreduced
        return jax.reshard(found, P())

    with jax.set_mesh(mesh):
        return strict(step)(jax.device_put(W, P(reduced={"data"})), jax.device_put(x, P("data")))


@pytest.mark.parametrize("is_manual", [False, True], ids=["explicit axes", "shard_map"])
@pytest.mark.parametrize("rule", [lambda g: g, lambda g: g + g], ids=["as it is", "doubled"])
def test_gradients_may_be_unreduced(rule, is_manual):
    assert_as_without(lambda p: unreduced_gradient(p, X, is_manual, with_rule(rule)), "f16/f32")


def test_an_unreduced_gradient_that_overflows_is_nan():
    overflowing = with_rule(lambda g: g.astype(jnp.float16).astype(g.dtype))
    found = np.asarray(
        unreduced_gradient("f16/f32", np.full_like(X, 8) * (np.arange(32) == 0), False, overflowing)
    )
    assert np.isnan(found).any()
    assert not np.isinf(found).any()
