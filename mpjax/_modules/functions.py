"""`autocast`: the adapter for plain functions.

A function's paths are its named scopes, and the source lines of the matmuls outside them.
"""

import dataclasses
import functools
import os
import sys
import sysconfig
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import jax
from flax import nnx

from mpjax._autocast import PolicyResult, run_function
from mpjax._jaxpr import compat, kinds
from mpjax._jaxpr.control import has_rule
from mpjax._jaxpr.graph import Graph, Node, map_bodies, map_nodes
from mpjax._jaxpr.name_stacks import scopes_of
from mpjax._jaxpr.record import Record
from mpjax._modules import libraries
from mpjax._modules.nnx.call import call_on_objects
from mpjax._modules.placement import Placements
from mpjax._modules.rules import Path, Plan, make_plan
from mpjax._policy.leaves import is_float_array
from mpjax._policy.policy import PolicyLike
from mpjax._policy.roles import Fields, as_fields

Args = ParamSpec("Args")
Result = TypeVar("Result")

_LIBRARIES = ("jax", "flax", "equinox", "haiku")
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


def autocast(
    fn: Callable[Args, Result],
    policy: PolicyLike,
    *,
    rules: Mapping[str, PolicyLike] | None = None,
    fields: Fields | None = None,
) -> Callable[Args, Result]:
    """Makes a function run its matmuls and convolutions in the policy's compute precision.

    Their operands are rounded, in the backward pass too, and they accumulate in f32. All that
    lies between them is computed wide, so masks, norms and sums behave as in f32. The function
    is traced as by `jax.jit`, except that arguments and results may be any Python values.

    Each effect, such as a callback or a write to a ref or an NNX module, happens once and in order.
    All rounds of a loop are rounded alike, so if the last one's result is returned, none is. Arrays
    that `fn` closes over keep their dtypes. So do its inputs, where code that fixes a dtype clashes
    with wide ones. `checkify` reports a narrow matmul's NaN at the `mul` that follows it.

    Example:
        >>> import jax.numpy as jnp
        >>> layer = autocast(lambda w, x: jnp.tanh(x @ w), "bf16/f32")
        >>> layer(jnp.ones((32, 32)), jnp.ones((2, 32))).dtype
        dtype('float32')

    Args:
        fn: Any JAX function. For a model of Flax, Equinox or Haiku, `wrap` does more.
        policy: Anything that `get_policy` takes. Of nested autocasts, the innermost wins.
        rules: Maps a glob over `jax.named_scope` paths to the policy that computes inside them,
            as for `wrap`. A matmul in no scope has its source line for a path: `"model.py:12"`.
        fields: The roles of named arguments and results. Those with a role are never narrowed.

    Returns:
        A function like `fn`. Its floating results have the policy's output dtype, except
        scalars, fields with a role and what derives from a wide argument of its own shape, which
        stay wide, and a 16-bit argument that it only writes into, which keeps its dtype, as does
        an Equinox or Haiku state. If `fn` is a module that holds its parameters, the function is a
        pytree with the same leaves.

    Raises:
        ValueError: From a call in which a rule matches nothing, or two rules tie.
    """
    if (library := libraries.library_of(fn.__class__)) == "haiku":
        raise TypeError("autocast takes a function. For Haiku, write mpjax.wrap(model, policy).")
    if not callable(fn):
        raise TypeError(
            f"autocast takes the function first, as in autocast(fn, policy); got {fn!r}."
        )
    settings = Settings(make_plan(policy, rules, None), as_fields({} if fields is None else fields))
    if library in ("equinox", "nnx"):
        return functools.wraps(fn, updated=())(jax.tree_util.Partial(settings, fn))  # type: ignore[return-value]
    return settings.around(fn)


