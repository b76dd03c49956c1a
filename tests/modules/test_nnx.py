"""A wrapped NNX module serves wherever the original did."""

import copy
import pickle

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import mpjax
from tests.modules.helpers import X, assert_close, dtypes, matmul_modules, matmuls
from tests.zoo.nnx_models import Block, Noisy, Stack, abstract, concrete, linear

call = nnx.jit(lambda model, *args, **kwargs: model(*args, **kwargs))


def test_parameters_are_the_originals_rounded_once():
    original = concrete(Stack)
    model = mpjax.wrap(original, "bf16/f16")
    expected = jax.tree.map(lambda p: np.asarray(p, np.float16), nnx.state(original))
    assert dtypes(model) == {"float16"} and isinstance(model, Stack)
    assert_close(nnx.state(model), expected, 0)


def test_the_original_is_left_as_it_was_even_by_donation():
    original = concrete(Noisy)
    before = jax.tree.map(jnp.copy, nnx.state(original))
    model = mpjax.wrap(original, "bf16/f32")
    call(model, X)
    for array in jax.tree.leaves(mpjax.wrap(original, "bf16/f32")):
        array.delete()
    assert type(original.linear) is nnx.Linear
    assert_close(nnx.state(original), before, 0)


@pytest.mark.thorough
def test_gradients_are_narrow_and_close():
    gradient = nnx.grad(lambda model: jnp.mean(model(X) ** 2))
    original = concrete(Stack)
    model = mpjax.wrap(original, "bf16/f32")
    assert set(matmuls(gradient, model)) == {"bf16"}
    assert_close(jax.jit(gradient)(model), jax.jit(gradient)(original), 0.04)


@pytest.mark.parametrize(("policy", "dtype"), [("f16/f16", "float32"), ("f16/f32/f16", "float16")])
def test_only_a_third_part_narrows_results(policy, dtype):
    model = mpjax.wrap(abstract(Stack), policy)
    assert dtypes(jax.eval_shape(lambda m: (m(X), m.head(X)), model)) == {dtype}


WAYS_TO_CALL = {
    "call": lambda m: m(X),
    "method": lambda m: m.features(X),
    "child": lambda m: m.head(X),
    "grandchild in a list": lambda m: m.blocks[1].mlp(X),
    "child from a method": lambda m: m.get_head()(X),
    "method of the class": lambda m: Stack.features(m, X),
    "split and merge": lambda m: nnx.merge(*nnx.split(m))(X),
    "split child": lambda m: nnx.merge(*nnx.split(m.head))(X),
    "clone": lambda m: nnx.clone(m)(X),
    "view": lambda m: nnx.view(m)(X),
    "nnx.call": lambda m: nnx.call(nnx.split(m))(X)[0],
    "jit": lambda m: call(m, X),
    "remat": lambda m: nnx.remat(lambda m: m(X))(m),
    "vmap": lambda m: nnx.vmap(lambda m, x: m(x), in_axes=(None, 0))(m, X),
    "scan": lambda m: nnx.scan(lambda m, x: m(x), in_axes=(None, 0), out_axes=0)(m, X),
    "in a host": lambda m: nnx.Sequential(m)(X),
}


@pytest.mark.parametrize("way", WAYS_TO_CALL.values(), ids=WAYS_TO_CALL)
def test_no_way_of_calling_runs_in_f32(way):
    original = abstract(Stack)
    assert matmuls(way, mpjax.wrap(original, "bf16/f32")) == ["bf16"] * len(matmuls(way, original))


class Tied(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(4, 16, rngs=nnx.Rngs(0))

    def logits(self, x):
        return jnp.inner(x, self.embed.embedding[...])


def test_calling_the_original_class_method_warns_if_it_reads_a_parameter():
    model = mpjax.wrap(Tied(), "bf16/f32")
    assert matmuls(model.logits, X) == ["bf16"]
    with pytest.warns(UserWarning, match=r"stay in f32.*model\.logits\("):
        Tied.logits(model, X)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        lambda m: nnx.merge(pickle.loads(pickle.dumps(nnx.graphdef(m))), nnx.state(m)),
    ],
)
def test_copies_keep_the_policy(duplicate):
    model = mpjax.wrap(Picklable(), "bf16/bf16")
    assert nnx.graphdef(duplicate(model)) == nnx.graphdef(model)
    assert matmuls(lambda m: m(X), duplicate(model)) == ["bf16"]


class Picklable(nnx.Module):
    """Flax's own layers hold initialisers, which `pickle` cannot always store."""

    def __init__(self):
        self.kernel = nnx.Param(jnp.ones((16, 16)))

    def __call__(self, x):
        return x @ self.kernel[...]


