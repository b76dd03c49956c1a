"""Read figures from the text of a compiled XLA program."""

import collections
import math
import re
from typing import NamedTuple

INSTRUCTION = re.compile(
    r"^\s+(?:ROOT )?%(?P<name>\S+) = (?P<result>.*?) (?P<opcode>[a-z][a-z-]*)"
    r"\((?P<operands>[^)]*)\)(?P<attributes>.*)$",
    re.MULTILINE,
)
ARRAY = re.compile(r"\b(pred|[a-z]+\d\w*)\[([\d,]*)\]")
FUSED_ATTENTION = re.compile(r'custom_call_target="__cudnn\$fmha\w*?(Backward)?"')
LIBRARY_MATMUL = re.compile(r'custom_call_target="__(cublas|cudnn\$conv)')


class Instruction(NamedTuple):
    result: str
    opcode: str
    operands: list[str]
    attributes: str


def instructions(text: str) -> dict[str, Instruction]:
    """The instructions in `text`, by name."""
    return {
        line["name"]: Instruction(
            line["result"],
            line["opcode"],
            re.findall(r"%([^\s,]+)", line["operands"]),
            line["attributes"],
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
    """The bytes that the entry computation's fusions and library calls read and write."""
    entry = instructions(text[text.index("\nENTRY ") :].partition("\n}")[0])
    total = 0
    for kernel in entry.values():
        if kernel.opcode in ("fusion", "custom-call"):
            total += size_in_bytes(_without_workspace(kernel))
            total += sum(size_in_bytes(entry[name].result) for name in kernel.operands)
    return total


def _without_workspace(kernel: Instruction) -> str:
    """A library call's last result is scratch space, which it may never touch."""
    if LIBRARY_MATMUL.search(kernel.attributes) and kernel.result.startswith("("):
        return kernel.result.rpartition(", ")[0]
    return kernel.result


def cycles(text: str) -> int:
    """The sum of the TPU compiler's estimates for its kernels."""
    return sum(int(n) for n in re.findall(r'"estimated_cycles":"?(\d+)', text))


def matmul_dtypes(text: str) -> dict[str, int]:
    """How many matmuls and convolutions take each dtype; a mixed pair reads `bf16*f32`."""
    program = instructions(text)
    counts: collections.Counter[str] = collections.Counter()
    for op in program.values():
        if op.opcode in ("dot", "convolution") or LIBRARY_MATMUL.search(op.attributes):
            dtypes = {ARRAY.findall(program[name].result)[0][0] for name in op.operands[:2]}
            counts["*".join(sorted(dtypes))] += 1
        elif fused := FUSED_ATTENTION.search(op.attributes):
            counts[f"cuDNN {'backward' if fused[1] else 'forward'}"] += 1
    return dict(counts.most_common())
