"""Finding the modules of an NNX model, and the policy of each module and parameter."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from mpjax._formats.matrix_codes import FROZEN
from mpjax._modules.nnx.frozen import FrozenParam, is_node, type_of
from mpjax._modules.placement import ModuleTag
from mpjax._modules.rules import Path
from mpjax._modules.tree import ModuleTree
from mpjax._policy.leaves import names_of
from mpjax._policy.policy import PrecisionPolicy, get_policy

# With this prefix, `repr` and `nnx.Dict` do not list the attribute.
TAG = "_pytree__mpjax"


def tag_of(node: Any) -> ModuleTag | None:
    return vars(node).get(TAG) if isinstance(node, nnx.Module) else None


class NnxTree(ModuleTree):
    module_class = nnx.Module
    tag_of = staticmethod(tag_of)

    @staticmethod
    def children(node: Any) -> Iterator[tuple[Path, Any]]:
        is_open = isinstance(node, nnx.Pytree) and not isinstance(node, FrozenParam)
        for name, value in vars(node).items() if is_open else ():
            for keys, leaf in jax.tree.leaves_with_path(value, is_leaf=is_node):
                if is_node(leaf):
                    yield (name, *names_of(keys)), leaf

    @property
    def parameter_types(self) -> dict[Path, list[type]]:
        parameters = self.each(nnx.Param, FrozenParam)
        return {path: [type_of(parameter)] for parameter, paths in parameters for path in paths}

    def parameters(self) -> Iterator[tuple[Path, Any, PrecisionPolicy]]:
        """Each parameter once, with its path and its own rule's policy, or its widest module's."""
        for parameter, paths in self.each(nnx.Param, FrozenParam):
            kind, widest = type_of(parameter), _widest(self.owner_policies(paths))
            yield paths[0], parameter, self.plan.storage_policy(paths, kind, self._modules, widest)


def _widest(policies: set[PrecisionPolicy]) -> PrecisionPolicy:
    dtype = functools.reduce(jnp.promote_types, (p.param_dtype for p in policies))
    wide_enough = sorted((p for p in policies if p.param_dtype == dtype), key=str)
    narrowness = {precision: rank for rank, precision in enumerate(FROZEN, 1)}
    return min(
        wide_enough, key=lambda p: narrowness.get(p.store_precision, 0), default=get_policy("f32")
    )
