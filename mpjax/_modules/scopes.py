"""The paths of a plain function: its named scopes, and the source lines of matmuls outside them."""

import functools
import os
import sys
import sysconfig

from mpjax._jaxpr import compat, kinds
from mpjax._jaxpr.control import has_rule
from mpjax._jaxpr.graph import Graph, Node, map_bodies, map_nodes
from mpjax._jaxpr.name_stacks import scopes_of
from mpjax._jaxpr.record import Record
from mpjax._modules.placement import Placements
from mpjax._modules.rules import Path, Plan

_LIBRARIES = ("jax", "flax", "equinox", "haiku")
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


def mark_scopes(graph: Graph, plan: Plan, marks_paths: bool) -> Graph:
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
