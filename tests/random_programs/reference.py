"""What a program gives without mpjax, and how far the rounding of its policy may move that.

The plain program is traced with its containers written out, and interpreted in NumPy, so it costs
no compile. It can be run with a rounding at each place where the policy may have one. Each is to a
grid that is shifted at random, so that a few runs show the error's size in each row and column.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

import mpjax
from tests.random_programs import containers, entries, subject
from tests.random_programs.drawing import EXACT, HIDDEN, WIDTH


class Rounding(NamedTuple):
    """A format.

    Attributes:
        bits: Of the significand.
        levels: If values share a scale, how many steps the largest of them is.
        is_by_example: Whether only the values of one example share a scale.
    """

    bits: int
    levels: float = np.inf
    is_by_example: bool = False

    def __call__(self, x, rng):
        if x.dtype.kind != "f":
            return x
        is_finite, shift = np.isfinite(x), rng.uniform(1, 2)
        finite = np.where(is_finite, x, 0).astype(np.float64)
        fraction, exponent = np.frexp(finite * shift)
        rounded = np.ldexp(np.rint(fraction * 2.0**self.bits), exponent - self.bits) / shift
        axes = (-1, -2) if self.is_by_example and x.ndim > 2 else None
        if (step := abs(finite).max(axes, keepdims=True, initial=0) / self.levels).any():
            rounded += step * (rng.random(x.shape) - 0.5)
        return np.where(is_finite, rounded, x).astype(x.dtype)


F32, BF16, F16 = Rounding(20), Rounding(8), Rounding(11)
OPERANDS = {
    **{"f64": F32, "f32": F32, "tf32": Rounding(11), "bf16": BF16, "f16": F16},
    **dict.fromkeys(["fp8", "fp8-row", "mxfp8"], Rounding(3, 2.0**16)),
    "int8": Rounding(8, 127),
    **dict.fromkeys(["mxfp4", "nvfp4"], Rounding(2, 12)),
}
OF_DTYPE = {"float64": F32, "float32": F32, "bfloat16": BF16, "float16": F16}
SAVED_IN_INT8 = Rounding(6, 250, is_by_example=True)


def roundings(program):
    """The format of each kind of place."""
    policy = mpjax.get_policy(program.policy)
    output = OF_DTYPE[policy.output_dtype.name]
    plain = OF_DTYPE[policy.compute_dtype.name]
    stored = min(plain, OF_DTYPE[policy.param_dtype.name]) if plain == F32 else plain
    saved = SAVED_IN_INT8 if policy.options.get("saved") == "int8" else stored
    return {
        "operand": OPERANDS[str(policy).split("/")[0]],
        "product": plain,
        "scores": lambda x, _: x,  # A name that the program itself gives.
        "stream": BF16 if "stream" in policy.options else lambda x, _: x,
        "saved": saved,
        "result": output if "autocast" in (program.entry, program.around) else F32,
        "wide": F32,
        # Its last bit depends on the compiler. Beside a narrow matmul, that never shows.
        "arithmetic": Rounding(24) if plain == F32 else lambda x, _: x,
    }


def _both_ways(name):
    """Marks a value and its derivative as a place to round."""
    mark = jax.custom_jvp(lambda x: checkpoint_name(x, name))
    mark.defjvps(lambda tangent, *_: _linear_mark(tangent))
    return mark


def _linear_mark(x):
    return jax.lax.reduce_precision(x, 11, 52)  # It changes nothing, and is its own transpose.


def _as_saved(tree):
    return jax.tree.map(lambda x: checkpoint_name(x, "saved"), tree)


def _step(program, weights, x, state, inputs):
    plain = entries.as_function(program.functions(containers.written_out))

    def model(*args):
        result, state = plain(*args)
        return _both_ways("result")(result), state

    mark = _both_ways("result") if program.around == "autocast" else lambda x: x
    loss = subject.loss_function(program, model, mark=mark, saved=_as_saved)
    fn = functools.partial(loss, state=state, inputs=inputs)
    if program.derivative == "none":
        (value, aux), derivatives = fn(weights, x), ()
    elif program.derivative == "jvp":
        (value, aux), linear = jax.linearize(fn, weights, x)
        derivatives = _as_saved(linear)(*subject.tangents(weights, x))[1]["result"]
    else:
        value, pullback, aux = jax.vjp(fn, weights, x, has_aux=True)
        derivatives = _as_saved(pullback)(jnp.ones_like(value))
    return {"loss": value, **aux, "derivatives": derivatives}


def traced(program, *args):
    """A function of a step's arguments, and of `round(place, value)`."""
    is_f64 = args[1].dtype == np.float64
    with jax.enable_x64(is_f64):
        jaxpr, shapes = jax.make_jaxpr(functools.partial(_step, program), return_shape=True)(*args)

    def run(*args, round):
        with np.errstate(all="ignore"), jax.enable_x64(is_f64):
            results = _interpret(jaxpr, jax.tree.leaves(args), round)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run