@pytest.mark.thorough
def test_state_rngs_and_modes_match_the_original():
    def run(model):
        rngs = nnx.Rngs(dropout=1)
        results = [model(X), model(X), model(X, rngs=rngs), model(X, rngs=rngs)]
        model.eval()
        results.append(model(X))
        model.train()
        return [*results, model(X), nnx.state((model, rngs))]

    original = concrete(Noisy)
    assert_close(jax.jit(run)(mpjax.wrap(original, "f32/f32")), jax.jit(run)(original), 1e-4)


def test_eager_calls_change_state_in_place():
    model = mpjax.wrap(concrete(Noisy), "bf16/bf16")
    mean, kernel = model.norm.mean, model.linear.kernel[...]
    model(X)
    assert model.norm.mean is mean and np.any(mean[...])
    assert model.linear.kernel[...] is kernel and model.dropout.rngs.count[...] == 1


@pytest.mark.thorough
def test_a_model_that_jit_closes_over_keeps_no_tracer():
    model = mpjax.wrap(concrete(Noisy), "bf16/bf16")
    model.eval()
    with jax.check_tracer_leaks():
        jax.jit(lambda x: model(x)).lower(X)
    model.train()
    with pytest.raises(flax.errors.TraceContextError):
        jax.jit(lambda x: model(x)).lower(X)


def test_decode_cache():
    def decode(model):
        model.init_cache((1, 2, 16))
        return [model(token[None, None]) for token in X[:2]], nnx.state(model, nnx.Cache)

    original = nnx.MultiHeadAttention(2, 16, decode=True, rngs=nnx.Rngs(0))
    ys, cache = jax.jit(decode)(mpjax.wrap(original, "bf16/bf16"))
    assert dtypes(cache) == {"bfloat16", "int32"}
    assert_close((ys, cache), jax.jit(decode)(original), 0.03)


class Restless(nnx.Module):
    def __init__(self):
        self.scale = nnx.Param(jnp.ones(16))
        self.sizes = np.array([3])
        self.history = nnx.data([])
        self.calls = 0
        self.unbuilt = True

    def __call__(self, x):
        self.calls += 1
        self.history.append(jnp.sum(x))
        self.last = nnx.data({"x": x})
        self.scale[...] *= 2
        self.scale.set_metadata(seen=True)
        if hasattr(self, "unbuilt"):
            del self.unbuilt
            self.kernel = nnx.Param(jnp.ones((3, 2)))
        return jnp.split(x, self.sizes, axis=1)[0] @ self.kernel[...], self


def test_every_kind_of_change_in_place_is_kept():
    original = Restless()
    model = mpjax.wrap(original, "f32/f16")
    for _ in range(2):
        (y, returned), (expected, _) = model(X), original(X)
    assert returned is model and model.calls == 2 and not hasattr(model, "unbuilt")
    assert dtypes(nnx.state(model, nnx.Param)) == {"float16"}
    assert_close((y, nnx.state(model)), (expected, nnx.state(original)))


def test_shared_variables_stay_shared():
    original = concrete(Block)
    original.mlp.kernel = original.router.kernel
    model = mpjax.wrap(original, "bf16/bf16")
    assert model.mlp.kernel is model.router.kernel
    gradient = nnx.jit(nnx.grad(lambda model: jnp.mean(model(X) ** 2)))
    assert_close(gradient(model), gradient(original), 0.04)


def test_sharding_and_its_metadata_are_kept():
    mesh = jax.make_mesh((4,), ("model",), axis_types=(jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh):
        ones = nnx.with_partitioning(nnx.initializers.ones, (None, "model"))
        original = nnx.Linear(16, 16, kernel_init=ones, rngs=nnx.Rngs(0))
        for policy in ("bf16/bf16", "bf16/f32"):
            model = mpjax.wrap(original, policy)
            assert model.kernel.get_metadata() == original.kernel.get_metadata()
            assert model.kernel[...].sharding == original.kernel[...].sharding
            assert len(matmul_modules(lambda m: m(X), model)) == 1


class Scanned(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), 2))

    def __call__(self, x):
        step = nnx.remat(lambda x, block: block(x))
        return nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)


def test_transforms_inside():
    model = mpjax.wrap(abstract(Scanned), "bf16/bf16", {"blocks/router": "f32/f32"})
    assert matmuls(lambda m: m(X), model) == ["f32", "bf16"]


class Rematerialised(Block):
    __call__ = nnx.jit(nnx.remat(Block.__call__))


