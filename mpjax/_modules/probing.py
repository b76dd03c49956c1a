"""Tracing a model that comes with no inputs, as NNX's and Equinox's do, to see its layers.

Its `__call__` is tried on abstract inputs of the widths that its parameters have. Where none fits,
or a matrix is left unread, its submodules are tried in the same way. Nothing is computed.
"""

import collections
import contextlib
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from mpjax._autocast.rewrites.dequantization import Use, find_weight_uses
from mpjax._jaxpr.record import Role
from mpjax._jaxpr.tracing import is_traced
from mpjax._modules.rules import Path
from mpjax._modules.storage import Wiring
from mpjax._policy.leaves import is_float_dtype

_BATCH, _LENGTH = 2, 16
_IMAGE_SIDES = (224, 32, 28)
_MOST_WIDTHS = 6

_KEY = re.compile(r"(.*_)?(key|rng)")
_FLAG = re.compile(r"(is_)?train(ing)?|decode|deterministic|inference|use_running_average")
_FLAGS_FOR_INFERENCE = ("deterministic", "inference", "use_running_average")
_INDICES = re.compile(r".*(positions?|pos|ids|tokens|labels|segments?)")


class Opened(NamedTuple):
    """A plain module with abstract, wide parameters, taken apart.

    Attributes:
        parameters: Each under one of its paths from the module.
        state: A pytree of all its other arrays.
        join: Makes a copy of the module from values like those two.
        kind: Equal for two modules that trace alike.
    """

    parameters: dict[Path, Any]
    state: Any
    join: Callable[[dict[Path, Any], Any], Any]
    kind: Any


def abstract(tree: Any) -> Any:
    """`tree` with only the shape and dtype of each array, which may be abstract already."""

    def bare(leaf: Any) -> Any:
        is_array = is_traced(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_array else leaf

    return jax.tree.map(bare, tree)


def probe(
    modules: Mapping[Path, Any], open_: Callable[[Any], Opened], wanted: Mapping[Path, Any]
) -> Wiring:
    """Finds the use of as many parameters as it can.

    Args:
        modules: All the modules of a plain model, by their paths.
        open_: Takes one apart.
        wanted: For each path of a parameter whose use matters, that parameter's key.
    """
    wiring = Wiring({}, set())
    traced: list[tuple[Any, dict[Path, Use]]] = []
    for path in sorted(modules, key=len):
        missing = (each for each, key in wanted.items() if key not in wiring.uses)
        if not (callable(modules[path]) and any(each[: len(path)] == path for each in missing)):
            continue
        opened = open_(modules[path])
        uses = next((uses for kind, uses in traced if _is_equal(kind, opened.kind)), None)
        if uses is None:
            traced.append((opened.kind, uses := _trace(modules[path], opened)))
        is_whole = not path and any(use.roles for use in uses.values())
        for inner, use in uses.items():
            key = wanted.get(path + inner, path + inner)
            if is_whole:
                wiring.uses[key] = use
            elif key not in wiring.uses:
                # A submodule's last layer leads to no other only because the rest is not there.
                roles: set[Role] = {Role.LAYER if role is Role.HEAD else role for role in use.roles}
                wiring.uses[key] = Use(roles, use.axes)
                wiring.seen_in_part.add(key)
    return wiring


def _is_equal(kind: Any, other: Any) -> bool:
    with contextlib.suppress(Exception):  # A static field may be an array.
        return bool(kind == other)
    return False


def _trace(module: Any, opened: Opened) -> dict[Path, Use]:
    """The uses in the first call that traces. Layers that `vmap` stacked are tried as one, too."""
    shapes = [leaf.shape for leaf in jax.tree.leaves(opened.parameters) if hasattr(leaf, "shape")]
    depth = _stack_depth(shapes)

    def first_layer(leaf: Any) -> Any:
        return leaf[0] if isinstance(leaf, jax.Array) and leaf.shape[:1] == (depth,) else leaf

    def run(unstacks: bool, rest: Callable, parameters: Any, state: Any, x: jax.Array) -> Any:
        arrays = parameters, state
        copy = opened.join(*(jax.tree.map(first_layer, arrays) if unstacks else arrays))
        args, kwargs = _arguments(copy, x, rest)
        return copy(*args, **kwargs)

    inputs = list(_inputs(shapes, depth))
    rests: list[Callable] = [lambda x: x]
    with contextlib.suppress(TypeError, ValueError):
        rests += [lambda _: None] * (sum(map(_is_required, _signature(module).values())) > 1)
    for unstacks, rest, x in itertools.product((False, True)[: 1 + bool(depth)], rests, inputs):
        with contextlib.suppress(Exception):  # A model refuses a wrong input in any way it likes.
            model = functools.partial(run, unstacks, rest)
            return find_weight_uses(model, opened.parameters, opened.state, x)
    return {}


def _stack_depth(shapes: Collection[tuple[int, ...]]) -> int | None:
    """The length of a short first axis that all the parameters have, if they may be stacked."""
    firsts = {shape[0] if shape else None for shape in shapes}
    is_short = any(len(shape) > 2 and shape[0] < max(shape) for shape in shapes)
    return firsts.pop() if len(firsts) == 1 and is_short else None


def _inputs(shapes: Collection[tuple[int, ...]], depth: int | None) -> Iterator[Any]:
    """Tokens, features and images, each with and without a batch."""
    leading = (_BATCH, _LENGTH), (_LENGTH,), ()
    yield from (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in leading)
    matrices = [shape[bool(depth) :] for shape in shapes if len(shape) > 1]
    counts = collections.Counter(sorted(n for shape in matrices for n in shape))
    floats = [(*start, n) for n, _ in counts.most_common(_MOST_WIDTHS) for start in leading]
    if kernels := [shape for shape in shapes if len(shape) == 4]:
        last, first = (min(shape[axis] for shape in kernels) for axis in (2, 1))
        floats += (x for n in _IMAGE_SIDES for x in ((_BATCH, n, n, last), (first, n, n)))
    if channels := [shape[1] for shape in shapes if len(shape) == 3]:
        floats.append((min(channels), _LENGTH))
    yield from (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in floats)


def _signature(module: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(type(module).__call__).parameters


def _is_required(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_variadic and parameter.name != "self"


def _arguments(module: Any, x: jax.Array, rest: Callable) -> tuple[list[Any], dict[str, Any]]:
    """`x`, and then what each other argument's name suggests, or else `rest(x)`."""
    signature = _signature(module)
    args, kwargs = [x], {}
    for name, parameter in list(signature.items())[2:]:
        is_required = _is_required(parameter)
        if not is_required and parameter.default is not None:
            continue
        if name == "rngs":
            value: Any = nnx.Rngs(0)
        elif _KEY.fullmatch(name) and (
            parameter.kind is parameter.KEYWORD_ONLY or "value" not in signature
        ):
            value = jax.random.key(0)
        elif _FLAG.fullmatch(name) or parameter.annotation in (bool, "bool"):
            value = name in _FLAGS_FOR_INFERENCE
        elif not is_required:
            continue
        elif _INDICES.fullmatch(name):
            value = jnp.zeros_like(x[..., 0] if is_float_dtype(x.dtype) else x, jnp.int32)
        else:
            value = None if "mask" in name else rest(x)
        if parameter.kind is parameter.POSITIONAL_ONLY:
            args.append(value)
        else:
            kwargs[name] = value
    return args, kwargs
