"""Carrying facts about values along a whole program, through its calls, loops and branches.

A fact is anything that `|` joins, such as a flag or a set.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from mpjax._jaxpr.control import CONTROL, Link
from mpjax._jaxpr.graph import Atom, Graph, Node, Var

Fact = TypeVar("Fact")


class Facts(Generic[Fact]):
    """What is known of each value. Of a literal, nothing is."""

    def __init__(self, nothing: Fact) -> None:
        self._nothing = nothing
        self._known: dict[Var, Any] = {}

    def __getitem__(self, atom: Atom) -> Fact:
        return self._known.get(atom, self._nothing) if isinstance(atom, Var) else self._nothing

    def of(self, atoms: Iterable[Atom]) -> tuple[Fact, ...]:
        return tuple(self[atom] for atom in atoms)

    def union(self, atoms: Iterable[Atom]) -> Fact:
        total: Any = self._nothing
        for atom in atoms:
            total = total | self[atom]
        return total

    def add(self, pairs: Iterable[tuple[Atom, Any]]) -> bool:
        """Joins each fact to its value's, and says whether any was news."""
        is_news = False
        for atom, fact in pairs:
            if isinstance(atom, Var) and (joined := fact | self[atom]) != self[atom]:
                self._known[atom], is_news = joined, True
        return is_news


def forward(
    graph: Graph, inputs: Sequence[Fact], nothing: Fact, step: Callable[[Node, Facts[Fact]], Fact]
) -> Facts[Fact]:
    """Starts from the facts of the inputs. `step` gives that of the results of a plain node."""
    facts = Facts(nothing)
    facts.add(zip(graph.inputs, inputs, strict=True))

    def visit(item: Node | Link) -> bool:
        if isinstance(item, Node):
            return facts.add(dict.fromkeys(item.outputs, step(item, facts)).items())
        return facts.add([(item[1], facts[item[0]])])

    _settle(list(_items(graph)), visit)
    return facts


def backward(
    graph: Graph,
    outputs: Sequence[Fact],
    nothing: Fact,
    step: Callable[[Node, Facts[Fact]], Fact],
) -> Facts[Fact]:
    """Starts from the facts of the outputs. `step` gives that of the operands of a plain node."""
    facts = Facts(nothing)
    facts.add(zip(graph.outputs, outputs, strict=True))

    def visit(item: Node | Link) -> bool:
        if isinstance(item, Node):
            fact = step(item, facts)
            return facts.add((atom, fact) for atom in item.inputs)
        return facts.add([(item[0], facts[item[1]])])

    _settle(list(_items(graph))[::-1], visit)
    return facts


def _items(graph: Graph) -> Iterator[Node | Link]:
    for node in graph.nodes:
        if not node.bodies:
            yield node
            continue
        links = CONTROL[node.name].links(node)
        yield from links.entering
        for body in node.bodies:
            yield from _items(body)
        yield from links.repeating
        yield from links.leaving


def _settle(items: list[Node | Link], visit: Callable[[Node | Link], bool]) -> None:
    """Only a link can lead back, so without any, one sweep is enough."""
    has_links = not all(isinstance(item, Node) for item in items)
    while sum(map(visit, items)) and has_links:
        pass
