"""Wrapped Equinox modules, most of them Equinox's own."""

import dataclasses
import io
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpjax
from tests.autocast.checks import BUDGET, error, normal, strict
from tests.marks import slow_but
from tests.modules.helpers import KEY, dtypes, matmul_modules, matmuls
from tests.reading import is_fused, static_report
from tests.zoo.families import EquinoxNet, on_batch

X = normal(16, 64, seed=1)


def mlp(key=KEY, depth=2):
    return eqx.nn.MLP(64, 64, 64, depth, jnp.tanh, key=key)


def arrays(model):
    return eqx.filter(model, eqx.is_array)


def value_and_grad(model, call):
    params, static = eqx.partition(model, eqx.is_inexact_array)

    def loss(params):
        y = call(eqx.combine(params, static))
        return (y * normal(*y.shape, seed=9)).sum(), y

    grads, y = strict(jax.grad(loss, has_aux=True))(params)
    return y, grads


def _recurrent(cell):
    zeros = jnp.zeros(64)
    return jax.lax.scan(lambda carry, x: (cell(x, carry), None), (zeros, zeros), X)[0][0]


def _tied():
    pair = eqx.nn.Embedding(64, 64, key=KEY), eqx.nn.Linear(64, 64, key=KEY)
    return eqx.nn.Shared(pair, lambda pair: pair[1].weight, lambda pair: pair[0].weight)


def _through_tied(shared):
    embedding, head = shared()
    return jax.vmap(lambda token: head(embedding(token)))(jnp.arange(16))


def _sequential():
    layers = mlp(depth=0), eqx.nn.LayerNorm(64), eqx.nn.Dropout(0.5), eqx.nn.Lambda(jnp.tanh), mlp()
    return eqx.nn.Sequential(layers)


