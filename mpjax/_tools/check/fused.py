"""The checks of fused attention and of the chunked loss, at sizes that reach each back end."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.extend import core

from mpjax._formats import Precision
from mpjax._formats.devices import local_platform
from mpjax._jaxpr.control import read
from mpjax._jaxpr.graph import Node
from mpjax._modules import autocast
from mpjax._ops import thresholds
from mpjax._ops.attention import attention_p, describe_back_end
from mpjax._ops.chunked.primitive import chunk_count, chunked_p
from mpjax._optimizer import optimizer
from mpjax._tools.check.numerics import BUDGETS, Outcome, error, errors, normal
from mpjax._training import value_and_grad

_DEPTH = 64
# Several roundings follow one another.
_SLACK = 2.5


def _causal(scores: jax.Array) -> jax.Array:
    return jnp.where(jnp.tri(len(scores), dtype=bool), scores, -1e9)


def _windowed(scores: jax.Array) -> jax.Array:
    return jnp.where(jnp.tri(len(scores), k=-100, dtype=bool), -1e9, _causal(scores))


def _padded(scores: jax.Array, head: jax.Array) -> jax.Array:
    return jnp.where(jnp.arange(len(scores)) < len(scores) - 9 * head, scores, -1e9)


def _packed(scores: jax.Array, head: jax.Array) -> jax.Array:
    documents = jnp.arange(len(scores)) // (150 + head)
    return jnp.where(documents[:, None] == documents, _windowed(scores), -1e9)


def _softmax_with_sink(logits: jax.Array, sink: jax.Array) -> jax.Array:
    column = jnp.broadcast_to(sink, (len(logits), 1))
    return jax.nn.softmax(jnp.concatenate([logits, column], -1))[:, :-1]


class Form(NamedTuple):
    """One attention to check. A size of None is as large as the platform's back ends need.

    Attributes:
        weights: Those of one head, from its scores, its number, and a learned array if it has one.
        learned: The shape of that array.
        sharded_axis: That of the queries, keys and values which is spread over all devices.
    """

    weights: Callable[..., jax.Array] = lambda s, _: jax.nn.softmax(_causal(s))
    heads: int | None = None
    length: int | None = None
    depth: int = _DEPTH
    learned: tuple[int, ...] | None = None
    sharded_axis: int | None = None


def forms() -> Iterator[tuple[str, Form]]:
    softmax, count = jax.nn.softmax, jax.local_device_count()
    yield "causal", Form()
    yield "windowed", Form(lambda s, _: softmax(_windowed(s)))
    yield "padded", Form(lambda s, head: softmax(_padded(_causal(s), head)))
    # cuDNN needs a mask padded at this length, and a bias at an odd one.
    yield "packed", Form(lambda s, head: softmax(_packed(s, head)), 4, 320)
    biased = Form(lambda s, head, b: softmax(_padded(s + b, head)), 4, 197, learned=(197, 197))
    yield "biased", biased
    yield "soft-capped", Form(lambda s, _: softmax(_causal(5 * jnp.tanh(s / 5))))
    sinks = Form(lambda s, _, sink: _softmax_with_sink(_causal(s), 3 + sink), learned=(1,))
    yield "sinks", sinks
    yield "narrow values", Form(depth=96)
    if local_platform() == "cuda":
        yield "split batch", Form(heads=thresholds.CUDNN_BATCH + 3, length=32)
    if count > 1:
        yield "sharded heads", biased._replace(heads=2 * count, sharded_axis=0)
        yield "sharded length", sinks._replace(heads=2 * count, length=128 * count, sharded_axis=1)


def attention(form: Form, precision: Precision) -> Outcome:
    heads, length = (4, 512) if local_platform() == "cpu" else (16, 4096)
    heads, length = form.heads or heads, form.length or length
    numbers = np.arange(heads, dtype=np.int32)

    def head(number: Any, q: jax.Array, k: jax.Array, v: jax.Array, *learned: Any) -> jax.Array:
        return form.weights(q @ k.T / form.depth**0.5, number, *learned) @ v

    def head_by_head(*arrays: jax.Array) -> jax.Array:
        return lax.map(jax.checkpoint(lambda arrays: head(*arrays)), (numbers, *arrays))

    def ours(*arrays: jax.Array) -> jax.Array:
        operands = arrays[:3]
        if form.sharded_axis is not None:
            mesh = jax.sharding.Mesh(np.array(jax.local_devices()), ("all",))
            spec = jax.P(*[None] * form.sharded_axis, "all")
            operands = lax.with_sharding_constraint(operands, jax.NamedSharding(mesh, spec))
        return autocast(jax.vmap(head), f"{precision}/f32")(numbers, *operands, *arrays[3:])

    shapes = [(heads, length, depth) for depth in (form.depth, form.depth, _DEPTH)]
    arrays = normal(*shapes, *([(heads, *form.learned)] if form.learned else []))
    node = _find(attention_p, ours, *arrays)
    avals = [atom.aval for atom in node.inputs]
    back_end = describe_back_end(node.params["spec"], avals, local_platform()).partition(",")[0]
    least, most = BUDGETS[precision]
    return Outcome(back_end, *errors(ours, head_by_head, arrays), _SLACK * most, least)


def chunked_loss(precision: Precision) -> Outcome:
    tokens, classes = (1024, 4096) if local_platform() == "cpu" else (4096, 32768)
    x, w = normal((tokens, _DEPTH), (_DEPTH, classes))
    arrays, policy = (x, w / _DEPTH**0.5), f"{precision}/f32"
    labels = np.arange(tokens) * 7 % classes

    def loss_fn(head: Callable[..., Any], arrays: Any) -> tuple[jax.Array, jax.Array]:
        losses = optax.softmax_cross_entropy_with_integer_labels(head(*arrays), labels)
        return losses.mean(), losses

    def ours(arrays: Any) -> Any:
        state = optimizer(optax.sgd(1.0), policy).init(arrays)
        narrow = functools.partial(loss_fn, autocast(jnp.matmul, policy))
        return value_and_grad(narrow, state, has_aux=True)(arrays)

    count = chunk_count(_find(chunked_p, ours, arrays).params["loop"], local_platform())
    wide = functools.partial(loss_fn, functools.partial(jnp.matmul, precision="highest"))
    (_, losses), gradients = jax.jit(jax.value_and_grad(wide, has_aux=True))(arrays)
    (_, our_losses), our_gradients = jax.jit(ours)(arrays)
    found = error(our_losses, losses), error(our_gradients, gradients)
    return Outcome(f"{count} chunks", *found, _SLACK * BUDGETS[precision][1])


def _find(primitive: core.Primitive, fn: Callable[..., Any], *args: Any) -> Node:
    for node, _ in read(jax.make_jaxpr(fn)(*args)).walk():
        if node.op is primitive:
            return node
    raise LookupError(f"The program holds no {primitive}, so it was not fused.")
