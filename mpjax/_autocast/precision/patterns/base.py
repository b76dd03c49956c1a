"""What a pattern is."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

from mpjax._autocast.precision.facts import DIRECT, Demand, Origin
from mpjax._jaxpr.graph import Graph, Node, Op, Var
from mpjax._jaxpr.inlining import extract, free_variables
from mpjax._jaxpr.record import BLANK
from mpjax._jaxpr.replay import replay


@dataclasses.dataclass(frozen=True)
class Pattern(Op):
    """Some steps as one operation on its first operand. Its value is that of the author's steps."""

    steps: Graph

    @classmethod
    @abc.abstractmethod
    def match(cls, graph: Graph, last: Node) -> Node | None:
        """The node to put in place of `last`, if the pattern ends there."""

    @abc.abstractmethod
    def can_save_narrow(self, graph: Graph, node: Node, demand: Demand) -> bool:
        """Whether 16 bits serve its derivative, given the demand on its result."""

    @classmethod
    def collapse(cls, operand: Var, nodes: Sequence[Node], *fields: Any) -> Node:
        inputs = list(dict.fromkeys([operand, *free_variables(nodes)]))
        last = nodes[-1]
        own = [node.replace(record=BLANK) for node in nodes]
        return last.beside(cls(extract(own, inputs, last.outputs), *fields), inputs, last.outputs)

    def origin(self, of_operands: Origin) -> Origin:
        return of_operands

    def demand(self, on_result: Demand) -> Demand:
        return on_result & ~DIRECT | Demand.COMPUTED

    def __call__(self, *operands: Any) -> Sequence[Any]:
        return replay(self.steps, operands)