@pytest.mark.parametrize("cls", [Scanned, Rematerialised])
def test_what_a_transform_inside_writes_back_changes_nothing(cls):
    def twice(model):
        return model(X), model(X), model

    model = mpjax.wrap(concrete(cls), "bf16/f32")
    assert set(matmuls(twice, model)) == {"bf16"}
    *_, after = jax.jit(twice)(model)
    assert_close(after, model, 0)


class Stacked(Stack):
    def __call__(self, x):
        blocks = jax.tree.map(lambda *leaves: jnp.stack(leaves), *self.blocks)
        return jax.lax.scan(lambda x, block: (block(x), None), x, blocks)[0]


def test_siblings_can_be_stacked_unless_their_rules_differ():
    model = mpjax.wrap(abstract(Stacked), "bf16/f32", {"blocks/*/mlp": "f32/f32"})
    assert matmuls(lambda m: m(X), model) == ["bf16", "f32"]
    with pytest.raises(ValueError, match="same rules"):
        matmuls(lambda m: m(X), mpjax.wrap(model, "bf16/f32", {"blocks/0/mlp": "f32/f32"}))


def test_wrapping_inside_vmap_builds_an_ensemble():
    def build(rngs):
        keys = jax.random.split(rngs(), 2)
        return nnx.vmap(lambda key: mpjax.wrap(Block(nnx.Rngs(key)), "f16/f16"))(keys)

    ensemble = abstract(build)
    assert dtypes(ensemble) == {"float16"}
    assert matmuls(nnx.vmap(lambda member: member(X)), ensemble) == ["f16"] * 2


def test_capture_and_tabulate():
    def captured(model):
        return nnx.capture(model, nnx.Intermediate, method_outputs=nnx.Intermediate)(X)

    original = concrete(Block)
    model = mpjax.wrap(original, "f32/f32")
    assert_close(jax.jit(captured)(model), jax.jit(captured)(original), 1e-5)
    table = nnx.tabulate(mpjax.wrap(original, "bf16/bf16"), X, console_kwargs={"width": 200})
    assert "router" in table and "bfloat16" in table


def test_containers_and_repr_show_nothing_new():
    class Heads(nnx.Module, pytree=False):
        def __init__(self, rngs):
            self.named = nnx.Dict(a=linear(rngs), b=linear(rngs))
            self.plain = [linear(rngs), {"last": linear(rngs)}]

        def __call__(self, x):
            return [h(x) for h in (*self.named.values(), self.plain[0], self.plain[1]["last"])]

    original = concrete(Heads)
    model = mpjax.wrap(original, "bf16/f32", {"named/b": "f32", "plain/1": "f32"})
    assert repr(model) == repr(nnx.clone(original))
    assert matmuls(lambda x: model(x), X) == ["bf16", "f32", "bf16", "f32"]


def test_wrapping_again_replaces_policy_and_rules():
    model = mpjax.wrap(mpjax.wrap(abstract(Block), "f16/f16", {"mlp": "f32/f32"}), "bf16/f32")
    assert dtypes(model) == {"float32"}
    assert matmuls(lambda m: m(X), model) == ["bf16"] * 2


def test_the_innermost_wrap_wins():
    original = abstract(Stack)
    original.blocks[0] = mpjax.wrap(original.blocks[0], "f32/f32", {"mlp": "bf16/f32"})
    model = mpjax.wrap(original, "f16/f16")
    assert (dtypes(model.blocks[0]), dtypes(model.blocks[1])) == ({"float32"}, {"float16"})
    assert matmuls(lambda m: m(X), model) == ["f32", "bf16", "f16", "f16", "f16"]


def test_a_module_attached_later_follows_policy_and_rules():
    model = mpjax.wrap(abstract(Block), "bf16/f32", {"router": "f32/f32"})
    model.router, model.mlp = abstract(linear), abstract(linear)
    assert matmuls(lambda m: m(X), model) == ["f32", "bf16"]


def test_a_copy_made_inside_a_call_is_wrapped_outside_it():
    class Breeder(Block):
        def twin(self):
            return nnx.clone(self.mlp)

    model = mpjax.wrap(abstract(Breeder), "bf16/f32")
    assert matmuls(lambda m: m.twin()(X), model) == ["bf16"]


def test_a_training_step_as_a_method_loses_no_update():
    class Trainable(Picklable):
        def step(self, optimizer):
            optimizer.update(self, nnx.grad(lambda m: -m(jnp.eye(16)).sum())(self))

    model = mpjax.wrap(Trainable(), "bf16/bf16")
    optimizer = nnx.Optimizer(model, mpjax.optimizer(optax.sgd(1e-3), "bf16/bf16"), wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer: model.step(optimizer))
    for _ in range(50):
        step(model, optimizer)
    assert_close(model.kernel[...], np.full((16, 16), 1.05), 0.005)
