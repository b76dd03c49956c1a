"""Finding the arrays as large as a head's logits that its loop leaves, so that none is unsaid."""

from collections.abc import Collection

from mpjax._autocast.rewrites.heads.region import Region
from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, map_nodes, size, variables
from mpjax._jaxpr.matching import source
from mpjax._jaxpr.record import Finding, Rewrite

_FREE = kinds.ANNOTATIONS | {"reshape", "squeeze"}


def is_made(graph: Graph, atom: Atom, made: Collection[Var]) -> bool:
    """Whether the step computes `atom`, and is not given it. `made` has such inputs of `graph`."""
    atom = source(graph, atom, _FREE)
    return isinstance(atom, Var) and (graph.producer(atom) is not None or atom in made)


def whole_operand(region: Region, loop: Node, made: Collection[Var]) -> str | None:
    """Says which array of the logits' size `loop` reads whole, if the step has to make one."""
    graph, given = region.graph, region.operands_of_heads()
    logits = min(size(head.node.result) for head in region.heads)
    for var in variables(loop.inputs):
        if 2 * size(var) > logits and var not in given and is_made(graph, var, made):
            maker = graph.producer(var)
            where = f"by a `{maker.name}`" if maker else "outside the loop or checkpoint around it"
            return f"its loss reads an array as large as its logits, which is made whole {where}"
    return None


def reconciled(step: Graph) -> Graph:
    """Takes back the finding that a head runs in chunks, if another pass has its logits whole."""
    findings = [each for each in step.findings() if each.rewrite is Rewrite.HEAD]
    refused = {(each.module, each.elements): each for each in findings if each.refusal}
    gradients = {
        (node.record.module, size(atom))
        for node, _ in step.walk()
        if node.name in kinds.MATMULS and node.record.is_head and node.record.is_gradient
        for atom in node.inputs[:2]
    }
    changes: dict[Finding, Finding] = {}
    for finding in findings:
        if not finding.refusal and (place := (finding.module, finding.elements)) in refused:
            changes[finding] = refused[place]
        elif not finding.refusal and place in gradients:
            changes[finding] = finding._replace(refusal="the gradient of its logits is made whole")

    def changed(node: Node) -> Node:
        found = node.record.findings
        return node.noting(findings=tuple(changes.get(x, x) for x in found)) if found else node

    if not changes:
        return step
    return step.replace(nodes=tuple(map_nodes(node, changed) for node in step.nodes))
