"""The table of steps from which programs are made. A new rewrite adds a row to `STEPS`.

A step may be as steep as it likes, since the budget follows from the reference's own sensitivity.
But one that jumps must keep a margin from its jump, which no matmul's rounding can cross.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.autocast.spellings import SPELLINGS, second_difference
from tests.autocast.test_precision_rules import NEAR_MISSES, SOFTMAXES, centred, inverse_deviation
from tests.random_programs import attention
from tests.random_programs.containers import MAPS
from tests.random_programs.drawing import BATCH, EXACT, HIDDEN, WIDTH, Step


def rms_norm(h):
    return h * lax.rsqrt((h**2).mean(-1, keepdims=True) + 1e-2)


def layer_norm(h):
    return centred(h) * lax.rsqrt(h.var(-1, keepdims=True) + 1e-2)


ACTIVATIONS = {
    "tanh": jnp.tanh,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "softplus": jax.nn.softplus,
    "sine": jnp.sin,
    "squared ReLU": lambda u: jax.nn.relu(u) ** 2 / 2,
    "gate": lambda u: jax.nn.sigmoid(u[..., ::-1]) * u,
    "log": lambda u: jnp.log(u * u + 0.1),
}


def mlp(draw):
    first, bias, second = (
        draw.weight(WIDTH, HIDDEN),
        draw.weight(HIDDEN),
        draw.weight(HIDDEN, WIDTH),
    )
    norm = draw.choice("norm", {None: lambda h: h, "RMS": rms_norm, "layer": layer_norm})
    activation = draw.choice("activation", ACTIVATIONS)
    return Step(lambda h, a: activation(norm(h) @ a[first] + a[bias]) @ a[second])


def _convolved(h, w):
    numbers = "NWC", "WIO", "NWC"
    rows, kernel = h.reshape(-1, *h.shape[-2:]), jnp.stack([w, w.T])
    return lax.conv_general_dilated(rows, kernel, (1,), "SAME", dimension_numbers=numbers).reshape(
        h.shape
    )


SMOOTH = {
    "matmul": lambda h, w: h @ w,
    "tied": lambda h, w: jnp.tanh(h @ w) @ w.T,
    "pairs": lambda h, w: (h @ w) @ h.mT @ h / 32,
    "halves": lambda h, w: jnp.concatenate([jnp.split(h @ w, 2, -1)[1], h[..., :16]], -1),
    "gather": lambda h, w: (h @ w)[..., np.arange(h.shape[-2]) // 2, :],
    "cumsum": lambda h, w: (h @ w).cumsum(h.ndim - 2) / 4,
    "triangle": lambda h, w: jnp.where(np.tri(*h.shape[-2:], dtype=bool), h @ w, h),
    "stop_gradient": lambda h, w: h * lax.stop_gradient(jnp.tanh(h @ w)),
    "offset norm": lambda h, w: layer_norm(h + 100) @ w,
    "offset logits": lambda h, w: 4 * jax.nn.softmax(jnp.tanh(h) @ w - 90) @ w,
    "peaked": lambda h, w: jax.nn.softmax(jnp.tanh(h) + 10 * np.eye(h.shape[-2], WIDTH)) @ w,
    "softmax and its log": lambda h, w: (
        (p := jax.nn.softmax(10 * jnp.tanh(h))) @ w + jnp.log(p).mean(-1, keepdims=True) / 8
    ),
    "weight on the left": lambda h, w: jnp.tanh(w @ h.mT).mT,
    "normalized weight": lambda h, w: h @ (w / jnp.linalg.norm(w, axis=0)),
    "a part of the weight": lambda h, w: h[..., :16] @ w[8:24] + h @ w[::-1],
    "asked for f32": lambda h, w: jnp.matmul(jnp.tanh(h @ w), w, precision="highest"),
    "convolution": lambda h, w: _convolved(jnp.tanh(h), w),
}


def smooth(draw):
    w, fn = draw.weight(WIDTH, WIDTH), draw.choice("form", SMOOTH)
    return Step(lambda h, a: fn(h, a[w]))


def pattern(draw):
    """A softmax or a norm, or what is nearly one. These are written for a square matrix."""
    scaled_first = {"scaled first": lambda s: centred((s + 100) * inverse_deviation(s + 100))}
    w, fn = draw.weight(WIDTH, WIDTH), draw.choice("form", SOFTMAXES | NEAR_MISSES | scaled_first)
    rows, spread = np.arange(WIDTH, dtype=np.int32) % draw.length, draw.normal(WIDTH, WIDTH) / 4

    def run(h, a):
        square = jnp.tanh(h[..., rows, :]) + spread
        return ((jax.vmap(fn) if h.ndim > 2 else fn)(square) @ a[w])[..., : draw.length, :]

    return Step(run)


def marker(draw):
    """A missing value has a marker, which the layer looks for."""
    missing = draw.choice("marker", [0.0, -999.0, 0.1, np.nan, np.inf])
    is_missing = draw.input(draw.rng.random((BATCH, draw.length, WIDTH)) < 0.4)
    has_norm = np.isfinite(missing) and draw.chance("norm")
    w = draw.weight(WIDTH, WIDTH)

    def run(h, a):
        is_given = ~jnp.isnan(h) if np.isnan(missing) else h != missing
        return jnp.where(
            is_given, (layer_norm(h) if has_norm else jnp.where(is_given, h, 0)) @ a[w], 0
        )

    return Step(run, lambda h, a: jnp.where(a[is_missing], missing, 2 + jnp.tanh(h)))


def _with_tangent(plain, tangent):
    """Its rule does not call itself. In a loop, JAX's second derivative would lose that call."""
    fn = jax.custom_jvp(plain)
    fn.defjvp(lambda primals, tangents: (plain(*primals), tangent(*primals, *tangents)))
    return fn


