"""Carrying facts about values along a whole program, through its calls, loops and branches.

A fact is anything that `|` joins, such as a flag or a set.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from mpjax._jaxpr.control import CONTROL, Link, ref_links
from mpjax._jaxpr.graph import Atom, Graph, Node, Var

Fact = TypeVar("Fact")
Other = TypeVar("Other")


class Facts(Generic[Fact]):
    """What is known of each value. Of a literal, that is what `of_constant` says, if anything."""

    def __init__(self, nothing: Fact, of_constant: Callable[[Any], Fact] | None = None) -> None:
        self._nothing, self._of_constant = nothing, of_constant
        self._known: dict[Var, Any] = {}

    def __getitem__(self, atom: Atom) -> Fact:
        if isinstance(atom, Var):
            return self._known.get(atom, self._nothing)
        return self._of_constant(atom.val) if self._of_constant else self._nothing

    def of(self, atoms: Iterable[Atom]) -> tuple[Fact, ...]:
        return tuple(self[atom] for atom in atoms)

    def union(self, atoms: Iterable[Atom]) -> Fact:
        total: Any = self._nothing
        for atom in atoms:
            total = total | self[atom]
        return total

    def map(self, change: Callable[[Fact], Other]) -> "Facts[Other]":
        """Returns `change` of each variable's fact."""
        changed = Facts(change(self._nothing))
        changed._known = {var: change(fact) for var, fact in self._known.items()}
        return changed

    def add(self, pairs: Iterable[tuple[Atom, Any]]) -> bool:
        """Joins each fact to its value's, and says whether any was news."""
        is_news = False
        for atom, fact in pairs:
            if isinstance(atom, Var) and (joined := fact | self[atom]) != self[atom]:
                self._known[atom], is_news = joined, True
        return is_news


def forward(
    graph: Graph,
    inputs: Sequence[Fact],
    nothing: Fact,
    step: Callable[[Node, Facts[Fact]], Fact | list[Fact]],
    of_constant: Callable[[Any], Fact] | None = None,
) -> Facts[Fact]:
    """Starts from the facts of the inputs, and of the literals and arrays that it closes over.

    `step` gives the fact of all the results of a plain node, or a list with one for each.
    """
    facts = Facts(nothing, of_constant)
    if of_constant:
        bodies = (body for node, _ in graph.walk() for body in node.bodies)
        facts.add((v, of_constant(x)) for each in (graph, *bodies) for v, x in each.consts.items())
    facts.add(zip(graph.inputs, inputs, strict=True))

    def visit(item: Node | Link) -> bool:
        if isinstance(item, Node):
            found = step(item, facts)
            each = found if isinstance(found, list) else [found] * len(item.outputs)
            return facts.add(zip(item.outputs, each, strict=True))
        return facts.add([(item[1], facts[item[0]])])

    _settle(list(_items(graph)), visit)
    return facts


def derived(graph: Graph, inputs: Sequence[bool]) -> Facts[bool]:
    """Returns whether each value derives from one of the inputs that are marked."""
    return forward(graph, inputs, False, lambda node, facts: facts.union(node.inputs))


def backward(
    graph: Graph,
    outputs: Sequence[Fact],
    nothing: Fact,
    step: Callable[[Node, Facts[Fact]], Fact | list[Fact]],
    *,
    goes_round_loops: bool = True,
    enters_bodies: bool = True,
) -> Facts[Fact]:
    """Starts from the facts of the outputs.

    `step` gives the fact of all the operands of a plain node, or a list with one for each.
    """
    facts = Facts(nothing)
    facts.add(zip(graph.outputs, outputs, strict=True))

    def visit(item: Node | Link) -> bool:
        if isinstance(item, Node):
            found = step(item, facts)
            each = found if isinstance(found, list) else [found] * len(item.inputs)
            return facts.add(zip(item.inputs, each, strict=True))
        return facts.add([(item[0], facts[item[1]])])

    items = _items(graph, goes_round_loops) if enters_bodies else graph.nodes
    _settle(list(items)[::-1], visit)
    return facts


def _items(graph: Graph, goes_round_loops: bool = True) -> Iterator[Node | Link]:
    for node in graph.nodes:
        yield from ref_links(node)
        if not node.bodies:
            yield node
            continue
        links = CONTROL[node.name].links(node)
        yield from links.entering
        for body in node.bodies:
            yield from _items(body, goes_round_loops)
        yield from links.repeating if goes_round_loops else ()
        yield from links.leaving


def _settle(items: list[Node | Link], visit: Callable[[Node | Link], bool]) -> None:
    """Only a link can lead back, so without any, one sweep is enough."""
    has_links = not all(isinstance(item, Node) for item in items)
    while sum(map(visit, items)) and has_links:
        pass
