"""Telling the user of a large gain that was not had: what, where, why, and what to write."""

import collections
import math
from collections.abc import Iterator

from mpjax._autocast.context import Context
from mpjax._autocast.precision.facts import Origin
from mpjax._formats import get_format
from mpjax._jaxpr import kinds
from mpjax._jaxpr.compat import mapped_examples
from mpjax._jaxpr.control import runs_of_body
from mpjax._jaxpr.graph import Graph, Node, dtype_of, is_narrow, size
from mpjax._jaxpr.record import Reason, Rewrite
from mpjax._ops.matmul import flops

_MANY_ELEMENTS = {Rewrite.ATTENTION: 2**24, Rewrite.HEAD: 2**26}
_MANY_PARAMETERS = 10**6
_MUCH_WORK = 0.25

_MESSAGES = {
    Rewrite.ATTENTION: (
        "The attention in {place} is not fused, as {refusal}. Its {count:,} scores take {memory} "
        "in f32. Write it as softmax(q @ k.T) @ v in one function, with only scales, biases and "
        "masks between the two matmuls and nothing else that reads the scores or the weights."
    ),
    Rewrite.HEAD: (
        "The head in {place} is not chunked, as {refusal}. Its {count:,} logits take {memory} in "
        "f32. Reduce them token by token, in the same loop or shard_map as the head, and return "
        "only what they reduce to."
    ),
}


class PerformanceWarning(UserWarning):
    """A large gain in speed or memory was not had. The numbers are right all the same.

    It is given at trace time, once for each attention with `2**24` scores or more that is not
    fused, for each head with `2**26` logits or more that `value_and_grad` does not chunk, and for a
    model of a million parameters or more with a quarter of its matmul work left wide. Your own
    rule or `fuse=off` silences it.

    Example:
        To make it an error:

        >>> import mpjax, warnings
        >>> with warnings.catch_warnings(action="error", category=mpjax.PerformanceWarning):
        ...     pass  # Trace the train step here.
    """


class OwnDtypeWarning(UserWarning):
    """A model's own `dtype=` defeats its policy."""


def refused(node: Node, refusal: str) -> Node:
    """`node`, with this as the reason why the rewrite that it was a candidate for did not fire."""
    findings = node.record.findings
    return node.noting(findings=findings and tuple(f._replace(refusal=refusal) for f in findings))


def missed_rewrites(graph: Graph, rewrite: Rewrite) -> Iterator[Warning]:
    """A size counts all the examples of any `vmap` that `graph` is being run under."""
    for kind, module, elements, refusal, is_turned_off in graph.findings():
        count = elements * mapped_examples()
        is_large = kind is rewrite and _MANY_ELEMENTS[kind] <= count < math.inf
        if is_large and refusal and not is_turned_off:
            memory = f"{count / 2**18:,.0f} MiB"
            text = _MESSAGES[kind].format(
                place=_place(module), refusal=refusal, count=count, memory=memory
            )
            yield PerformanceWarning(f"{text} To accept the cost, add fuse=off to the policy.")


def warn_of_attention(graph: Graph, context: Context) -> Graph:
    """A pass that changes nothing."""
    for warning in missed_rewrites(graph, Rewrite.ATTENTION):
        context.warn(warning)
    return graph


def warn_of_matmuls(graph: Graph, context: Context) -> Graph:
    """A pass that changes nothing. It comes while each matmul is still a node of its own."""
    runs = {
        node: math.prod(map(runs_of_body, around))
        for node, around in graph.walk()
        if node.record.decision and node.name in kinds.MATMULS
    }
    for warning in (*_own_dtype(list(runs), context), *_wide_work(graph, runs, context)):
        context.warn(warning)
    return graph


def _own_dtype(matmuls: list[Node], context: Context) -> Iterator[Warning]:
    cast = [node for node in matmuls if _reason(node) is Reason.AUTHOR_CAST]
    if context.knows_parameters and 2 * len(cast) > len(matmuls):
        dtype = dtype_of(cast[0].inputs[0])
        yield OwnDtypeWarning(
            f"The model casts most of its matmuls to {get_format(dtype)} by itself, so they do "
            f"not follow '{context.policy}'. Remove its `dtype={dtype}`, and the policy decides."
        )


def _wide_work(graph: Graph, runs: dict[Node, int], context: Context) -> Iterator[Warning]:
    wide = [
        node
        for node in runs
        if node.name != "matmul" and context.policy_at(node).compute_dtype.itemsize < 4
        if not all(map(is_narrow, node.inputs[:2]))
    ]
    if not wide or _count_parameters(graph, runs, context) < _MANY_PARAMETERS:
        return
    work = {node: count * flops(node) for node, count in runs.items()}
    total = sum(work.values())
    if not isinstance(total, int) or sum(map(work.__getitem__, wide)) < _MUCH_WORK * total:
        return
    by_reason: collections.Counter[Reason] = collections.Counter()
    for node in wide:
        by_reason[_reason(node)] += work[node]
    reason = by_reason.most_common(1)[0][0]
    largest = max((node for node in wide if _reason(node) is reason), key=work.__getitem__)
    cure = reason.cure or "If it can bear that, cast its operands to 16 bits yourself."
    yield PerformanceWarning(
        f"{by_reason.total() / total:.0%} of the matmul work stays wide under '{context.policy}', "
        f"at half the speed or less. The largest part is in {_place(largest.record.module)}, as "
        f"{reason.value}. {cure} "
        "To accept the cost, give it the rule 'f32/f32'. mpjax.inspect lists every matmul."
    )


def _count_parameters(graph: Graph, runs: dict[Node, int], context: Context) -> float:
    """A plain function's are known only as the weights of its matmuls."""
    if context.knows_parameters:
        origins = zip(graph.inputs, context.origins, strict=True)
        return sum(size(var) for var, origin in origins if Origin.PARAMETER in origin)
    weights = ((node, node.record.decision and node.record.decision.weight) for node in runs)
    return sum(runs[node] * size(node.inputs[side]) for node, side in weights if side is not None)


def _reason(matmul: Node) -> Reason:
    return matmul.record.decision.reason if matmul.record.decision else Reason.OUTSIDE


def _place(module: str | None) -> str:
    return f"'{module}'" if module else "the function itself"