LAYERS = {
    "attention": (lambda: eqx.nn.MultiheadAttention(2, 64, key=KEY), lambda m: m(X, X, X)),
    "convolution": (lambda: eqx.nn.Conv1d(16, 16, 3, key=KEY), lambda m: m(X)),
    "lstm": (lambda: eqx.nn.LSTMCell(64, 64, key=KEY), _recurrent),
    "dropout": (_sequential, lambda m: jax.vmap(lambda x: m(x, key=KEY))(X)),
    "weight_norm": (lambda: eqx.nn.WeightNorm(mlp().layers[0]), lambda m: jax.vmap(m)(X)),
    "shared": (_tied, _through_tied),
    "vmapped": (lambda: eqx.filter_vmap(mlp()), lambda m: m(X)),
    "jitted": (lambda: eqx.filter_jit(mlp()), lambda m: jax.vmap(m)(X)),
    "checkpointed": (lambda: eqx.filter_checkpoint(mlp()), lambda m: jax.vmap(m)(X)),
    "ensemble": (
        lambda: eqx.filter_vmap(mlp)(jax.random.split(KEY, 3)),
        eqx.filter_vmap(lambda m: jax.vmap(m)(X)),
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", slow_but(["lstm", "shared"], LAYERS))
def test_equinoxs_layers_go_narrow_and_keep_their_values(name):
    make, call = LAYERS[name]
    plain = make()
    model = mpjax.wrap(plain, "f16/f32")
    assert set(matmuls(lambda: call(model))) == {"f16"}
    for found, exact in zip(value_and_grad(model, call), value_and_grad(plain, call), strict=True):
        assert 1e-5 < error(found, exact) < BUDGET["f16/f32"]


def test_the_copy_has_the_same_fields_and_the_original_stays():
    plain = mlp()
    model = mpjax.wrap(plain, "bf16/bf16", {"layers/2": "f32/f32"})
    assert isinstance(model, eqx.nn.MLP) and dataclasses.fields(model) == dataclasses.fields(plain)
    paths = [[path for path, _ in jax.tree.leaves_with_path(each)] for each in (model, plain)]
    assert paths[0] == paths[1] and "MLP(" in repr(model)
    assert [dtypes(layer) for layer in model.layers] == [{"bfloat16"}, {"bfloat16"}, {"float32"}]
    model.layers[2].weight.delete()
    assert type(plain) is eqx.nn.MLP and np.isfinite(plain(X[0])).all()


def test_a_submodule_and_a_bound_method_run_under_their_policy():
    model = mpjax.wrap(mlp(), "bf16/f32", {"layers/1": "f32/f32"})
    assert [matmuls(lambda x, f=f: f(x), X[0]) for f in model.layers] == [
        ["bf16"],
        ["f32"],
        ["bf16"],
    ]
    assert matmul_modules(lambda x: model(x), X[0]) == ["layers/0", "layers/2"]
    layer = eqx.filter_jit(model.layers[0].__call__)
    assert matmuls(lambda x: layer(x), X[0]) == ["bf16"]


def test_rules_by_class_container_and_parameter():
    rules = {eqx.nn.LayerNorm: "f32/f32", "layers/4/layers": "f16/f16", "**/bias": "f16/f32"}
    model = mpjax.wrap(_sequential(), "f16/bf16", rules)
    first, norm, *_, last = model.layers
    weights = first.layers[0].weight, norm.weight, last.layers[1].weight, last.layers[1].bias
    assert [x.dtype.name for x in weights] == ["bfloat16", "float32", "float16", "float32"]


@pytest.mark.parametrize(
    ("rules", "kind", "words"),
    [
        ({"layers_2": "f32"}, ValueError, "nearest paths are 'layers/2'"),
        ({eqx.nn.Conv: "f32"}, ValueError, "classes are Linear, MLP"),
        ({dict: "f32"}, TypeError, "subclass of equinox.Module"),
    ],
)
def test_bad_rules(rules, kind, words):
    with pytest.raises(kind, match=words):
        mpjax.wrap(mlp(), "bf16/f32", rules)


def test_what_is_no_model_is_refused_with_the_cure():
    with pytest.raises(TypeError, match=r"mpjax.wrap\(MLP\(...\)"):
        mpjax.wrap(eqx.nn.MLP, "bf16/f32")
    with pytest.raises(TypeError, match="Wrap the model alone"):
        mpjax.wrap(eqx.nn.make_with_state(EquinoxNet)(), "bf16/f32")


def test_wrapping_again_replaces_but_a_nested_model_keeps_its_own():
    again = mpjax.wrap(mpjax.wrap(mlp(), "bf16/nf4", {"layers/0": "f32/f32"}), "f16/f32")
    assert jax.tree.structure(again) == jax.tree.structure(mpjax.wrap(mlp(), "f16/f32"))
    outer = mpjax.wrap(
        eqx.nn.Sequential([mlp(depth=0), mpjax.wrap(mlp(depth=0), "bf16/int8")]), "f16/f16"
    )
    assert matmuls(lambda x: outer(x), X[0]) == ["f16", "bf16"]
    assert matmul_modules(lambda x: outer(x), X[0]) == ["layers/0/layers/0", "layers/1/layers/0"]
    assert dtypes(arrays(outer.layers[1])) >= {"int8", "bfloat16"}


def test_surgery_and_copies_keep_the_policy():
    model = mpjax.wrap(mlp(), "bf16/f32", {"layers/2": "f32/f32"})
    new = eqx.tree_at(lambda m: m.layers[1], model, eqx.nn.Linear(64, 64, key=KEY))
    file = io.BytesIO()
    eqx.tree_serialise_leaves(file, model)
    like = mpjax.wrap(eqx.filter_eval_shape(mlp), "bf16/f32", {"layers/2": "f32/f32"})
    restored = eqx.tree_deserialise_leaves(io.BytesIO(file.getvalue()), like)
    unpickled = eqx.combine(pickle.loads(pickle.dumps(arrays(model))), model)
    for copy in (new, eqx.nn.inference_mode(model), restored, unpickled):
        assert matmuls(lambda x, copy=copy: copy(x), X[0]) == ["bf16", "bf16", "f32"]
    assert eqx.tree_equal(restored, model)


class Stack(eqx.Module):
    blocks: list
    spare: eqx.nn.Linear
    other: eqx.nn.Linear
    inv_freq: jax.Array
    factor: np.float32

    def __init__(self):
        keys = jax.random.split(KEY, 4)
        *self.blocks, self.spare, self.other = (eqx.nn.Linear(64, 64, key=key) for key in keys)
        self.inv_freq, self.factor = jnp.linspace(1, 1.001, 64), np.float32(1.001)

    def scanned(self, x):
        stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *self.blocks)
        return jax.lax.scan(lambda x, block: (block(x), None), x, stacked)[0]

    def chosen(self, x):
        return jax.lax.cond(x[0] > 0, lambda: self.spare, lambda: self.other)(x)

    def swapped(self):
        return eqx.tree_at(lambda m: m.spare.bias, self, 2 * self.spare.bias)

    @eqx.filter_jit
    def jitted(self, x):
        return {"z": self.spare(x), "a": self.other(x)}["z"]

    def unordered(self, x):
        return {"z": self.spare(x), "a": "text"}


@pytest.mark.parametrize("method", ["scanned", "chosen", "jitted"])
def test_siblings_can_be_stacked_and_swapped(method):
    plain = Stack()
    model = mpjax.wrap(plain, "f16/f32")
    assert matmuls(lambda x: getattr(model, method)(x), X[0]) == ["f16"]
    found = strict(lambda x: getattr(model, method)(x))(X[0])
    assert error(found, getattr(plain, method)(X[0])) < BUDGET["f16/f32"]


def test_stacked_siblings_need_the_same_rules():
    with pytest.raises(ValueError, match="need the same rules"):
        mpjax.wrap(Stack(), "bf16/f32", {"blocks/0": "f32/f32"}).scanned(X[0])


@pytest.mark.parametrize("policy", ["bf16/bf16", "bf16/int8"])
def test_a_returned_model_is_wrapped_and_stored_as_it_was(policy):
    model = mpjax.wrap(Stack(), policy)
    new = model.swapped()
    assert jax.tree.structure(new) == jax.tree.structure(model)
    assert eqx.tree_equal(new.blocks, model.blocks)
    np.testing.assert_array_equal(new.spare.bias, 2 * model.spare.bias)


def test_tables_and_numpy_scalars_are_not_stored_narrow_and_results_keep_their_order():
    model = mpjax.wrap(Stack(), "bf16/bf16/bf16")
    assert model.inv_freq.dtype == model.factor.dtype == np.float32
    result = model.unordered(X[0])
    assert list(result) == ["z", "a"] and result["z"].dtype == jnp.bfloat16


@pytest.mark.parametrize("mode", slow_but(["batch"], ["ema", "batch"]))
@pytest.mark.parametrize("enter", [mpjax.wrap, mpjax.autocast])
def test_a_running_mean_arrives_and_outlives_a_first_batch_that_overflows(mode, enter):
    def make():
        layer = eqx.nn.Linear(64, 64, False, key=KEY)
        weight = jnp.eye(64) + 1e-6 * layer.weight  # An exact identity is a table, and stays wide.
        identity = eqx.tree_at(lambda m: m.weight, layer, weight)
        return eqx.nn.Sequential([identity, eqx.nn.BatchNorm(64, "batch", mode=mode)])

    def run(model, state, batches):
        return jax.lax.scan(lambda s, x: (on_batch(model, x, s)[1], None), state, batches)[0]

    plain, state = eqx.nn.make_with_state(make)()
    state = jax.tree.map(lambda x: jnp.ones_like(x) if x.ndim else x, state)
    batches = np.stack([X, *[3 + X - X.mean(0)] * 500])
    found = run(enter(plain, "p=f32,c=f16"), state, np.concatenate([np.inf * X[None], batches]))
    exact = run(plain, state, batches)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3), found, exact)
    assert max(x.max() for x in jax.tree.leaves(found) if x.ndim) > 2.97


