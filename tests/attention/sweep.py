"""Seeded cases: a form of attention, a mesh, each operand's sharding, and a transformation."""

import contextlib
import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

import mpjax
from tests.attention.forms import FORMS
from tests.autocast.checks import normal

CARDS = ("8.0", "8.9", "9.0", "10.0", "12.0")


def shared_keys(q, k, v, bias, is_real):
    return jax.nn.softmax(q.swapaxes(1, 2) @ k[0, :, 0].T / 4) @ v[0, :, 0]


def two_groups(q, k, v, bias, is_real):
    return jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2], is_causal=True)


def shifted_windows(q, k, v, bias, is_real):
    """As in Swin: the mask repeats along the batch."""
    q, k, v = (x.reshape(-1, 2, *x.shape[1:]) for x in (q, k, v))
    mask = jnp.where(is_real[:2, None, :, None] == is_real[:2, None, None], 0, -100.0)
    weights = jax.nn.softmax(jnp.einsum("bwqhd,bwkhd->bwhqk", q, k) / 4 + bias + mask)
    return jnp.einsum("bwhqk,bwkhd->bwqhd", weights, v).reshape(-1, *q.shape[2:])


def dense_mask(q, k, v, bias, is_real):
    return jax.nn.dot_product_attention(q, k, v, mask=(bias[:1] > -1) & is_real[:, None, None])


# A peaked softmax leaves nothing but rounding in the gradients of ALiBi's queries.
SWEPT = {name: fn for name, (fn, _) in FORMS.items() if name != "alibi"} | {
    fn.__name__: fn for fn in (shared_keys, two_groups, shifted_windows, dense_mask)
}


def _gradient(fn, moving=(0, 1, 2, 3)):
    return jax.value_and_grad(lambda *args: (fn(*args) ** 2).sum(), moving)


def _by_example(fn):
    def one(q, k, v, bias, is_real):
        return fn(q[0], k[0], v[0], bias, is_real[0])

    def run(q, k, v, bias, is_real):
        q, k, v, is_real = (x.reshape(2, 1, -1, *x.shape[1:]) for x in (q, k, v, is_real))
        return jax.vmap(one, (0, 0, 0, None, 0))(q, k, v, bias, is_real)

    return run


def _looped(fn):
    def run(q, *rest):
        return jax.lax.map(jax.checkpoint(lambda x: fn(q * x, *rest)), jnp.array([1.0, 0.5]))

    return run


TRANSFORMATIONS = {
    "forward": lambda fn: fn,
    "grad": _gradient,
    "grad of the queries": lambda fn: _gradient(fn, 0),
    "grad of vmap": lambda fn: _gradient(_by_example(fn)),
    "vmap of grad": lambda fn: _by_example(_gradient(fn)),
    "grad of scan of remat": lambda fn: _gradient(_looped(fn)),
    "jvp": lambda fn: lambda q, *rest: jax.jvp(lambda q: fn(q, *rest), (q,), (q,)),
}
MODES = ("auto", "auto", "auto", "auto, set", "explicit", "explicit, set", "manual", "half manual")


