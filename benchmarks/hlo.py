"""Read figures from the text of a compiled XLA program."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

INSTRUCTION = re.compile(
    r"^\s+(?:ROOT )?%(?P<name>\S+) = (?P<result>.*?) (?P<opcode>[a-z][a-z-]*)"
    r"\((?P<operands>[^)]*)\)(?P<attributes>.*)$",
    re.MULTILINE,
)
COMPUTATION = re.compile(
    r"^(?P<entry>ENTRY )?%(?P<name>\S+) [^\n]*\{$(?P<body>.*?)^\}", re.MULTILINE | re.DOTALL
)
# Of a conditional, the branch that usually runs: attention's other one mends a rare fault.
CALLED = re.compile(r"(?:calls|body|to_apply|false_computation)=%([^\s,]+)")
COLLECTIVES = {"all-gather": "gathers", "all-reduce": "sums", "reduce-scatter": "sums"}
SLICES = ("dynamic-slice", "gather")
ARRAY = re.compile(r"\b(pred|[a-z]+\d\w*)\[([\d,]*)\]")
FUSED_ATTENTION = re.compile(r'custom_call_target="__cudnn\$fmha\w*?(Backward)?"')
LIBRARY_MATMUL = re.compile(r'custom_call_target="__(cublas|cudnn\$conv)')


class Instruction(NamedTuple):
    result: str
    opcode: str
    operands: list[str]
    attributes: str
    number: int  # That of a parameter, or the value of a whole constant.


class Kernel(NamedTuple):
    op: Instruction
    operands: list[str]  # Their shapes.
    bytes: int  # Read and written in one round.
    rounds: int


def instructions(text: str) -> dict[str, Instruction]:
    """The instructions in `text`, by name."""
    return {
        line["name"]: Instruction(
            line["result"],
            line["opcode"],
            re.findall(r"%([^\s,]+)", line["operands"]),
            line["attributes"],
            int(line["operands"]) if line["operands"].isdigit() else -1,
        )
        for line in INSTRUCTION.finditer(text)
    }


def size_in_bytes(shape: str) -> int:
    """The bytes of a shape such as `bf16[8,128]{1,0}`, or of a tuple of them."""
    bits = 0
    for dtype, dimensions in ARRAY.findall(shape):
        width = 8 if dtype == "pred" else int(re.findall(r"\d+", dtype)[0])
        bits += width * math.prod(int(n) for n in dimensions.split(",") if n)
    return bits // 8


def traffic(text: str) -> int:
    """The bytes that fusions and library calls read and write, in each round of each loop."""
    return sum(each.rounds * each.bytes for each in kernels(text) if each.op.opcode != "copy")


def kernels(text: str) -> Iterator[Kernel]:
    """The fusions, library calls and copies that a program runs."""
    bodies = _computations(text)

    def of_computation(name: str, rounds: int) -> Iterator[Kernel]:
        own = instructions(bodies[name])
        for op in own.values():
            called = CALLED.findall(op.attributes)
            inner = instructions(bodies[called[-1]]) if op.opcode == "fusion" else {}
            # Such a fusion is a library call that reads or writes its slice of a stack in place.
            is_call = any(each.opcode == "custom-call" for each in inner.values())
            if op.opcode in ("while", "call") or is_call or "false_computation=" in op.attributes:
                yield from of_computation(called[-1], rounds * _rounds(op, bodies))
            elif op.opcode in ("fusion", "custom-call", "copy"):
                operands = [own[name].result for name in op.operands]
                yield Kernel(op, operands, _bytes_moved(op, operands, inner), rounds)

    return of_computation("ENTRY", 1)


def _bytes_moved(kernel: Instruction, operands: list[str], inner: dict[str, Instruction]) -> int:
    """In a loop, a kernel reads one slice of a stack, or writes one in place."""
    read = [size_in_bytes(shape) for shape in operands]
    written = size_in_bytes(_without_workspace(kernel))
    for name, parameter in inner.items():
        if parameter.opcode != "parameter":
            continue
        position, users = parameter.number, list(_users(name, inner))
        if users and all(op.opcode in SLICES and is_first for op, is_first in users):
            read[position] = min(read[position], sum(size_in_bytes(op.result) for op, _ in users))
        elif [(op.opcode, is_first) for op, is_first in users] == [("scatter", True)]:
            updates = size_in_bytes(inner[users[0][0].operands[-1]].result)
            written, read[position] = written + updates - read[position], updates
        elif [(op.opcode, is_first) for op, is_first in users] == [("dynamic-update-slice", True)]:
            written += size_in_bytes(inner[users[0][0].operands[1]].result) - read[position]
            read[position] = 0
    return sum(read) + written


def _users(name: str, program: dict[str, Instruction]) -> Iterator[tuple[Instruction, bool]]:
    """Each reader but a bitcast, and whether `name` is its first operand."""
    for own, op in program.items():
        if name in op.operands and op.opcode == "bitcast":
            yield from _users(own, program)
        elif name in op.operands:
            yield op, op.operands[0] == name


def _computations(text: str) -> dict[str, str]:
    return {
        "ENTRY" if found["entry"] else found["name"]: found["body"]
        for found in COMPUTATION.finditer(text)
    }


def _rounds(op: Instruction, bodies: dict[str, str]) -> int:
    """A TPU's program has a loop's bound only in its condition."""
    if op.opcode != "while":
        return 1
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', op.attributes):
        return int(known[1])
    condition = instructions(bodies[re.findall(r"condition=%([^\s,]+)", op.attributes)[0]])
    (bound,) = (each.number for each in condition.values() if each.opcode == "constant")
    return bound


def _without_workspace(kernel: Instruction) -> str:
    """A library call's last result is scratch space, which it may never touch."""
    if LIBRARY_MATMUL.search(kernel.attributes) and kernel.result.startswith("("):
        return kernel.result.rpartition(", ")[0]
    return kernel.result


