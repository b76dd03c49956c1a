"""Count a program's matmul work from its StableHLO, with no help from mpjax."""

import collections
import math
import re

EXEMPT = "exempt"


def matmul_work(traced, *, exempt=False):
    """Multiply-adds by operand dtype, as lowered for a GPU. Outer products add nothing up, and
    are left out.

    With `exempt`, the products that are meant to stay wide are counted apart: complex ones, and
    those whose author asked for a precision.
    """
    module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    functions = {op.attributes["sym_name"].value: op for op in module.body.operations}
    work = collections.Counter()

    def visit(op, repeats):
        kind = op.operation.name
        if kind in ("stablehlo.dot_general", "stablehlo.convolution"):
            terms = _terms_in_each_sum(op)
            dtype = "*".join(sorted({str(x.type.element_type) for x in op.operands}))
            if exempt and ("complex" in dtype or "HIGH" in str(op)):
                dtype = EXEMPT
            if terms > 1:
                work[dtype] += repeats * terms * math.prod(op.results[0].type.shape)
        elif kind == "func.call":
            visit(functions[op.attributes["callee"].value], repeats)
        elif kind == "stablehlo.while":
            repeats *= _trips(op)
        for region in op.regions:
            for inner in region.blocks[0].operations:
                visit(inner, repeats)

    visit(functions["main"], 1)
    return work


def _terms_in_each_sum(op):
    left, right = (operand.type.shape for operand in op.operands)
    if op.operation.name == "stablehlo.convolution":
        kernel_axes = re.search(r"x\[(.*?)\]", str(op.attributes["dimension_numbers"]))[1]
        return math.prod(right) // right[kernel_axes.split(", ").index("o")]
    numbers = str(op.attributes["dot_dimension_numbers"])
    axes = re.search(r"lhs_contracting_dimensions = \[(.*?)\]", numbers)
    return math.prod(left[int(axis)] for axis in axes[1].split(",")) if axes else 1


def _trips(loop):
    """A scan's condition compares its counter with a constant."""
    *_, comparison, _ = loop.regions[0].blocks[0].operations
    return int(re.search(r"dense<(\d+)>", str(comparison.operands[1].owner))[1])