@pytest.mark.slow
def test_attention_is_fused():
    x, mask = normal(2, 1024, 128), np.tri(1024, dtype=bool)
    plain = eqx.nn.MultiheadAttention(2, 128, key=KEY)

    def call(model):
        return jax.vmap(lambda x: model(x, x, x, mask))(x)

    model = mpjax.wrap(plain, "bf16/f32")
    for each, expected in [(model, True), (mpjax.wrap(plain, "bf16/f32,fuse=off"), False)]:
        assert is_fused(static_report(lambda model, _: call(model).sum(), each, x)) == expected
    assert error(value_and_grad(model, call), value_and_grad(plain, call)) < BUDGET["bf16/f32"]


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["int8/f32", "fp8/f32"])
def test_quantized_policies_reach_a_layer_of_one_example(policy):
    plain = mlp()
    found, exact = (
        value_and_grad(m, lambda m: jax.vmap(m)(X)) for m in (mpjax.wrap(plain, policy), plain)
    )
    assert 5e-3 < error(found[0], exact[0]) < 0.06 and error(found[1], exact[1]) < 0.15


@pytest.mark.thorough
def test_autocast_keeps_a_modules_parameters_visible():
    plain = mlp()
    model = mpjax.autocast(plain, "f16/f32")
    assert matmuls(model, X[0]) == ["f16"] * 3
    found, exact = (value_and_grad(m, lambda m: jax.vmap(m)(X))[1] for m in (model, plain))
    assert 1e-5 < error(found, exact) < BUDGET["f16/f32"]