@dataclasses.dataclass(frozen=True)
class Settings:
    """What `autocast` was asked for. `marks_paths` is for a report."""

    plan: Plan
    roles: Fields
    marks_paths: bool = False

    def around(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(fn, updated=())
        def under_policy(*args: Any, **kwargs: Any) -> Any:
            return self(fn, *args, **kwargs)

        vars(under_policy)["_mpjax_autocast"] = self, fn
        return under_policy

    def __call__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        mark = functools.partial(_mark_scopes, plan=self.plan, marks_paths=self.marks_paths)
        run = functools.partial(run_function, self.plan.policy, roles=self.roles, mark=mark)
        returned = call_on_objects(run, fn, (args, kwargs))
        self.plan.warn_once(returned.warnings)
        if self.plan.policy.is_off:
            return returned.result
        if sys.modules.get("haiku") and (haiku := libraries.adapter_named("haiku")).takes_state(fn):
            (result, state), old = returned.result, args[1] if args[1:] else kwargs["state"]
            return self._finish(result, returned, ()), haiku.next_state(state, old)
        return self._finish(returned.result, returned, (fn, args, kwargs))

    def _finish(self, result: Any, returned: PolicyResult, given: Any) -> Any:
        policy, states = self.plan.policy, libraries.classes_in("equinox.nn", "State")

        def finish(path: Any, leaf: Any) -> Any:
            if isinstance(leaf, states):
                return libraries.adapter_named("equinox").next_state(leaf, given)
            if not is_float_array(leaf):
                return leaf
            is_wide = leaf.ndim == 0 or self.roles.keeps_wide(path)
            dtype = policy.wide_dtype(leaf.dtype) if is_wide else policy.output_dtype
            return returned.finish(leaf, dtype)

        whole = (*states, nnx.Pytree)
        return jax.tree.map_with_path(finish, result, is_leaf=lambda x: isinstance(x, whole))


def taken_apart(fn: Any) -> tuple[Settings, Callable[..., Any]] | None:
    """The settings and the original of a function that `autocast` returned.

    A decorator around it may have copied its attributes, but wraps another function.
    """
    found = getattr(fn, "_mpjax_autocast", None)
    return found if found and getattr(fn, "__wrapped__", None) is found[1] else None


def _mark_scopes(graph: Graph, plan: Plan, marks_paths: bool) -> Graph:
    """Marks a function's trace with the policies of its rules and, for a report, with its paths."""
    if not (plan.rules or marks_paths):
        return graph
    placements = Placements(plan)

    def mark(graph: Graph, around: Path) -> Graph:
        return graph.replace(nodes=tuple(marked(node, around) for node in graph.nodes))

    def marked(node: Node, around: Path) -> Node:
        path = around + _scopes_of(node)
        # A derivative rule is traced later and apart, and JAX's own calls are traced once for all.
        # A loop of JAX's own, as in `fori_loop`, is no such call: it runs the user's code.
        is_jax_call = node.name == "jit" and any(kinds.jax_function(node))
        is_entered = bool(node.bodies) and not (has_rule(node) or is_jax_call)
        if not (is_entered or path) and kinds.holds(node, kinds.MATMULS):
            path = _line_of(node)
        module = "/".join(path) if marks_paths else None
        facts = Record(module, placements[path].ruled)

        def noted(node: Node) -> Node:
            if not node.record.written_under:  # The innermost policy wins.
                node = node.replace(record=node.record.within(facts))
            return node.noting(module=module) if module is not None else node

        if is_entered:
            return map_bodies(noted(node), lambda body: mark(body, path))
        return map_nodes(node, noted)

    graph = mark(graph, ())
    plan.check_all_match(dict.fromkeys(placements, ()), {}, noun="scope")
    return graph


def _scopes_of(node: Node) -> Path:
    """Without `einsum`'s subscripts."""
    return tuple(
        part
        for name in scopes_of(node.record)
        if "," not in name and "->" not in name
        for part in name.split("/")
        if part
    )


def _line_of(node: Node) -> Path:
    """The innermost line of the user's. There is none in a function that is all a library's."""
    for file, line in compat.lines_of(node.traceback):
        if file.startswith(_OURS):
            break
        if not _is_in_a_library(file):
            return (f"{os.path.basename(file)}:{line}",)
    return ()


@functools.lru_cache(maxsize=1024)
def _is_in_a_library(file: str) -> bool:
    folders = [sys.modules[name].__path__[0] for name in _LIBRARIES if sys.modules.get(name)]
    is_standard = os.path.dirname(file) == sysconfig.get_path("stdlib")
    return is_standard or file.startswith(tuple(folder + os.sep for folder in folders))
