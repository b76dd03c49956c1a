"""Choosing the cheapest modules to keep wide, given a way to measure any choice."""

import bisect
from collections.abc import Callable, Mapping, Sequence

Error = Callable[[frozenset[str]], float]  # Of the gradient, with these modules wide.


def choose_wide(costs: Mapping[str, float], error: Error, tolerance: float) -> frozenset[str]:
    """Modules whose widening meets `tolerance`, none of them needlessly. All, if none can.

    Args:
        costs: What is lost by widening each module. All are positive.
        error: Measures a choice. It is asked the same thing more than once.
        tolerance: The largest error to accept.
    """
    everything = frozenset(costs)
    if error(everything) > tolerance:
        return everything
    blame = _blame(costs, error, tolerance)
    order = sorted(costs, key=lambda path: -blame[path] / costs[path])
    return _shortest(order, costs, error, tolerance)


def _blame(costs: Mapping[str, float], error: Error, tolerance: float) -> dict[str, float]:
    """The squared error that each module causes when it alone is narrow. Those roughly add up.

    A group is halved only while it causes more than its part of the tolerance, so one bad module
    among n takes about 2 log n runs to find.
    """
    everything, total = frozenset(costs), sum(costs.values())
    floor = error(everything) ** 2
    blame, groups = {}, [list(costs)]
    while groups:
        group = groups.pop()
        caused = max(error(everything.difference(group)) ** 2 - floor, 0)
        cost = sum(costs[path] for path in group)
        if len(group) > 1 and caused > (tolerance**2 - floor) * cost / total:
            groups += [group[: len(group) // 2], group[len(group) // 2 :]]
        else:
            blame.update({path: caused * costs[path] / cost for path in group})
    return blame


def _shortest(
    order: Sequence[str], costs: Mapping[str, float], error: Error, tolerance: float
) -> frozenset[str]:
    """The shortest head of `order` that is enough, less those of it that can be spared."""
    count = bisect.bisect_left(
        range(len(order)), True, key=lambda n: error(frozenset(order[:n])) <= tolerance
    )
    wide = frozenset(order[:count])
    for path in sorted(order[:count], key=lambda path: -costs[path]):
        if error(wide - {path}) <= tolerance:
            wide -= {path}
    return wide
