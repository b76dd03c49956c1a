"""What is fused, and that it computes what f32 does."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import mpjax
from mpjax._ops.attention import cudnn
from tests.attention.forms import (
    FORMS,
    KEY,
    assert_same,
    exponentials,
    fused,
    mix,
    operands,
    scores,
    weighted,
    with_gradients,
)
from tests.autocast.checks import error, matmuls, strict
from tests.devices import make_mesh
from tests.marks import slow_but

CAUSAL = FORMS["causal"][0]
QUICK_IN_BLOCKS = ("gemma", "keys first", "flax, padded", "t5", "dropout", "a sink as a column")
QUICK_IN_BLOCKS += ("divided last",)
QUICK_FOR_CUDNN = ("grouped", "hugging face", "t5", "a sink in the denominator", "lengths")


def assert_as_close_as_unfused(fn, args, policy="bf16/f32"):
    """Unfused, it is a hand cast of q, k, v and the weights, with f32 logits."""
    exact, ours, by_hand = (
        strict(with_gradients(each))(*args)
        for each in (fn, mpjax.autocast(fn, policy), mpjax.autocast(fn, f"{policy},fuse=off"))
    )
    for found, cast, wanted in zip(*map(jax.tree.leaves, (ours, by_hand, exact)), strict=True):
        if np.any(wanted):
            assert error(found, wanted) < 0.02
        if np.count_nonzero(wanted) > 2:  # Of two sinks' errors, either may be small by luck.
            assert error(found, wanted) < 1.5 * error(cast, wanted)


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_fused_with_its_band(name):
    fn, band = FORMS[name]
    (node,) = fused(fn, *operands())
    assert node.params["spec"].band(48, 48) == {"all": (-47, 47), "causal": (-47, 0)}.get(
        band, band
    )
    if band != "all" and name != "packed window" and "a bias" not in name:
        assert all(atom.aval.shape[-2:] != (48, 48) for atom in node.inputs), "a dense mask"


@pytest.mark.thorough
@pytest.mark.parametrize("name", slow_but(QUICK_IN_BLOCKS, FORMS))
def test_blocks_give_f32s_values_and_gradients(name, in_blocks):
    assert_as_close_as_unfused(FORMS[name][0], operands(47))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "lengths", "policy"),
    [
        ("causal", (40, 57), "f16/f32"),
        ("gpt2", (57, 40), "fp8/f32"),
        ("flax, padded", (33, 33), "f16/f32"),
        ("dropout", (32, 40), "bf16/f32"),
    ],
)
def test_one_block_other_lengths_and_other_policies(name, lengths, policy):
    assert len(fused(FORMS[name][0], *operands(*lengths), policy=policy)) == 1
    assert_as_close_as_unfused(FORMS[name][0], operands(*lengths), policy)


# cuDNN's limits leave these to the blocks, and the scan is no operation of its own.
NOT_FOR_CUDNN = {"gemma", "temperature", "dropout", "a mild fill", "a cap after the mask"}
NOT_FOR_CUDNN |= {"a reciprocal after dropout"}


@pytest.mark.thorough
@pytest.mark.parametrize("name", slow_but(QUICK_FOR_CUDNN, FORMS))
def test_cudnns_arguments_give_f32s_values_and_gradients(name, request):
    # Rows that an added mask leaves no key have a gradient that only the blocks know.
    calls = request.getfixturevalue("like_cudnn" if name == "hugging face" else "only_cudnn")
    fn, args = FORMS[name][0], operands(47)
    (node,) = fused(fn, *args)
    assert (cudnn._unsupported(node.params["spec"]) is None) == (name not in NOT_FOR_CUDNN)
    if name not in NOT_FOR_CUDNN:
        narrow = mpjax.autocast(fn, "bf16/f32")
        ours, exact = (strict(with_gradients(f))(*args) for f in (narrow, fn))
        if name == "alibi":  # One key has all weight, so q's and k's gradients are next to zero.
            assert error(ours, exact) < 0.02
        else:
            assert_same(ours, exact, 0.02)
        assert calls


def returning_weights(q, k, v):
    weights = jax.nn.softmax(scores(q, k))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v) + weights[..., :16].swapaxes(1, 2)


def divided_last_by(sums, after=lambda mixed: mixed):
    def fn(q, k, v):
        e = exponentials(scores(q, k))
        return after(weighted(e, v)) / sums(e).mT[..., None]

    return fn


NEAR_MISSES = {
    "the sums over the queries": divided_last_by(lambda e: e.sum(2)),
    "the sums of other examples": divided_last_by(lambda e: e.sum(3).swapaxes(0, 1)),
    "the sums of other rows": divided_last_by(lambda e: e.sum(3).reshape(2, 48, 2).mT),
    "the sums of squares": divided_last_by(lambda e: (e * e).sum(3)),
    "the sums plus one": divided_last_by(lambda e: e.sum(3) + 1),
    "the sums' reciprocals": divided_last_by(lambda e: 1 / e.sum(3)),
    "a term before the division": divided_last_by(lambda e: e.sum(3), lambda mixed: mixed + 1),
    "a fill before the division": divided_last_by(
        lambda e: e.sum(3), lambda mixed: jnp.where(np.arange(16) < 8, mixed, 1)
    ),
    "a softmax over the queries": lambda q, k, v: jnp.einsum(
        "bhqk,bkhd->bqhd", jax.nn.softmax(scores(q, k), 2), v
    ),
    "a softmax over the heads": lambda q, k, v: jnp.einsum(
        "bhqk,bkhd->bqhd", jax.nn.softmax(scores(q, k), 1), v
    ),
    "weights that are read elsewhere": returning_weights,
    "scores that are read elsewhere": lambda q, k, v: mix(s := scores(q, k), v) + s.mean(),
    "stop_gradient on the weights": lambda q, k, v: mix(scores(q, k), v, lax.stop_gradient),
    "stop_gradient on the scores": lambda q, k, v: mix(lax.stop_gradient(scores(q, k)), v),
    "talking heads": lambda q, k, v: mix(scores(q, k), v, lambda w: w[:, ::-1]),
    "a reshape across axes": lambda q, k, v: mix(
        scores(q, k).reshape(2, 96, 48).reshape(2, 48, 2, 48).swapaxes(1, 2), v
    ),
    "a bias less the scores": lambda q, k, v: mix(1 - scores(q, k), v),
    "a slice that keeps the sink": lambda q, k, v: mix(
        jnp.pad(scores(q, k), [(0, 0)] * 3 + [(0, 1)]), v, lambda w: w[..., 1:]
    ),
    "one query": lambda q, k, v: mix(scores(q[:, :1], k), v),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_only_looks_like_attention_is_left_alone(name):
    fn, args = NEAR_MISSES[name], operands()[:3]
    assert fused(fn, *args) == []
    assert error(jax.jit(mpjax.autocast(fn, "bf16/f32"))(*args), jax.jit(fn)(*args)) < 0.01


def test_a_cast_of_the_weights_to_f32_is_still_a_request():
    def both_cast(q, k, v):
        q = (q * np.cos(np.arange(16, dtype=np.float32))).astype(v.dtype)
        return weighted(jax.nn.softmax(scores(q, k)).astype(np.float32), v.astype(np.float32))

    def no_table(q, k, v):
        return mix(scores(q, k), v, lambda weights: weights.astype(np.float32))

    for fn in (both_cast, no_table):
        assert matmuls(mpjax.autocast(fn, "bf16/f32"), *operands()[:3]) == {"bf16": 1, "f32": 1}


@pytest.mark.slow
@pytest.mark.parametrize("how", ["explicit", "shard_map"])
def test_a_division_after_the_values_is_moved_on_a_mesh_too(how):
    fn, args = divided_last_by(lambda e: e.sum(3)), operands()[:3]
    exact = jax.jit(jax.grad(total(fn), (0, 1, 2)))(*args)
    with jax.set_mesh(make_mesh((2,), ("data",), axis_types=(AxisType.Explicit,))):
        args = jax.device_put(args, P("data"))
        fn = fn if how == "explicit" else jax.shard_map(fn, out_specs=P("data"))
        assert len(fused(fn, *args)) == 1
        found = strict(jax.grad(total(mpjax.autocast(fn, "bf16/f32")), (0, 1, 2)))(*args)
    assert error(found, exact) < 0.02


def total(fn):
    return lambda q, k, v: jnp.sin(fn(q, k, v)).sum()


POLICIES = jax.checkpoint_policies
AROUND = {
    "jvp": lambda f: lambda *xs: jax.jvp(f, xs, xs[::-1])[1],
    "jvp of grad": lambda f: lambda *xs: jax.jvp(jax.grad(total(f)), xs, xs[::-1])[1],
    "grad of grad": lambda f: jax.grad(total(jax.grad(total(f))), (1, 2)),
    "grad of jvp": lambda f: jax.grad(total(lambda *xs: jax.jvp(f, xs, xs[::-1])[1]), 1),
    "vmap of grad": lambda f: (
        lambda q, k, v: jax.vmap(jax.grad(total(f), 1), (1, None, None))(
            jnp.stack([q, -q], 1), k, v
        )
    ),
    "vmap of a pullback": lambda f: lambda *xs: jax.vmap(jax.vjp(f, *xs)[1])(jnp.stack(xs)),
    "remat": lambda f: jax.grad(total(jax.checkpoint(f)), (0, 1, 2)),
    "remat that saves": lambda f: jax.grad(total(jax.checkpoint(f, policy=POLICIES.dots_saveable))),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", AROUND)
def test_transformations(name, in_blocks):
    args = operands()[:3]
    ours, exact = (
        jax.jit(AROUND[name](f))(*args) for f in (mpjax.autocast(CAUSAL, "f16/f32"), CAUSAL)
    )
    assert error(ours, exact) < 4e-3


def test_a_checkpoints_policy_saves_attention_as_it_would_a_dot():
    def count(policy):
        fn = jax.checkpoint(total(mpjax.autocast(CAUSAL, "bf16/f32")), policy=policy)
        return matmuls(jax.value_and_grad(fn, (0, 1, 2)), *operands()[:3])["bf16"]

    assert count(None) == count(POLICIES.dots_saveable) + 2


@pytest.mark.thorough
@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_sharded_over_batch_and_heads_with_no_gather(how, in_blocks):
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh, spec = make_mesh((2, 2), ("data", "model"), (kind,) * 2), P("data", None, "model")

    def plain(q, k, v):
        return mix(jnp.where(np.tri(48, dtype=bool), scores(q, k), -1e9), v)

    fn, args = mpjax.autocast(plain, "f16/f32"), operands()[:3]
    exact = jax.jit(jax.grad(total(plain), (0, 1, 2)))(*args)
    if how == "shard_map":
        fn = jax.shard_map(fn, mesh=mesh, in_specs=spec, out_specs=spec)
    with jax.set_mesh(mesh):
        args = jax.device_put(args, NamedSharding(mesh, spec))
        traced = jax.jit(jax.grad(total(fn), (0, 1, 2))).trace(*args)
        step = traced.lower().compile()
        assert "mpjax_attention" in str(traced.jaxpr)
        assert not any(word in step.as_text() for word in ("all-gather", "all-to-all"))
        assert error(step(*args), exact) < 4e-3


@pytest.mark.thorough
def test_export_with_a_symbolic_batch():
    q = operands()[0]
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 48, 2, 16"), q.dtype)
    step = jax.jit(jax.grad(total(mpjax.autocast(CAUSAL, "f16/f32"))))
    assert len(fused(CAUSAL, shape, shape, shape)) == 1
    exported = jax.export.export(step, platforms=["cpu", "cuda", "tpu"])(shape, shape, shape)
    assert error(exported.call(q, q, q), jax.grad(total(CAUSAL))(q, q, q)) < 4e-3


@pytest.mark.thorough
def test_an_eager_call_and_its_gradient():
    args = operands()[:3]
    ours, exact = (jax.grad(total(f))(*args) for f in (mpjax.autocast(CAUSAL, "f16/f32"), CAUSAL))
    assert error(ours, exact) < 4e-3


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_flaxs_layers_are_fused_and_inspect_says_how(dtype):
    x = operands()[0].reshape(2, 48, 32)
    layer = nn.MultiHeadAttention(2, dtype=dtype)
    variables = jax.eval_shape(layer.init, KEY, x)

    def how(policy, x=x):
        model = mpjax.wrap(layer, policy)
        report = mpjax.inspect(lambda m, v, x: m.apply(v, x).sum(), model, variables, x)
        assert report.modules[""].attention[0] in " ".join(str(report).split())
        return report.modules[""].attention

    assert how("bf16/f32") == how("fp8/f32") == ["fused, by 1 block in plain JAX"]
    assert how("bf16/f32,fuse=off") == ["not fused, as the policy has fuse=off"]
    assert how("bf16/f32", x[:, :8]) == ["not fused, as it has fewer than 32 queries or keys"]

    model = nnx.MultiHeadAttention(2, 32, dtype=dtype, decode=False, rngs=nnx.Rngs(0))
    assert "mpjax_attention" in str(jax.make_jaxpr(mpjax.wrap(model, "bf16/f32").__call__)(x))
