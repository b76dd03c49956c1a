"""Attention through cuDNN's fused kernels, by way of `jax.nn.dot_product_attention`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning

from mpjax._formats import Precision, devices
from mpjax._ops.attention.blocks import Arrays, varying
from mpjax._ops.attention.spec import AttentionSpec, Block, Cap, Mask, Scale, run_steps

_F32 = np.dtype(np.float32)
_ABSORBING = -1e8  # Added to a logit, this leaves nothing of it in f32.
_LOWEST_BIAS = -3e4  # It fits f16, and cuDNN mishandles far lower ones.


class Call(NamedTuple):
    """The arguments of `jax.nn.dot_product_attention`."""

    arrays: tuple[jax.Array, ...]  # Queries, keys, values, and a bias if there is one.
    options: dict[str, Any]


def refusal(spec: AttentionSpec, avals: Sequence[Any]) -> str | None:
    """Why cuDNN cannot take this attention, or None if it can."""
    device = devices.first_device("cuda")
    if not is_installed():
        return "cuDNN is not installed"
    if device is not None and not devices.runs_natively(Precision.BF16, device):
        return "cuDNN needs an Ampere card or a later one"
    if reason := _unsupported(spec):
        return reason
    if not all(isinstance(size, int) for aval in avals for size in aval.shape):
        return "a size is symbolic"
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    if shapes[0].shape[-1] != shapes[2].shape[-1]:
        return "its keys and values differ in size"
    try:  # JAX knows the limits of this cuDNN and this card.
        jax.eval_shape(lambda *arrays: forward(spec, arrays), *shapes)
    except NotImplementedError as error:
        return f"cuDNN refuses it ({str(error).rstrip('.')})"
    return None


def _unsupported(spec: AttentionSpec) -> str | None:
    if spec.after:
        return "cuDNN cannot take the author's dropout"
    for step in spec.before:
        if isinstance(step, Cap) or getattr(step, "operation", None) in ("mul", "truediv"):
            return "cuDNN takes no soft-cap or varying scale"
        if isinstance(step, Mask) and not (step.is_added or step in spec.masks):
            return "a mask's fill is too mild for cuDNN"
    return None if _scale(spec) > 0 else "its scale is not positive"


@functools.cache
def is_installed() -> bool:
    x = jax.ShapeDtypeStruct((1, 16, 1, 16), jnp.bfloat16)
    try:
        jax.eval_shape(functools.partial(_attend, "cudnn", {}), x, x, x)
    except RuntimeError:
        return False
    return True


@functools.cache
def device_request() -> Any:
    """A parameter that makes JAX name the devices at lowering, as cuDNN's partitioning needs.

    JAX does so only if it finds a partitioned call in the program, and it looks into parameters.
    """
    if not is_installed():
        return None
    identity = custom_partitioning(lambda x: x)
    identity.def_partition(partition=None, sharding_rule="i -> i")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(identity)(jax.ShapeDtypeStruct((1,), _F32))


def forward(
    spec: AttentionSpec, arrays: Arrays, implementation: Any = "cudnn"
) -> tuple[jax.Array, jax.Array]:
    """The result, and the statistics of the softmax that the backward kernel reads."""
    call = arguments(spec, arrays)
    result, pullback = jax.vjp(
        functools.partial(_attend, implementation, call.options), *call.arrays
    )
    queries, statistics = arrays[0], _positions(pullback, call)[1]
    if statistics is None:
        rows = jnp.zeros_like(queries, _F32, shape=queries.shape[:-1])
    else:
        rows = jax.tree.leaves(pullback)[statistics][..., : queries.shape[-2]]
    return _from_cudnn(result, queries.shape).astype(spec.out_dtype), rows.reshape(
        queries.shape[:-1]
    )


def backward(
    spec: AttentionSpec,
    arrays: Arrays,
    moving: Sequence[int],
    saved: tuple[jax.Array, jax.Array],
    cotangent: jax.Array,
    implementation: Any = "cudnn",
) -> list[jax.Array]:
    """The gradients of the arrays at `moving`, from what `forward` gave."""

    def prepare(*arrays: jax.Array) -> tuple[Any, Any]:
        call = arguments(spec, arrays)
        statics.update({k: v for k, v in call.options.items() if not isinstance(v, jax.Array)})
        return call.arrays, {k: v for k, v in call.options.items() if k not in statics}

    def arrange(x: jax.Array) -> jax.Array:
        return _to_cudnn(x.astype(spec.dtype), arrays[1].ndim - 2)

    statics: dict[str, Any] = {}
    moved = [arrays[i] for i in moving]
    prepared, to_arrays, options = jax.vjp(varying(prepare, arrays, moving), *moved, has_aux=True)
    call = Call(prepared, statics | options)
    _, pullback = jax.vjp(functools.partial(_attend, implementation, call.options), *prepared)
    # With the forward kernel's own results in their places, the one just traced is dropped.
    leaves, structure = jax.tree.flatten(pullback)
    result, statistics = _positions(pullback, call)
    if result is not None and statistics is not None:
        rows = saved[1].reshape(*leaves[statistics].shape[:2], -1)
        leaves[result], leaves[statistics] = arrange(saved[0]), _pad_to_even(rows, 2)
    return list(to_arrays(jax.tree.unflatten(structure, leaves)(arrange(cotangent))))


def _attend(implementation: Any, options: dict[str, Any], *arrays: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(*arrays, **options, implementation=implementation)


def _positions(pullback: Callable, call: Call) -> tuple[int | None, int | None]:
    """Where the result and the statistics are among the leaves of cuDNN's pullback."""
    queries, leaves = call.arrays[0], jax.tree.leaves(pullback)
    batch, rows, heads, _ = queries.shape
    made = {i: x for i, x in enumerate(leaves) if not any(x is given for given in call.arrays)}
    found = [
        [i for i, x in made.items() if (x.shape, x.dtype) == kind]
        for kind in ((queries.shape, queries.dtype), ((batch, heads, rows), _F32))
    ]
    return (found[0][0], found[1][0]) if all(len(each) == 1 for each in found) else (None, None)