def cycles(text: str) -> int:
    """The sum of the TPU compiler's estimates for its kernels, in each round of each loop."""
    estimates = (
        (re.findall(r'"estimated_cycles":"?(\d+)', op.attributes), rounds)
        for op, rounds in _executed(_computations(text), "ENTRY")
    )
    return sum(rounds * int(n) for found, rounds in estimates for n in found)


def collectives(text: str) -> dict[str, int]:
    """The bytes that the collectives produce on each device: "gathers", "sums" and "others"."""
    totals = dict.fromkeys(("gathers", "sums", "others"), 0)
    for op, rounds in _executed(_computations(text), "ENTRY"):
        opcode = op.opcode.removesuffix("-done")
        if opcode in (*COLLECTIVES, "all-to-all", "collective-permute"):
            totals[COLLECTIVES.get(opcode, "others")] += rounds * size_in_bytes(op.result)
    return totals


def _executed(bodies: dict[str, str], name: str) -> Iterator[tuple[Instruction, int]]:
    """Each instruction that a computation runs, at any depth, and how often it does."""
    for op in instructions(bodies[name]).values():
        yield op, 1
        if (
            op.opcode in ("while", "call", "fusion", "async-start")
            or "false_computation=" in op.attributes
        ):
            rounds = _rounds(op, bodies)
            for inner, count in _executed(bodies, CALLED.findall(op.attributes)[-1]):
                yield inner, rounds * count


def _names_within(bodies: dict[str, str], name: str) -> Iterator[str]:
    for own, op in instructions(bodies[name]).items():
        yield own
        for called in CALLED.findall(op.attributes):
            yield from _names_within(bodies, called)


def matmul_dtypes(text: str) -> dict[str, int]:
    """How many matmuls and convolutions take each dtype; a mixed pair reads `bf16*f32`.

    Those in the rare branch of a conditional are left out.
    """
    program, bodies = instructions(text), _computations(text)
    counts: collections.Counter[str] = collections.Counter()
    rare = {
        name
        for branch in re.findall(r"true_computation=%([^\s,]+)", text)
        for name in _names_within(bodies, branch)
    }
    for op in (op for name, op in program.items() if name not in rare):
        if op.opcode in ("dot", "convolution") or LIBRARY_MATMUL.search(op.attributes):
            dtypes = {ARRAY.findall(program[name].result)[0][0] for name in op.operands[:2]}
            counts["*".join(sorted(dtypes))] += 1
        elif fused := FUSED_ATTENTION.search(op.attributes):
            counts[f"cuDNN {'backward' if fused[1] else 'forward'}"] += 1
    return dict(counts.most_common())
