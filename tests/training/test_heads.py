"""A head and its loss in chunks of tokens."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import mpjax
from mpjax._ops import thresholds
from mpjax._ops.chunked import primitive
from tests.autocast.checks import error, strict
from tests.devices import make_mesh
from tests.marks import slow_but

KEY, CLASSES = jax.random.key(0), 200
TOKENS = np.random.default_rng(0).integers(0, CLASSES, (4, 70), np.int32)
REAL = np.arange(70) < np.array([70, 50, 9, 33])[:, None]
integer_loss = optax.softmax_cross_entropy_with_integer_labels


@pytest.fixture(autouse=True)
def small_heads(request, monkeypatch):
    """Real chunks need millions of logits. Three chunks divide none of these sizes."""
    if "real_size" not in request.node.name:
        monkeypatch.setattr(thresholds, "PICKED_LOGITS", 2**14)
        monkeypatch.setattr(thresholds, "CHUNKED_LOGITS", 2**14)
        monkeypatch.setattr(thresholds, "CHUNKED_CLASSES", 100)
        monkeypatch.setattr(primitive, "chunk_count", lambda *_: 3)


class Model(nn.Module):
    form: str = "dense"
    classes: int = CLASSES

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(self.classes, 32)
        x = nn.LayerNorm()(nn.Dense(32)(embed(tokens)))
        if self.form == "tied":
            return 30 * jnp.tanh(embed.attend(x) / 30)
        if self.form == "weight first":
            return jnp.einsum("vd,btd->vbt", embed.embedding, x).transpose(1, 2, 0)
        return nn.Dense(self.classes, bias_init=nn.initializers.normal(1))(x)


def picked(logits, y):
    return jnp.take_along_axis(jax.nn.log_softmax(logits), y[..., None], -1)[..., 0]


def of_one_token(logits, y):
    return nn.logsumexp(logits) - logits[y]


def shifted(logits, y):
    return (integer_loss(logits[:, :-1], y[:, 1:]) * REAL[:, 1:]).sum() / REAL[:, 1:].sum(), ()


def shifted_and_flat(logits, y):
    flat = logits[:, :-1].reshape(-1, logits.shape[-1])
    return -jax.nn.log_softmax(flat)[jnp.arange(len(flat)), y[:, 1:].ravel()].mean(), ()


def smoothed(logits, y):
    targets = optax.smooth_labels(jax.nn.one_hot(y, CLASSES), 0.1)
    return optax.safe_softmax_cross_entropy(logits, targets).mean(), ()


def z_loss_and_metrics(logits, y):
    losses = integer_loss(logits, y)
    top = (lax.top_k(logits, 5)[1] == y[..., None]).any(-1)
    metrics = (logits.argmax(-1) == y).mean(), top.mean(), losses, logits.max()
    return losses.mean() + 0.1 * (jax.nn.logsumexp(logits, -1) ** 2).mean(), metrics


def preference(logits, y):
    chosen, rejected = (picked(logits[rows], y[rows]) for rows in (slice(2), slice(2, 4)))
    return -jax.nn.log_sigmoid(0.1 * (chosen.sum(-1) - rejected.sum(-1))).mean(), ()


@jax.custom_vjp
def own_rule(logits, targets):
    return -(targets * jax.nn.log_softmax(logits)).sum(-1)


own_rule.defvjp(
    lambda z, t: (own_rule(z, t), (z, t)),
    lambda saved, g: (2 * g[..., None] * (jax.nn.softmax(saved[0]) - saved[1]), None),
)

# Each loss, and how many loops it takes. None computes a logit twice unless it must.
LOSSES = {
    "integer labels": (lambda z, y: (integer_loss(z, y).mean(), ()), 1),
    "shifted and masked": (shifted, 1),
    "shifted, flat and indexed": (shifted_and_flat, 1),
    "smoothed": (smoothed, 1),
    "one sum": (lambda z, y: (-(jax.nn.one_hot(y, CLASSES) * jax.nn.log_softmax(z)).sum(), ()), 1),
    "z-loss and metrics": (z_loss_and_metrics, 1),
    "mapped": (lambda z, y: (jax.vmap(jax.vmap(of_one_token))(z, y).sum(), ()), 1),
    "ignored labels": (lambda z, y: (-picked(z, jnp.where(REAL, y, 999)).mean(where=REAL), ()), 1),
    "padded vocabulary": (lambda z, y: (integer_loss(z[..., :190], y % 190).mean(), ()), 1),
    "focal": (lambda z, y: (optax.sigmoid_focal_loss(z, jax.nn.one_hot(y, CLASSES)).mean(), ()), 1),
    "its own rule": (lambda z, y: (own_rule(z, jax.nn.one_hot(y, CLASSES)).mean(), ()), 1),
    "a jitted loss": (jax.jit(shifted), 1),
    "preference": (preference, 2),
    "perplexity": (lambda z, y: (jnp.exp(integer_loss(z, y).mean()), ()), 2),
    "returned logits": (lambda z, y: (integer_loss(z, y).mean(), z), 0),
    "a softmax over tokens": (lambda z, y: (-jax.nn.log_softmax(z, 1)[..., :150].mean(), ()), 0),
    "neighbours": (lambda z, y: (((z[:, 1:] - z[:, :-1]) ** 2).mean(), ()), 0),
    "a running sum": (lambda z, y: (integer_loss(z.cumsum(1), y).mean(), ()), 0),
    "other rows' labels": (lambda z, y: (z[0][jnp.arange(70)[::-1], y[0]].sum() + z.var(), ()), 0),
}  # fmt: skip


@functools.cache
def parameters(form="dense"):
    return jax.jit(Model(form).init)(KEY, TOKENS)


def step_of(loss, policy, form="dense"):
    model = mpjax.wrap(Model(form), policy)
    scale = 8 if policy.startswith("f16") else None
    state = mpjax.optimizer(optax.sgd(1.0), policy, loss_scale=scale).init(parameters(form))
    return mpjax.value_and_grad(lambda p, y: loss(model.apply(p, y), y), state, has_aux=True)


def loops_and_wholes(step, *args):
    """How many loops there are, and whether any value outside them is as large as the logits."""
    traced = jax.jit(step).trace(*args)
    shapes = re.findall(r"tensor<((?:\d+x)+)", traced.lower().as_text())
    largest = max(np.prod([int(n) for n in shape.split("x")[:-1]]) for shape in shapes)
    return str(traced.jaxpr).count("mpjax_chunked"), largest > TOKENS.size * CLASSES * 0.45


def assert_as_unchunked(loss, policy, form="dense"):
    """Chunks round nothing more, so they are far closer to the whole than that is to f32."""
    args = parameters(form), TOKENS
    ours, whole = (strict(step_of(loss, p, form))(*args) for p in (policy, f"{policy},fuse=off"))
    exact = jax.value_and_grad(lambda p, y: loss(Model(form).apply(p, y), y), has_aux=True)
    for found, wanted in zip(*map(jax.tree.leaves, (ours, whole)), strict=True):
        assert found.dtype == wanted.dtype
        np.testing.assert_allclose(found, wanted, 0, 1e-3 * np.abs(wanted).max())
    assert error(ours[1], jax.jit(exact)(*args)[1]) < 0.02


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name",
    slow_but(["shifted and masked", "z-loss and metrics", "its own rule", "preference"], LOSSES),
)
def test_each_loss(name):
    loss, loops = LOSSES[name]
    assert loops_and_wholes(step_of(loss, "bf16/f32"), parameters(), TOKENS) == (loops, not loops)
    assert_as_unchunked(loss, "bf16/f32")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("form", "policy"), [("tied", "f16/f32"), ("weight first", "bf16/f32"), ("tied", "f32/f16")]
)
def test_other_heads_and_policies(form, policy):
    assert loops_and_wholes(step_of(shifted, policy, form), parameters(form), TOKENS) == (1, False)
    assert_as_unchunked(shifted, policy, form)


@pytest.mark.parametrize("policy", ["bf16/f32,fuse=off", "f32/f32", "off"])
def test_policies_that_leave_the_head_alone(policy):
    assert loops_and_wholes(step_of(shifted, policy), parameters(), TOKENS) == (0, True)


@pytest.mark.thorough
def test_a_teachers_logits_are_chunked_with_its_students():
    teacher = mpjax.wrap(Model("tied"), "bf16/f32")

    def loss(logits, y):
        targets = jax.nn.softmax(teacher.apply(parameters("tied"), y))
        return optax.softmax_cross_entropy(logits, targets).mean(), ()

    parameters("tied")
    assert loops_and_wholes(step_of(loss, "bf16/f32"), parameters(), TOKENS) == (1, False)
    assert_as_unchunked(loss, "bf16/f32")


@pytest.mark.thorough
def test_an_overflow_in_one_chunk_reaches_the_loss_scale():
    def loss(logits, y):
        return (integer_loss(logits, y) * jnp.ones(70).at[40].set(np.inf)).sum(), ()

    _, grads = jax.jit(step_of(loss, "f16/f32"))(parameters(), TOKENS)
    assert np.isnan(grads["params"]["Dense_1"]["kernel"]).any()


@pytest.mark.slow
def test_a_second_derivative_keeps_custom_rules_and_vmap_works():
    halved = jax.custom_jvp(lambda z: z)
    halved.defjvp(lambda z, t: (halved(*z), t[0] / 2))

    def results(policy):
        step = step_of(lambda z, y: shifted(halved(z), y), policy)
        second = jax.grad(lambda p: optax.tree.norm(step(p, TOKENS)[1]))
        mapped = functools.partial(jax.vmap(step, (None, 0)), parameters())
        return jax.jit(second)(parameters()), jax.jit(mapped)(np.stack([TOKENS, TOKENS[::-1]]))

    for ours, whole in zip(results("f32/f16"), results("f32/f16,fuse=off"), strict=True):
        assert error(ours, whole) < 1e-3


@pytest.mark.thorough
def test_nnx_with_state_and_effects_in_order():
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(CLASSES, 32, rngs=rngs)
            self.norm = nnx.BatchNorm(32, rngs=rngs)

        def __call__(self, tokens):
            return self.embed.attend(self.norm(self.embed(tokens)))

    def loss_fn(model, y):
        loss = shifted(model(y), y)[0]
        jax.debug.callback(lambda x: seen.append("loss"), loss, ordered=True)
        jax.debug.callback(lambda: seen.append("end"), ordered=True)
        return loss

    found = []
    for policy in ("bf16/f32", "bf16/f32,fuse=off"):
        model, seen = mpjax.wrap(Net(nnx.Rngs(0)), policy), []
        opt = nnx.Optimizer(model, mpjax.optimizer(optax.sgd(1.0), policy), wrt=nnx.Param)
        step = nnx.jit(lambda model, opt: mpjax.value_and_grad(loss_fn, opt)(model, TOKENS))
        assert ("stablehlo.while" in step.lower(model, opt).as_text()) == (not found)
        found.append((jax.block_until_ready(step(model, opt)), model.norm.mean[...]))
        jax.effects_barrier()
        assert seen == ["loss", "end"]
        assert np.any(model.norm.mean[...])
    assert error(*found) < 1e-3


@pytest.mark.thorough
@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_batch_and_vocabulary_stay_sharded(how):
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh = make_mesh((2, 2), ("data", "model"), (kind,) * 2)
    w, x = jax.random.normal(KEY, (32, CLASSES)), jax.random.normal(KEY, (4, 70, 32))
    state = mpjax.optimizer(optax.sgd(1.0), "bf16/f32").init(w)

    def loss_fn(w, x, y):
        logits = mpjax.autocast(jnp.matmul, "bf16/f32")(x, w)
        if how == "auto" and not jax.sharding.get_abstract_mesh().empty:
            logits = lax.with_sharding_constraint(logits, P("data", None, "model"))
        return -(jax.nn.one_hot(y, CLASSES)[:, 1:] * jax.nn.log_softmax(logits[:, :-1])).sum()

    exact = strict(jax.grad(loss_fn, (0, 1)))(w, x, TOKENS)
    step, specs = mpjax.grad(loss_fn, state, (0, 1)), (P(None, "model"), P("data"), P("data"))
    if how == "shard_map":
        specs = (P(), *specs[1:])
        step = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=specs[:2])
    with jax.set_mesh(mesh):
        args = jax.device_put((w, x, TOKENS), tuple(NamedSharding(mesh, s) for s in specs))
        traced = jax.jit(step).trace(*args)
        compiled = traced.lower().compile()
        assert "mpjax_chunked" in str(traced.jaxpr)
        assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
        assert error(compiled(*args), exact) < 5e-3


@pytest.mark.thorough
@pytest.mark.cpu
def test_at_real_size_the_step_needs_less_memory_than_the_logits_alone():
    def memory(policy, classes):
        model, tokens = mpjax.wrap(Model(classes=classes), policy), jnp.zeros((8, 512), int)
        params = jax.eval_shape(model.init, KEY, tokens)
        state = jax.eval_shape(mpjax.optimizer(optax.sgd(1.0), policy).init, params)

        def step(params, state, y):
            return mpjax.grad(lambda p: integer_loss(model.apply(p, y), y).mean(), state)(params)

        traced = jax.jit(step).trace(params, state, tokens)
        size = traced.lower().compile().memory_analysis().temp_size_in_bytes
        return size / (tokens.size * classes * 4), "mpjax_chunked" in str(traced.jaxpr)

    assert memory("bf16/f32", 8192)[0] < 0.4
    assert not memory("bf16/f32", 512)[1]


@pytest.mark.thorough
def test_a_loss_of_many_steps_is_chunked():
    def loss(logits, y):
        return integer_loss(sum([logits] * 600) / 600, y).mean(), ()

    assert "mpjax_chunked" in str(jax.make_jaxpr(step_of(loss, "bf16/f32"))(parameters(), TOKENS))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "of_logits",
    [
        lambda z: z.reshape(2, 2, 70, 2, 100).swapaxes(3, 4).reshape(z.shape),
        lambda z: z.reshape(4, 70, 2, 100).swapaxes(1, 2).reshape(2, 2, 2, 70, 100),
    ],
)
def test_rows_are_followed_through_reshapes_that_split_the_classes_too(of_logits):
    def loss(logits, _):
        return jax.nn.logsumexp(of_logits(logits), -1).mean(), ()

    assert loops_and_wholes(step_of(loss, "bf16/f32"), parameters(), TOKENS) == (1, False)
    assert_as_unchunked(loss, "bf16/f32")


def trunk(p, y):
    return jnp.tanh(jnp.tanh(p["table"][y] @ p["w"]) @ p["w"])


def similarity(p, y):
    rows = trunk(p, y).reshape(-1, 32) @ p["w"]
    return (rows @ (jnp.tanh(p["table"][y.ravel()[:CLASSES]]) @ p["w"]).T).reshape(*y.shape, -1)


def gated_by_confidence(p, y):
    h = trunk(p, y)
    return (h * jax.nn.logsumexp(h @ p["table"].T, -1, keepdims=True)) @ p["w"]


# What is wrapped, and what the loss then does to get the logits.
HEADS = {
    "outside the model": (trunk, lambda h, p: h @ p["table"].T),
    "with an adapter": (
        lambda p, y: (h := trunk(p, y)) @ p["table"].T + h @ p["down"] @ p["up"],
        lambda z, _: z,
    ),
    "before another layer": (gated_by_confidence, lambda z, _: z),
    "a similarity": (similarity, lambda z, _: z),
}


@pytest.mark.parametrize("name", HEADS)
def test_logits_are_chunked_whatever_the_role_of_their_matmul(name):
    shapes = {"table": (CLASSES, 32), "w": (32, 32), "down": (32, 16), "up": (16, CLASSES)}
    params = {key: np.ones(shape, np.float32) for key, shape in shapes.items()}
    model, rest = HEADS[name]

    def loss(p, y):
        return integer_loss(rest(mpjax.autocast(model, "bf16/f32")(p, y), p), y).mean()

    step = mpjax.grad(loss, mpjax.optimizer(optax.sgd(1.0), "bf16/f32").init(params))
    loops = 2 if name == "before another layer" else 1  # Its gradient waits for that layer's.
    assert loops_and_wholes(step, params, TOKENS) == (loops, False)