def _interpret(closed, args, round, is_within_exact=False):
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
    values |= zip(jaxpr.invars, args, strict=True)

    def read(atom):
        return np.asarray(
            atom.val if isinstance(atom, core.Literal) else values[atom], atom.aval.dtype
        )

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, list(map(read, eqn.invars))
        is_exact = is_within_exact or EXACT in str(eqn.source_info.name_stack)
        if name in ("jit", "custom_jvp_call", "custom_vjp_call"):
            results = _interpret(*core.jaxprs_in_params(eqn.params), operands, round, is_exact)
        elif name == "name":
            results = [round(eqn.params["name"], *operands)]
        elif name == "reduce_precision":
            results = [round("result", *operands)]
        elif name in ("dot_general", "conv_general_dilated", "ragged_dot_general"):
            is_wide = is_exact or eqn.params["precision"] == (jax.lax.Precision.HIGHEST,) * 2
            results = _apply(eqn, [round("wide" if is_wide else "operand", x) for x in operands])
            results = [round("wide" if is_wide else "product", np.asarray(results[0]))]
        elif name == "gather" and operands[0].shape == (HIDDEN, WIDTH):  # An embedding's rows.
            results = [round("product", np.asarray(_apply(eqn, operands)[0]))]
        else:
            results = _apply(eqn, operands)
        if name in ("add", "mul", "reduce_sum"):
            results = [round("arithmetic", np.asarray(results[0]))]
        if name in _ON_THE_STREAM and _is_like_the_stream(eqn.outvars[0].aval.shape):
            results = [round("stream", np.asarray(results[0]))]
        values |= zip(eqn.outvars, results, strict=True)
    return list(map(read, jaxpr.outvars))


_ON_THE_STREAM = {"add", "add_any", "mul", "div", "concatenate", "dot_general"}


def _is_like_the_stream(shape):
    return len(shape) == 3 and shape[1] > 1 and shape[2] == WIDTH


def _apply(eqn, operands):
    """JAX compiles each primitive for each shape, so NumPy does the common ones."""
    name = eqn.primitive.name
    if name in _ELEMENTWISE:
        return [_ELEMENTWISE[name](*operands)]
    if name in _WITH_PARAMETERS:
        return [_WITH_PARAMETERS[name](*operands, **eqn.params)]
    if name == "split":
        return np.split(*operands, np.cumsum(eqn.params["sizes"])[:-1], eqn.params["axis"])
    return jax.tree.leaves(_in_jax(eqn.primitive, **eqn.params)(*operands))


@functools.cache
def _in_jax(primitive, **params):
    return subject.compiled(functools.partial(primitive.bind, **params))


def _dot(lhs, rhs, dimension_numbers, **_):
    def as_matrices(x, summed, batch):
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        sizes = [[x.shape[axis] for axis in axes] for axes in (batch, free, summed)]
        return x.transpose([*batch, *free, *summed]).reshape(list(map(math.prod, sizes))), sizes

    (left, (batch, rows, _)), (right, (_, columns, _)) = map(
        as_matrices, (lhs, rhs), *dimension_numbers
    )
    return (left @ right.mT).reshape([*batch, *rows, *columns])


def _broadcast(x, shape, broadcast_dimensions, **_):
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new), shape)


_ELEMENTWISE = {
    **{name: getattr(np, name) for name in ("add", "exp", "log", "log1p", "tanh", "abs", "square")},
    **{"add_any": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "and": np.bitwise_and, "or": np.bitwise_or},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "stop_gradient": np.asarray},
    **{name: getattr(np, name) for name in ("sin", "cos", "floor", "ceil", "sign", "sqrt")},
    **{"is_finite": np.isfinite, "not": np.invert, "rem": np.fmod},
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "div": np.divide,  # Reading an integer result truncates it.
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "convert_element_type": np.asarray,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}
_WITH_PARAMETERS = {
    "dot_general": _dot,
    "broadcast_in_dim": _broadcast,
    "reshape": lambda x, new_sizes, dimensions, **_: (
        x.transpose(dimensions) if dimensions else x
    ).reshape(new_sizes),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension],
    "slice": lambda x, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "cumsum": lambda x, axis, reverse: (
        np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
    ),
    "integer_pow": lambda x, y: x**y,
    "reduce_sum": lambda x, axes, **_: x.sum(tuple(axes)),
    "reduce_max": lambda x, axes, **_: x.max(tuple(axes)),
}
