"""Which parameter a leaf of the state belongs to, and so how it is sharded."""

from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mpjax._optimizer.state import Tree
from mpjax._policy.leaves import is_concrete


def visible_sharding(leaf: Any) -> NamedSharding | None:
    """The sharding of an array, or that in a tracer's type. Automatic axes do not show there."""
    holder = jax.typeof(leaf) if isinstance(leaf, jax.core.Tracer) else leaf
    sharding = getattr(holder, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


class StateSharding:
    """The shardings of some parameters, looked up by the path of a leaf in the state."""

    def __init__(self, params: Tree) -> None:
        self._params = dict(jax.tree.leaves_with_path(params))

    def _sharding(self, path: Any, leaf: Any) -> NamedSharding | None:
        """The sharding of the parameter whose path ends `path`, if it suits `leaf`."""
        for start in range(len(path) + 1):
            param: Any = self._params.get(path[start:])
            if (sharding := visible_sharding(param)) is not None and param.ndim == leaf.ndim:
                shards = zip(
                    leaf.shape, param.shape, sharding.shard_shape(param.shape), strict=True
                )
                if all(length * shard % max(whole, 1) == 0 for length, whole, shard in shards):
                    return sharding
        return None

    def shard_shape(self, path: Any, leaf: Any) -> tuple[int, ...]:
        sharding = self._sharding(path, leaf)
        return leaf.shape if sharding is None else sharding.shard_shape(leaf.shape)

    def shardings(self, state: Tree) -> Tree:
        """For `jit`'s `out_shardings`: each leaf as its parameter, and the rest replicated."""
        on_mesh = (visible_sharding(leaf) for leaf in self._params.values() if is_concrete(leaf))
        some = next(filter(None, on_mesh), None)
        if some is None:
            return None
        replicated = NamedSharding(some.mesh, PartitionSpec())
        return jax.tree.map_with_path(lambda *each: self._sharding(*each) or replicated, state)


def place_like(value: jax.Array, like: Any) -> jax.Array:
    """`value` with the sharding of `like`, if that is on a mesh."""
    sharding = visible_sharding(like)
    if sharding is None or not isinstance(sharding.mesh, Mesh):
        return value
    return jax.device_put(value, sharding)