class Counted(eqx.Module):
    net: eqx.nn.Sequential
    steps: jax.Array
    name: str


@pytest.mark.thorough
@pytest.mark.parametrize("keeps", slow_but([eqx.is_array], [eqx.is_array, eqx.is_inexact_array]))
@pytest.mark.parametrize("policy", slow_but(["f16/f16"], ["f16/f16", "bf16/int8"]))
def test_a_step_on_a_whole_model(keeps, policy):
    def loss_fn(model):
        assert type(model.net.layers[2].p) is float and model.name == "net"
        return (jax.vmap(lambda x: model.net(x, key=KEY))(X) ** 2).mean()

    @eqx.filter_jit
    def step(model, opt_state):
        _, grads = mpjax.value_and_grad(loss_fn, opt_state)(model)
        params = eqx.filter(model, keeps)
        updates, opt_state = tx.update(grads, opt_state, params)
        return eqx.combine(optax.apply_updates(params, updates), model), opt_state, grads

    model = mpjax.wrap(Counted(_sequential(), jnp.array(3), "net"), policy)
    tx = mpjax.optimizer(optax.adam(1e-2), policy)
    new, _, grads = step(model, tx.init(eqx.filter(model, keeps)))
    assert grads.steps is grads.name is grads.net.layers[2].p is grads.net.layers[3].fn is None
    assert new.steps == 3 and dtypes(arrays(new)) == dtypes(arrays(model))
    assert eqx.filter_jit(loss_fn)(new) < eqx.filter_jit(loss_fn)(model)


@pytest.mark.thorough
def test_value_and_grad_gives_what_equinoxs_does():
    def loss_fn(extras, model):
        return (model(X[0], key=KEY) ** 2).mean() * extras["factor"] * extras["count"]

    model, extras = _sequential(), {"factor": 2.0, "count": 3, "name": "text"}
    opt_state = mpjax.loss_scaling("f16/f32").init(arrays(model))
    of_extras, grads = mpjax.grad(loss_fn, opt_state, (0, -1))(extras, model)
    exact = eqx.filter_grad(lambda model: loss_fn(extras, model))(model)
    assert jax.tree.structure(grads) == jax.tree.structure(exact) and error(grads, exact) < 1e-6
    assert of_extras == {
        "factor": pytest.approx(loss_fn(extras, model) / 2),
        "count": None,
        "name": None,
    }


@pytest.mark.slow
def test_convert_takes_a_whole_model_and_gives_it_the_new_policy():
    plain, adam = mlp(), optax.adam(1e-3)
    old = adam.update(arrays(plain), adam.init(arrays(plain)))[1]
    like, tx = (
        mpjax.wrap(plain, "bf16/bf16", {"layers/2": "f32/f32"}),
        mpjax.optimizer(adam, "bf16/bf16"),
    )
    model, opt_state = mpjax.convert(plain, like, tx, old)
    assert jax.eval_shape(lambda: arrays(model)) == jax.eval_shape(lambda: arrays(like))
    assert jax.tree.structure(opt_state) == jax.tree.structure(tx.init(arrays(like)))
    assert error(optax.tree.get(opt_state, "mu"), old[0].mu) == 0
    back, _ = mpjax.convert(model, plain, opt_state=opt_state)
    assert eqx.tree_equal(back, plain)
    frozen, _ = mpjax.convert(plain, mpjax.wrap(eqx.filter_eval_shape(mlp), "bf16/nf4"))
    assert eqx.tree_equal(frozen, mpjax.wrap(plain, "bf16/nf4"))