def arguments(spec: AttentionSpec, arrays: Arrays) -> Call:
    """What makes JAX's function compute `spec`. It trains only on even lengths, so these are."""
    queries, keys, values, *extras = arrays
    rows, columns, rank = queries.shape[-2], keys.shape[-2], keys.ndim - 2
    block = Block(range(rows), range(columns), extras)
    band, bias = spec.band(rows, columns), []
    options: dict[str, Any] = {"scale": _scale(spec), "is_causal": band.high == 0}

    def arrange(x: jax.Array, padding: Any) -> jax.Array:
        return _pad_to_even(
            _pad_to_even(_like_scores(x, queries.shape, rank, columns), 3, padding), 2, None
        )

    is_static = not extras and all(s in spec.masks for s in spec.before if isinstance(s, Mask))
    is_banded = is_static and (band != (1 - rows, columns - 1) or not spec.masks)
    if is_banded and band.high in (0, columns - 1) and band.low == 1 - rows:
        pass
    elif is_banded and band.high == 0 and rows == columns:
        options["local_window_size"] = (-band.low, 0)
    elif is_banded or spec.empty_row_fill is not None:
        if (allowed := spec.allowed(block, queries.ndim)) is not None:
            # cuDNN gives NaN for a row with no key, which is put right afterwards anyway.
            options["mask"] = arrange(allowed | ~allowed.any(-1, keepdims=True), False)
    else:
        queries, offsets = _as_bias(spec, block, queries)
        bias = [arrange(offsets, _LOWEST_BIAS).astype(spec.dtype)]

    queries, keys, values = (_to_cudnn(x, rank) for x in (queries, keys, values))
    is_hidden = bias or "mask" in options or (options["is_causal"] and rows <= columns)
    if columns % 2 and not is_hidden:
        options["key_value_seq_lengths"] = jnp.full(len(keys), columns, np.int32)
    return Call((queries, keys, values, *bias), options)


def _as_bias(spec: AttentionSpec, block: Block, queries: jax.Array) -> tuple[jax.Array, jax.Array]:
    """All steps but the scale as one bias, and the queries that go with it.

    cuDNN takes the bias in 16 bits, so each row's largest entry is moved to zero, where rounding
    is finest. A row that is masked throughout has lost its scores in f32, and so gets no query.
    """
    shape = (*[1] * (queries.ndim - 2), len(block.rows), len(block.columns))
    offsets = run_steps(spec.before, jnp.zeros(shape, _F32), block)
    peak = lax.stop_gradient(offsets.max(-1, keepdims=True))
    is_lost = peak <= _ABSORBING
    for mask in spec.masks:
        if not mask.is_added and (allowed := mask.allowed(block)) is not None:
            is_lost |= ~lax.broadcast_to_rank(allowed, queries.ndim).any(-1, keepdims=True)
    return jnp.where(is_lost, 0, queries), jnp.maximum(offsets - peak, _LOWEST_BIAS)


def _scale(spec: AttentionSpec) -> float:
    return math.prod(step.factor for step in spec.before if isinstance(step, Scale))


def _split(shape: Sequence[int], batch_rank: int) -> tuple[Any, Any]:
    """The leading axes that are cuDNN's batch, and those that are its heads."""
    first_head = max(batch_rank - 1, 0)
    return shape[:first_head], shape[first_head:-2]


def _to_cudnn(x: jax.Array, batch_rank: int) -> jax.Array:
    """As (batch, length, heads, depth)."""
    x = x.reshape(*map(math.prod, _split(x.shape, batch_rank)), *x.shape[-2:])
    return _pad_to_even(x.swapaxes(1, 2), 1)


def _from_cudnn(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    return x[:, : shape[-2]].swapaxes(1, 2).reshape(shape)


def _like_scores(x: jax.Array, shape: Sequence[int], batch_rank: int, columns: int) -> jax.Array:
    """An extra as (batch or 1, heads or 1, rows, columns), for queries of `shape`."""
    groups = [
        own if math.prod(own) == 1 else whole
        for own, whole in zip(_split(x.shape, batch_rank), _split(shape, batch_rank), strict=True)
    ]
    x = jnp.broadcast_to(x, (*groups[0], *groups[1], shape[-2], columns))
    return x.reshape(*map(math.prod, groups), shape[-2], columns)


def _pad_to_even(x: jax.Array, axis: int, value: Any = 0) -> jax.Array:
    """With no `value`, the last entry is repeated."""
    if x.shape[axis] % 2 == 0:
        return x
    widths = [(0, int(each == axis)) for each in range(x.ndim)]
    return (
        jnp.pad(x, widths, "edge") if value is None else jnp.pad(x, widths, constant_values=value)
    )