_spike = _with_tangent(lambda u: jnp.tanh(u), lambda u, du: jnp.where(u > 0, du, 0))

# Of a value, and the offset that it is near.
JUMPS = {
    "comparison": lambda h, offset: (h > offset).astype(h.dtype),
    "floor": lambda h, offset: jnp.floor(h) % 2,
    "ceil": lambda h, offset: jnp.ceil(h) - offset,
    "round": lambda h, offset: jnp.round(h + 0.5) % 2,
    "integer cast": lambda h, offset: (h.astype(jnp.int32) % 2).astype(h.dtype),
    "lookup": lambda h, offset: jnp.float32([1, -1, 2])[h.astype(jnp.int32) % 3],
    "sign": lambda h, offset: jnp.sign(h - offset),
    "remainder": lambda h, offset: h % 1,
    "maximum": lambda h, offset: jnp.maximum(h, offset) - offset,
    "clip": lambda h, offset: jnp.clip(h, offset - 1, offset + 1) - offset,
    "abs": lambda h, offset: abs(h - offset),
    "fast sine": lambda h, offset: jnp.sin(50 * h),
    "shifted ReLU": lambda h, offset: jax.nn.relu(h + -offset),
    "steep tanh": lambda h, offset: jnp.tanh(200 * (h + -offset)),
    "steep sigmoid": lambda h, offset: jax.nn.sigmoid(h * np.full(WIDTH, 200.0) - 200 * offset),
    "bell": lambda h, offset: 1 / (1 + (500 * (h + -offset)) ** 2),
    "a rule that compares": lambda h, offset: _spike(h + -offset),
}


def jump(draw):
    """The values are so near whole numbers that a 16-bit copy is on the wrong side of them."""
    offset, fn = draw.choice("offset", [3, 40]), draw.choice("jump", JUMPS)
    shape = (BATCH, draw.length, WIDTH)
    near = offset + draw.rng.integers(-2, 3, shape) + draw.rng.choice([-1, 1], shape) / 1024
    name, w = draw.input(np.float32(near)), draw.weight(WIDTH, WIDTH)
    norm = draw.choice("norm", {None: lambda h: h / offset, "RMS": rms_norm, "layer": layer_norm})

    def run(h, a):
        return (norm(h) @ a[w]) * fn(h, offset)

    return Step(run, lambda h, a: a[name] + jnp.tanh(h) / 2048)


