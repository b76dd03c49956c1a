"""The third pass: gives each matmul its precision, and writes out every rounding as a cast.

Only a narrow matmul's operands are rounded, and its result if that is on its way to another one.
Under f16 the matmul does both itself, under scales, since a cast to f16 would lose range.
All else runs in the dtypes that it was traced with, so each loop and branch keeps its signature.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import lax

from mpjax._autocast.context import Context, changes_no_bit
from mpjax._autocast.normalize import normalize
from mpjax._autocast.precision import custom_rules
from mpjax._autocast.precision.demands import find_demands
from mpjax._autocast.precision.exact_operands import Widened, widened_from, with_factors_last
from mpjax._autocast.precision.facts import RETURNED, Demand, Origin, may_be_rounded
from mpjax._autocast.precision.forms import Form
from mpjax._autocast.precision.matmul_roles import find_roles, find_spared
from mpjax._autocast.precision.matmul_rules import Kept, Narrowed, Site
from mpjax._autocast.precision.origins import Origins
from mpjax._autocast.precision.precedents import Precedent, repeats_a_layer
from mpjax._autocast.precision.requests import find_requests
from mpjax._autocast.precision.splitting import mark_exact_weights, splitting_of
from mpjax._formats import Precision
from mpjax._jaxpr import kinds
from mpjax._jaxpr.control import runs_of_body
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, dtype_of, is_float, is_narrow, like, size
from mpjax._jaxpr.record import Decision, Finding, Reason, Request, Rewrite, Role
from mpjax._ops import thresholds
from mpjax._ops.identities import FEWEST_NARROW_GRADIENTS, WithGradientOf
from mpjax._ops.matmul import HIGHEST, Matmul, spec_of
from mpjax._policy import PrecisionPolicy


def assign_precision(graph: Graph, context: Context) -> Graph:
    return mark_exact_weights(graph.splice(_Assignment(graph, context).replacement))


def matmul_roles(graph: Graph, context: Context) -> dict[Node, tuple[Role, int | None]]:
    """The role of each matmul, and which of its operands is the weight."""
    assignment = _Assignment(graph, context)
    return {node: (role, assignment._site(node).weight) for node, role in assignment._roles.items()}


class _Assignment:
    def __init__(self, graph: Graph, context: Context) -> None:
        self._graph, self._context = graph, context
        self._around = dict(graph.walk())
        bodies = (body for node in self._around for body in node.bodies)
        self._graph_of = {node: each for each in (graph, *bodies) for node in each.nodes}
        self._narrow = context.narrow_nodes(graph)
        origins = Origins(graph, context)
        self._origins, self._forms = origins.facts, origins.forms
        self._honoured: dict[Node, Request] = {}
        self._overridden: dict[Node, Request] = {}
        self._spared: dict[Node, Reason] = {}
        self._widened: dict[Node, list[Widened]] = {}
        self._is_unread = False
        # Only the roles of the matmuls tell a request from a default, and a request changes what
        # is asked of its operands.
        self._demands = find_demands(graph, context, self._origins, self._demand_on_operands)
        self._read_requests()
        if Request.OPERANDS in self._honoured.values():
            self._demands = find_demands(graph, context, self._origins, self._demand_on_operands)
        sites = {node: self._site(node) for node in self._around if node.name in kinds.MATMULS}
        self._roles = find_roles(graph, context, sites, self._origins)
        if context.spared is not None and len(context.spared) <= 1:
            self._spared = {node: reason for node in sites for reason in context.spared if reason}
        else:
            self._spared = find_spared(sites, self._roles)

    def replacement(self, node: Node, graph: Graph) -> list[Node] | None:
        if node.name in kinds.MATMULS:
            return list(self._matmul(node))
        if custom_rules.may_multiply(node):
            return [self._with_rule(node)]
        if node not in self._narrow or not node.outputs:
            return None
        demand, dtype = self._demands[node.result], self._narrow[node].compute_dtype
        if not is_float(node.result) or is_narrow(node.result):
            return None
        if dtype == np.float16:
            return None
        if self._looks_up_a_large_table(node, demand):
            return list(_from_rounded_table(node, dtype))
        is_only_multiplied = demand & ~Demand.MIXING == Demand.MATMUL
        # It commutes with rounding. That makes ties, as only a layer's own rounding should.
        is_pooling = (
            node.name == "reduce_window_max" and Origin.MATMUL in self._origins[node.result]
        )
        if is_pooling and is_only_multiplied:
            return list(_run_in(node, dtype))
        return None

    def _looks_up_a_large_table(self, node: Node, demand: Demand) -> bool:
        """An embedding is a weight like any other, and a sharded one is gathered whole."""
        if node.name != "gather" or size(node.inputs[0]) < thresholds.TABLE_ELEMENTS:
            return False
        origin = self._origins[node.inputs[0]]
        is_weight = self._context.knows_parameters and self._context.is_weight(origin)
        return is_weight and may_be_rounded(demand)

    def _site(self, node: Node, demand: Demand | None = None) -> Site:
        demand = self._demands[node.result] if demand is None else demand
        origins = self._origins.of(node.inputs[:2])
        return Site(node, self._context_at(node), origins, demand, self._forms[node])

    def _context_at(self, node: Node) -> Context:
        rule = node.record.rule
        return self._context.replace(policy=rule) if rule else self._context

    def _choose(self, site: Site) -> Kept | Narrowed:
        choice = site.choose(self._honoured.get(site.node) is Request.OPERANDS)
        reason = self._spared.get(site.node)
        is_exact = site.node in self._widened
        if reason and isinstance(choice, Narrowed) and site.policy.compute_precision.is_scaled:
            return Narrowed(reason, Precision.BF16)
        if is_exact and isinstance(choice, Narrowed) and choice.precision.is_scaled:
            return Narrowed(choice.reason, Precision.BF16)
        return choice

    def _demand_on_operands(self, node: Node, on_result: Demand) -> Demand:
        choice = self._choose(site := self._site(node, on_result))
        is_narrowed = isinstance(choice, Narrowed) and choice.precision is not Precision.TF32
        may_mix = site.form is not Form.OTHER or bool(site.context.precedents)
        mixing = Demand.MIXING if may_mix and not site.has_parameter else Demand.NONE
        return (Demand.MATMUL if is_narrowed else RETURNED | Demand.WIDE_MATMUL) | mixing

    def _read_requests(self) -> None:
        context = self._context
        sites = [self._site(node) for node in self._around if node.name in kinds.MATMULS]
        at_stake = [s for s in sites if s.node in self._narrow and isinstance(s.choose(), Narrowed)]
        if context.trace_narrow is None or not at_stake:
            return
        if (narrow := context.trace_narrow()) is None:
            self._is_unread = True
            return
        requests, doubtful = find_requests(self._graph, normalize(narrow, context))
        layers = [site for site in sites if site.weight is not None]
        certain = [site for site in layers if site.node not in doubtful]
        # The layers in doubt have no vote, unless that would leave one layer to speak for all.
        is_default = self._is_default(certain if len(certain) > 1 else layers, requests)
        for site in sites:
            if request := requests.get(site.node):
                is_network = site.weight is not None or site.is_attention
                loses = is_default and is_network and request is Request.OPERANDS
                is_moot = not isinstance(site.choose(), Narrowed) or site.node not in self._narrow
                if request is Request.OPERANDS and not (loses or is_moot):
                    request = self._unless_widened(site)
                if not (loses and is_moot):
                    (self._overridden if loses else self._honoured)[site.node] = request

    def _unless_widened(self, site: Site) -> Request:
        """Operands that were widened from the compute dtype give the same products in it."""
        graph, dtype = self._graph_of[site.node], site.policy.compute_dtype
        operands = [widened_from(graph, atom, dtype) for atom in site.node.inputs[:2]]
        if None in operands:
            return Request.OPERANDS
        self._widened[site.node] = list(filter(None, operands))
        return Request.RESULT

    def _is_default(self, layers: list[Site], requests: dict[Node, Request]) -> bool:
        """Whether most layers, by number and by size, ask for f32. A lone matmul is no model.

        The size of a last layer with many classes does not count, as it may outweigh all the rest.
        """
        runs = [math.prod(map(runs_of_body, self._around[site.node])) for site in layers]
        sizes = [n * size(s.node.inputs[s.weight or 0]) for n, s in zip(runs, layers, strict=True)]
        inner = [0 if _has_many_classes(s) else n for n, s in zip(sizes, layers, strict=True)]
        sizes = inner if any(inner) else sizes
        asks = [requests.get(site.node) is Request.OPERANDS for site in layers]

        def is_most(amounts: list[Any]) -> bool:
            return bool(
                2 * sum(n for n, yes in zip(amounts, asks, strict=True) if yes) > sum(amounts)
            )

        return (
            is_most(runs) and is_most(sizes) and (self._context.knows_parameters or sum(runs) > 1)
        )

    def _matmul(self, node: Node) -> Iterator[Node]:
        site = self._site(node)
        choice = self._choose(site)
        request = self._honoured.get(node) or self._overridden.get(node)
        decision = Decision(
            self._roles[node],
            site.weight,
            choice.reason,
            Request.PRECISION if choice.reason is Reason.ASKED_PRECISION else request,
            is_overridden=node in self._overridden,
            are_requests_unread=self._is_unread and isinstance(choice, Narrowed),
            could_go_narrow=isinstance(choice, Narrowed)
            or (choice.reason is Reason.POLICY_WIDE and site.could_go_narrow),
        )
        node = node.noting(decision=decision)
        findings = _if_not_fused(site, choice)
        if isinstance(choice, Narrowed):
            before, node, after = with_factors_last(node, self._widened.get(site.node, ()))
            for step in (*before, *self._narrowed(node, site, choice), *after):
                yield step.noting(findings=findings) if step.name == "matmul" else step
        elif choice.reason is Reason.POLICY_WIDE and (op := _as_ours(site)):
            node = node.beside(op, node.inputs, node.outputs).noting(findings=findings)
            is_cast = choice.dtype or getattr(node.result.aval, "weak_type", False)
            yield from _run_in(node, op.spec.out_dtype) if is_cast else [node]
        elif choice.dtype is None:
            node = node.noting(findings=findings)
            yield node.replace(params={**node.params, "precision": choice.precision})
        else:
            changes = {"precision": choice.precision, "preferred_element_type": choice.dtype}
            yield from _run_in(node.replace(params={**node.params, **changes}), choice.dtype)

    def _narrowed(self, node: Node, site: Site, choice: Narrowed) -> Iterator[Node]:
        is_rounded = self._is_rounded(site) and not is_narrow(node.result)
        are_weights = [self._context.is_weight(o) and Origin.MATMUL not in o for o in site.origins]
        spec = spec_of(node, choice.precision, dtype_of(node.result))
        operands = list(node.inputs)
        if choice.precision is Precision.FP16:
            weight = are_weights.index(True) if sum(are_weights) == 1 else None
            rounded = (*(not is_weight for is_weight in are_weights), is_rounded)
            is_weighting = [Origin.ATTENTION in origin for origin in site.origins]
            scores = is_weighting.index(True) if any(is_weighting) else spec.scores
            known = weight if self._context.knows_parameters else None
            spec = dataclasses.replace(
                spec, weight=known, likely_weight=weight, scores=scores, rounded=rounded
            )
            are_kept = [dtype_of(atom) == np.float16 for atom in operands[:2]]
        else:
            spec = dataclasses.replace(spec, out_dtype=spec.operand_dtype) if is_rounded else spec
            # A weight goes in wide, so that its gradient comes straight from the accumulator.
            are_kept = [
                is_weight and is_float(atom) and not _has_narrow_gradient(atom, site.policy)
                for atom, is_weight in zip(operands, are_weights, strict=False)
            ]
        for position, (atom, is_kept) in enumerate(zip(operands, are_kept, strict=False)):
            if dtype_of(atom) != spec.operand_dtype and not is_kept:
                operands[position] = cast = like(atom, spec.operand_dtype)
                yield node.cast(atom, cast)
        if spec.out_dtype == dtype_of(node.result) and not getattr(
            node.result.aval, "weak_type", 0
        ):
            yield node.beside(Matmul(spec), operands, node.outputs)
        else:
            result = like(node.result, spec.out_dtype)
            yield from (
                node.beside(Matmul(spec), operands, [result]),
                node.cast(result, node.result),
            )

    def _is_rounded(self, site: Site) -> bool:
        """Whether the result of a narrow matmul is rounded too."""
        # cuDNN has no 16-bit kernel with a wide result, and every convolution's norm takes a sum.
        is_summed = Demand.SUMMED in site.demand and site.node.op is not lax.conv_general_dilated_p
        is_asked_wide = site.is_cast or site.node in self._honoured
        return may_be_rounded(site.demand) and not (is_summed or is_asked_wide)

    def _with_rule(self, node: Node) -> Node:
        context = self._context_at(node)
        inner = [each for each, _ in node.bodies[0].walk() if each.name in kinds.MATMULS]
        choices = [self._choose(self._site(each)) for each in inner]
        reasons = [choice.reason if isinstance(choice, Kept) else None for choice in choices]
        layers = [self._site(each).is_layer for each in inner]
        precedents = (
            tuple(map(Precedent.of, inner, reasons, layers)) if node in self._narrow else ()
        )
        return custom_rules.under_policy(
            node,
            context.replace(
                origins=self._origins.of(node.inputs),
                demands=self._demands.of(node.outputs),
                wide_reason=node.record.wide_reason or context.wide_reason,
                precedents=precedents or context.precedents,
                spared=frozenset(map(self._spared.get, inner)),
                trace_narrow=None,
                warn=lambda _: None,  # Its body has been looked at here.
            ),
        )


def _as_ours(site: Site) -> Matmul | None:
    """Returns our form of a wide matmul, if it is a layer to split or attention to fuse."""
    policy, splitting = site.policy, splitting_of(site)
    if not (splitting or site.may_be_fused_wide):
        return None
    node = site.node.replace(params={**site.node.params, "precision": HIGHEST})
    spec = spec_of(node, policy.compute_precision, policy.compute_dtype)
    return Matmul(dataclasses.replace(spec, splitting=splitting))


def _has_many_classes(layer: Site) -> bool:
    is_last = not layer.demand & (Demand.MATMUL | Demand.WIDE_MATMUL)
    return is_last and bool(layer.widths) and layer.widths[1] >= thresholds.CHUNKED_CLASSES


def _if_not_fused(site: Site, choice: Kept | Narrowed) -> tuple[Finding, ...] | None:
    """The finding for a matmul of scores. It goes with the matmul, if a fusion replaces that."""
    is_scores = site.is_attention and Demand.ATTENTION in site.demand
    is_layer = site.is_layer or repeats_a_layer(site.node, site.context.precedents)
    is_scores |= isinstance(choice, Narrowed) and not is_layer and Demand.WEIGHTING in site.demand
    if not is_scores or changes_no_bit(site.policy):
        return None
    node, is_off = site.node, site.policy.options.get("fuse") == "off"
    refusal = "its scores pass through a step that the fusion does not know"
    return (Finding(Rewrite.ATTENTION, node.record.module, size(node.result), refusal, is_off),)


def _has_narrow_gradient(weight: Atom, policy: PrecisionPolicy) -> bool:
    return policy.options.get("grads") == "bf16" and size(weight) >= FEWEST_NARROW_GRADIENTS


def _from_rounded_table(node: Node, dtype: Any) -> Iterator[Node]:
    """The gradient is still summed wide, as a common token has thousands of terms."""
    table, *indices = node.inputs
    rounded, rows = like(table, dtype), like(node.result, dtype)
    widened, exact = Var(node.result.aval), Var(node.result.aval)
    yield node.cast(table, rounded)
    yield node.replace(inputs=(rounded, *indices), outputs=(rows,))
    yield node.cast(rows, widened)
    yield node.replace(outputs=(exact,))
    yield node.beside(WithGradientOf(), [widened, exact], node.outputs)


def _run_in(node: Node, dtype: Any) -> Iterator[Node]:
    """`node` on operands that are cast to `dtype`, with its result cast back."""
    operands: list[Atom] = [like(atom, dtype) for atom in node.inputs[:2]]
    result = like(node.result, dtype)
    yield from map(node.cast, node.inputs, operands)  # type: ignore[arg-type]
    yield node.replace(inputs=(*operands, *node.inputs[2:]), outputs=(result,))
    yield node.cast(result, node.result)