@dataclasses.dataclass(frozen=True)
class Case:
    """Heads and depth come as one axis, so a card may be given a part of a head."""

    form: str
    transformation: str
    mode: str
    mesh: tuple[int, int]
    specs: tuple[P, ...]
    length: int = 32
    heads: int = 2
    depth: int = 16
    card: str = "9.0"
    policy: str = "bf16/f32"

    @classmethod
    def draw(cls, seed):
        choice = random.Random(seed).choice
        mode, mesh = choice(MODES), choice([(2, 2), (2, 2), (4, 1), (1, 4)])
        length, heads = choice([32, 33, 64]), choice([2, 4, 6])

        def spec(shape):
            axes = [()] * len(shape)
            for name, count in zip("xy", mesh, strict=True):
                axis = choice([*range(len(shape)), None])
                if axis is not None and shape[axis] % (4 if axes[axis] else count) == 0:
                    axes[axis] += (name,)
            return P(*(each or None for each in axes))

        shapes = [*[(8, length, 8)] * 3, (heads, length, length), (8, length)]
        specs = [spec(shape) for shape in shapes]
        if "explicit" in mode:  # JAX refuses most other mixtures.
            specs = [P("x", None, choice([None, "y"]) if heads == 4 else None)] * 3 + [P(), P("x")]
        elif choice([True, False]):
            specs[1:3] = specs[0], specs[0]
        form, transformation = choice(sorted(SWEPT)), choice(sorted(TRANSFORMATIONS))
        sizes = length, heads, choice([16, 16, 16, 20, 64, 160, 192, 256])
        rest = choice(CARDS), choice(["bf16/f32", "bf16/f32", "f16/f32"])
        return cls(form, transformation, mode, mesh, tuple(specs), *sizes, *rest)

    def arrays(self):
        size, length = self.heads * self.depth, self.length
        shapes = [*[(8, length, size)] * 3, (self.heads, length, length)]
        floats = [np.asarray(normal(*shape, seed=i)) for i, shape in enumerate(shapes)]
        floats[0] = floats[0] * (16 / self.depth) ** 0.5
        return *floats, np.arange(length) >= np.arange(8)[:, None]

    @contextlib.contextmanager
    def on(self, devices):
        """Yields the function that lowers the case, wrapped or not."""
        kind = AxisType.Explicit if "explicit" in self.mode else AxisType.Auto
        mesh = Mesh(np.reshape(devices[:4], self.mesh), ("x", "y"), axis_types=(kind,) * 2)
        shapes = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))
            for x, spec in zip(self.arrays(), self.specs, strict=True)
        ]

        def lower(is_wrapped):
            def attend(q, k, v, *rest):
                split = (x.reshape(*x.shape[:2], self.heads, -1) for x in (q, k, v))
                return SWEPT[self.form](*split, *rest)

            fn = mpjax.autocast(attend, self.policy) if is_wrapped else attend
            if "manual" in self.mode:
                names = {"x"} if "half" in self.mode else {"x", "y"}
                specs = {"in_specs": (*[P("x")] * 3, P(), P("x")), "out_specs": P("x")}
                fn = jax.shard_map(fn, mesh=mesh, axis_names=names, **specs)
            traced = jax.jit(TRANSFORMATIONS[self.transformation](fn)).trace(*shapes)
            # An explicit mesh would name the platform "gpu", which JAX knows only with a card.
            return traced.lower(lowering_platforms=(devices[0].platform.replace("gpu", "cuda"),))

        is_set = "set" in self.mode
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh) if is_set else _NOTHING:
            yield lower


_NOTHING = contextlib.nullcontext()

# One for each way in which cards can share attention.
ALONG_BATCH, ALONG_LENGTH, ALONG_HEADS = P("x"), P(None, "x"), P(None, None, "x")
CHOSEN = {
    "shared keys": Case("shared_keys", "grad", "auto", (4, 1), (ALONG_BATCH, *[P()] * 4)),
    "a replicated mask": Case(
        "shifted_windows", "grad", "auto", (4, 1), (*[ALONG_BATCH] * 3, P(), P())
    ),
    "two groups on four cards": Case(
        "two_groups", "grad", "auto", (4, 1), (*[ALONG_HEADS] * 3, P(), P()), heads=8
    ),
    "six heads on four cards": Case(
        "causal", "grad", "auto", (4, 1), (*[ALONG_HEADS] * 3, P(), P()), heads=6
    ),
    "a sharded sequence": Case(
        "a sink as a column", "grad", "auto", (2, 2), (*[P(None, ("x", "y"))] * 3, P(), P())
    ),
    "an explicit mesh that is set": Case(
        "t5", "grad", "explicit, set", (4, 1), (*[ALONG_BATCH] * 3, P(), P())
    ),
    "half manual": Case(
        "causal", "grad", "half manual", (2, 2), (*[P("x", None, "y")] * 3, P(), P())
    ),
}
# How many cards share the work. The compiler gives six heads to two pairs.
SHARES = dict.fromkeys(CHOSEN, 4) | {"six heads on four cards": 2}