# Of values that differ by too little for 16 bits.
CHOICES = {
    "argmax": lambda h: jax.nn.one_hot(h.argmax(-1), WIDTH),
    "the largest": lambda h: (h == h.max(-1, keepdims=True)).astype(h.dtype),
    "row's maximum": lambda h: h.max(-1, keepdims=True),
    "top k": lambda h: jnp.tile(lax.top_k(h, 4)[0], WIDTH // 4),
    "sort": jnp.sort,
    "larger neighbour": lambda h: jnp.maximum(h, h[..., ::-1]),
    "pooling": lambda h: lax.reduce_window(
        h, -np.inf, lax.max, (1,) * (h.ndim - 1) + (2,), (1,) * h.ndim, "SAME"
    ),
}


def choice(draw):
    order = draw.rng.random((BATCH, draw.length, WIDTH)).argsort(-1)
    name, w = draw.input(np.float32(1 + order / 1024)), draw.weight(WIDTH, WIDTH)
    # With no mpjax too, JAX 0.10 aborts on a sort's gradient where devices split one example.
    aborts = {"a mesh", "map"} <= draw.traits and jax.__version_info__ < (0, 12)
    choices = {name: fn for name, fn in CHOICES.items() if not (aborts and name == "sort")}
    fn, is_multiplied = draw.choice("choice", choices), draw.chance("multiplied")

    def run(h, a):
        chosen = jnp.broadcast_to(fn(h), h.shape)
        return (chosen + h) @ a[w] / 2 if is_multiplied else (h @ a[w]) * chosen

    return Step(run, lambda h, a: a[name] + jnp.tanh(h) / 4096)


# Each takes an offset of 100 from a value.
CANCELLATIONS = {
    "subtracted": lambda h: h - 100,
    "added": lambda h: h + np.full(WIDTH, -100, np.float32),
    "scaled first": lambda h: h * np.full(WIDTH, 0.5, np.float32) - 50,
    "neighbours": lambda h: h - h[..., ::-1],
    "a stencil": lambda h: h + h[..., ::-1] + -2 * jnp.roll(h, 1, -1),
    "centred": centred,
    "centred over tokens": lambda h: h + -h.mean(-2, keepdims=True),
    "a ratio": lambda h: 100 * (h / 100 + -1),
    "a log": lambda h: 100 * jnp.log(h / 100),
    "a norm": layer_norm,
}


def offset(draw):
    """The layer's input is far from zero, and only its last digits count."""
    fn, (first, second) = draw.choice("cancelled", CANCELLATIONS), _two_weights(draw)
    return Step(lambda h, a: jnp.tanh(fn(h) @ a[first]) @ a[second], lambda h, _: h + 100)


def exactly(fn):
    """Marks matmuls that the reference does not round. No name decides anything in mpjax."""
    return jax.named_scope(EXACT)(fn)


def _ill_conditioned(draw):
    """Returns a function that spreads values of unit size a little around a structure."""
    centre, direction = draw.normal(2, WIDTH)
    along = draw.normal(draw.length, 1)
    structures = {
        "clustered": 2 * centre,
        "offset": np.full(WIDTH, 3, np.float32),
        "correlated": 2 * centre + along * direction / 50,
    }
    base = draw.choice("inputs", structures)
    name = draw.input(np.float32(np.broadcast_to(base, (BATCH, draw.length, WIDTH))))
    return lambda u, a: a[name] + u / 8


def no_layer(draw):
    """A matmul whose result cancels. Its spelling is drawn, and `Draw.spelling` can change it."""
    name = draw.choice("arithmetic", list(SPELLINGS))
    spellings = SPELLINGS[name]
    index = (draw.rng.integers(len(spellings)) + draw.spelling) % len(spellings)
    draw.words.append(f"spelling {index}")
    near, (first, second) = _ill_conditioned(draw), _two_weights(draw)
    gain = {"squared distance": 2, "cosine distance": 500, "covariance": 500}.get(name, 0.1)
    then = draw.choice("then", {None: lambda u: u, "tanh": jnp.tanh, "exp": lambda u: jnp.exp(-u)})
    columns = np.arange(WIDTH) % draw.length

    def run(h, a):
        pairs = exactly(spellings[index])(near(jnp.tanh(h), a), near(jnp.tanh(h @ a[first]), a))
        is_of_features = name == "covariance"
        pairs = pairs[..., : draw.length, :] if is_of_features else pairs[..., columns]
        return then(gain * pairs) @ a[second]

    return Step(run)


def table(draw):
    """A stencil on an uneven grid, which takes the curvature of a smooth field."""
    grid = np.linspace(1, 2, WIDTH + 2) ** draw.choice("stretch", [1, 1.5, 2])
    stencil, w = second_difference(grid), draw.weight(WIDTH, WIDTH)
    field = np.float32(np.sin(grid))
    differentiate = exactly(lambda u: u @ stencil.T)
    return Step(
        lambda h, a: differentiate((2 + jnp.tanh(h @ a[w])[..., :1]) * field) / 2 + jnp.tanh(h)
    )


def iterated_inverse(draw):
    """The inverse of a delta rule's triangle, whose powers are large if the keys are correlated."""
    near, (first, second) = _ill_conditioned(draw), _two_weights(draw)
    eye = np.eye(8, dtype=np.float32)

    def invert(lower):
        inverse, power = eye - lower, lower
        for _ in range(2):
            power = power @ power
            inverse += inverse @ power
        return inverse

    def run(h, a):
        keys = rms_norm(near(jnp.tanh(h @ a[first]), a))[..., :8, :]
        inverse = exactly(invert)(jnp.tril(keys @ keys.mT / WIDTH, -1))
        rows, columns = np.ix_(np.arange(draw.length) % 8, np.arange(WIDTH) % 8)
        return inverse[..., rows, columns] @ a[second]

    return Step(run)


def extreme(draw):
    """The layer's input is out of f16's range, until the layer brings it back."""
    size, (first, second) = draw.choice("size", [1e-8, 1e-5, 1e5, 1e8]), _two_weights(draw)
    forms = {
        "scaled": lambda h: h / size,
        "RMS": lambda h: h * lax.rsqrt((h * h).mean(-1, keepdims=True) + size**2 / 100),
        "layer": lambda h: centred(h) * lax.rsqrt(h.var(-1, keepdims=True) + size**2 / 100),
        "ReLU": lambda h: jax.nn.relu(h) / size,
    }
    fn = draw.choice("brought back", forms)
    return Step(
        lambda h, a: jnp.tanh(fn(h) @ a[first]) @ a[second],
        lambda h, _: size * (2 + jnp.tanh(h)) * (-1) ** np.arange(WIDTH, dtype=np.float32),
    )


# Each is in proportion to its stream, and to each of its weights, up to the given powers.
HOMOGENEOUS = {
    "two layers": (lambda h, w: (h @ w) @ w.T, 1, 2),
    "a gate": (lambda h, w: ((h @ w) * (h @ w.T)) @ w, 2, 3),
    "squared ReLU": (lambda h, w: jax.nn.relu(h @ w) ** 2 @ w, 2, 3),
    "pairs": (SMOOTH["pairs"], 3, 1),
    "weight on the left": (lambda h, w: (w @ (w @ h.mT)).mT, 1, 2),
    "convolutions": (lambda h, w: _convolved(_convolved(h, w), w), 1, 2),
}


def far(draw):
    """The matmuls' operands, results and cotangents are far outside f16's range."""
    fn, degree, weights = draw.choice("form", HOMOGENEOUS)
    size = draw.choice("size", [1e-12, 1e-8, 1e7, 1e12]) ** (1 / degree)
    factor = draw.choice("weight", [1, 1e-6, 1e6]) ** (1 / weights)
    sizes = [size, 1 / size if draw.chance("examples apart") else size]
    name, w = draw.input(np.float32(sizes).reshape(BATCH, 1, 1)), draw.weight(WIDTH, WIDTH)

    def run(h, a):
        result = fn(jnp.tanh(h) * a[name], a[w] * factor)
        return result * (1 / a[name]) ** degree * factor**-weights

    return Step(run)


KINKS = {
    "ReLU": jax.nn.relu,
    "maximum": lambda u: jnp.maximum(u, 0),
    "where": lambda u: jnp.where(u > 0, u, 0),
    "leaky ReLU": jax.nn.leaky_relu,
    "abs": jnp.abs,
}


def quiet_units(draw):
    """Each unit follows one input, which is far from zero, and some are 1,000 times quieter."""
    signs = draw.input(np.sign(draw.normal(BATCH, draw.length, WIDTH)))
    loudness = np.where(draw.rng.random(WIDTH) < 0.2, 1e-3, 1)
    first = draw.weight(WIDTH, WIDTH, change=lambda w: (np.eye(WIDTH) + w / 20) * loudness)
    second, kink = draw.weight(WIDTH, WIDTH), draw.choice("kink", KINKS, ["ReLU"])
    return Step(lambda h, a: kink((a[signs] + jnp.tanh(h) / 4) @ a[first]) @ a[second])


# What a rule makes of its operand and its cotangent.
BACKWARD_RULES = {
    "reversed": lambda u, g: -g / 2,
    "a surrogate": lambda u, g: g / (1 + u * u),
    "a term of its own": lambda u, g: g + u / 32,
    "a constant": lambda u, g: jnp.full_like(g, 1 / 32),
    "clipped": lambda u, g: jnp.clip(g, -0.01, 0.01),
    "normalized": lambda u, g: g * lax.rsqrt((g * g).sum(-1, keepdims=True) + 1e-2) / 8,
    "squashed": lambda u, g: jnp.tanh(32 * g) / 32,
    "guided": lambda u, g: jnp.maximum(g, 0),
}


def custom_vjp(draw):
    rule, first, second = draw.choice("rule", BACKWARD_RULES), *_two_weights(draw)
    identity = jax.custom_vjp(lambda u: u)
    identity.defvjp(lambda u: (u, u), lambda u, g: (rule(u, g),))
    return Step(lambda h, a: identity(h @ a[first]) @ a[second])


def custom_vjp_layer(draw):
    decay, w = draw.choice("decay", [0.0, 0.1]), draw.weight(WIDTH, WIDTH)

    def backward(saved, g):
        h, w, result = saved
        g = g * (1 - result**2)
        return g @ w.T, jnp.einsum("...i,...j->ij", h, g) + decay * w

    layer = jax.custom_vjp(lambda h, w: jnp.tanh(h @ w))
    layer.defvjp(lambda h, w: (result := jnp.tanh(h @ w), (h, w, result)), backward)
    return Step(lambda h, a: layer(h, a[w]))


def custom_jvp(draw):
    first, second = _two_weights(draw)
    slope = draw.choice("slope", {"straight through": jnp.ones_like, "a surrogate": jnp.cos})
    fn = _with_tangent(
        lambda u, w: jnp.tanh(u) @ w, lambda u, w, du, dw: (du * slope(u)) @ w + jnp.tanh(u) @ dw
    )
    return Step(lambda h, a: fn(h @ a[first], a[second]))


def _two_weights(draw):
    return draw.weight(WIDTH, WIDTH), draw.weight(WIDTH, WIDTH)


UPDATES = {
    "sum": lambda old, new: old + new,
    "average": lambda old, new: 0.999 * old + 0.001 * new,
    "interpolated": lambda old, new: old + (new - old) / 1000,
    "unless it is the first": lambda old, new: jnp.where(old == 0, new, old + new),
    "root of squares": lambda old, new: jnp.sqrt(old * old + 100 * new * new),
    "log of a sum": lambda old, new: jnp.logaddexp(old, 297 + new),
    "product": lambda old, new: old * (1 + new / 1000),
    "scatter-add": lambda old, new: old.at[..., ::2].add(new[..., ::2]),
    "written back": lambda old, new: old.at[..., :8].set(old[..., :8] + new[..., :8]),
}


def running_state(draw):
    """It starts as after many calls, where a 16-bit one has stalled."""
    names = draw.choice("names", [("sum_k", "sum_v"), ("mean", "var"), ("key", "value")])
    # Sixteen bits hold these, since `wrap` rounds what is named as a KV cache until it is called.
    starts = 300 + 2 * draw.rng.integers(-2, 3, (2, BATCH, 1, WIDTH))
    names = list(map(draw.variable, names, starts))
    update, (first, second) = draw.choice("update", UPDATES), _two_weights(draw)

    def run(h, a):
        u = jnp.tanh(h @ a[first])
        for name, new in zip(names, (u, u * u), strict=True):
            a[name] = update(a[name], lax.stop_gradient(new.mean(-2, keepdims=True)))
        return (u * a[names[0]] / a[names[1]]) @ a[second]

    return Step(run)


def experts(draw):
    first, second = draw.weight(4, WIDTH, WIDTH), draw.weight(4, WIDTH, WIDTH)
    rows = BATCH * draw.length - draw.choice("rows in no group", [0, 3])
    sizes = draw.rng.multinomial(rows, draw.rng.dirichlet([0.5] * 4))
    name = draw.input(np.int32([sizes] * BATCH))

    def run(h, a):
        u = jax.nn.silu(lax.ragged_dot(h.reshape(-1, WIDTH), a[first], a[name][0]))
        return lax.ragged_dot(u, a[second], a[name][0]).reshape(h.shape)

    return Step(run)


class Row(NamedTuple):
    """How to draw a step, how often, and the traits with which it is never or more often drawn."""

    build: Callable
    share: int
    never_with: tuple[str, ...] = ()
    often_with: tuple[str, ...] = ()

    def share_among(self, traits):
        if traits.intersection(self.never_with):
            return 0
        return self.share * (3 if traits.intersection(self.often_with) else 1)


# A stream that is rounded on request loses a marker, crosses a jump, and cancels to nothing.
_NEEDS_EVERY_DIGIT = ("stream=bf16",), ("checkpoint", "checkpoint of dots", "checkpoint of names")

STEPS = {
    "attention": Row(attention.attention, 10),
    "attention, divided last": Row(attention.attention_divided_last, 2),
    "JAX's attention": Row(attention.jaxs_attention, 1),
    "cached attention": Row(attention.cached_attention, 1, ("f32/bf16",)),
    "MLP": Row(mlp, 2, often_with=("budget=0", "budget=0.3")),
    "smooth": Row(smooth, 3),
    "pattern": Row(pattern, 2),
    "marker": Row(marker, 1, *_NEEDS_EVERY_DIGIT),
    "jump": Row(jump, 2, *_NEEDS_EVERY_DIGIT),
    "choice": Row(choice, 1, *_NEEDS_EVERY_DIGIT),
    "offset": Row(offset, 1, *_NEEDS_EVERY_DIGIT),
    "no layer": Row(no_layer, 3, ("stream=bf16",)),
    "table": Row(table, 1, ("stream=bf16",)),
    "iterated inverse": Row(iterated_inverse, 1, ("stream=bf16",)),
    "extreme": Row(extreme, 1, often_with=("f16/f32",)),
    # A quantized format's one scale for a tensor loses the smaller example.
    "far": Row(far, 2, ("quantized",), ("f16/f32", "f16/f16")),
    # A scale that a quiet unit shares with loud ones silences it.
    "quiet units": Row(quiet_units, 2, ("quantized",), ("saved=int8",)),
    "custom_vjp": Row(custom_vjp, 1, ("jvp",), ("f16/f32", "f16/f16")),
    "custom_vjp layer": Row(custom_vjp_layer, 1, ("jvp", *MAPS)),
    "custom_jvp": Row(custom_jvp, 1),
    "running state": Row(running_state, 2, often_with=("bf16/bf16", "f16/f16")),
    "experts": Row(experts, 1, (*MAPS,), ("quantized",)),
}
