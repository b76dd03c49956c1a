"""Evaluates the text of an optimised XLA program that has only elementwise work and reductions."""

import re

import ml_dtypes
import numpy as np

from benchmarks import hlo

KINDS = {"s": "int", "u": "uint", "f": "float"}
COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}
ELEMENTWISE = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "convert": lambda x: x,
    "copy": lambda x: x,
    "is-finite": np.isfinite,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "divide": np.divide,
    "remainder": np.fmod,
    "multiply": np.multiply,
    "negate": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "select": np.where,
    "shift-left": np.left_shift,
    "shift-right-arithmetic": lambda x, n: x.view(f"i{x.itemsize}") >> n.astype(np.int8),
    "shift-right-logical": lambda x, n: x.view(f"u{x.itemsize}") >> n.astype(np.uint8),
    "subtract": np.subtract,
    "xor": np.bitwise_xor,
}


def evaluate(text, arguments):
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", text, re.M | re.S))
    with np.errstate(all="ignore"):
        return call(bodies, re.search(r"^ENTRY %(\S+)", text, re.M)[1], arguments)


def call(bodies, name, arguments):
    values = {}
    for line in hlo.INSTRUCTION.finditer(bodies[name]):
        operands = [values[each] for each in re.findall(r"%([^\s,]+)", line["operands"])]
        values[line["name"]] = instruction(bodies, line, operands, arguments)
    return values[re.search(r"ROOT %(\S+)", bodies[name])[1]]


def instruction(bodies, line, operands, arguments):
    def attribute(name):
        return re.search(rf"\b{name}=[%{{]?([\w.,-]*?)(?:}}|, |$)", line["attributes"])[1]

    def axes():
        return tuple(int(axis) for axis in attribute("dimensions").split(",") if axis)

    opcode = line["opcode"]
    if opcode == "parameter":
        return np.asarray(arguments[int(line["operands"])])
    if opcode == "fusion":
        return call(bodies, attribute("calls"), operands)
    if opcode == "tuple":
        return operands
    if opcode == "get-tuple-element":
        return operands[0][int(attribute("index"))]

    name, lengths = hlo.ARRAY.search(line["result"]).groups()
    special = {"pred": bool, "bf16": ml_dtypes.bfloat16}
    dtype = np.dtype(special.get(name) or KINDS[name[0]] + name[1:])
    shape = tuple(int(length) for length in lengths.split(",") if length)
    if opcode == "constant":
        items = re.findall(r"[^{}, ]+", line["operands"])
        result = np.reshape([x == "true" if name == "pred" else float(x) for x in items], shape)
    elif opcode == "dynamic-slice":
        starts = np.clip(np.int64(operands[1:]), 0, np.subtract(operands[0].shape, shape))
        result = operands[0][tuple(map(slice, starts, starts + shape))]
    elif opcode == "slice":
        bounds = re.findall(r"\[([\d:]+)\]", re.search(r"slice={(.*?)}", line["attributes"])[1])
        result = operands[0][tuple(slice(*map(int, each.split(":"))) for each in bounds)]
    elif opcode in ("bitcast", "bitcast-convert", "reshape"):
        result = operands[0].view(dtype).reshape(shape)
    elif opcode == "broadcast":
        kept = [length if axis in axes() else 1 for axis, length in enumerate(shape)]
        result = np.broadcast_to(operands[0].reshape(kept), shape)
    elif opcode == "iota":
        result = np.indices(shape)[int(attribute("iota_dimension"))]
    elif opcode == "compare":
        result = COMPARISONS[attribute("direction")](*operands)
    elif opcode == "reduce":
        combine = re.search(r"ROOT .*? ([a-z]+)\(", bodies[attribute("to_apply")])[1]
        result = ELEMENTWISE[combine].reduce(operands[0], axes(), initial=operands[1][()])
    else:
        result = ELEMENTWISE[opcode](*operands)
    return np.asarray(result).astype(dtype)
