"""What `mpjax explain` and `mpjax formats` print."""

import jax
from rich import box
from rich.console import Console
from rich.table import Column, Table

from mpjax._formats import Format, Precision, get_format
from mpjax._formats.devices import runs_natively
from mpjax._formats.matrix_codes import FROZEN
from mpjax._policy import PrecisionPolicy
from mpjax._policy.description import describe_training, stored_bytes
from mpjax._policy.spellings import parse

_SCALED = "dynamic, for gradients that pass through f16 arrays"


def print_policy(policy: PrecisionPolicy) -> None:
    """Prints what is stored and computed in what, at what cost, and how this device runs it."""
    rows = {
        "Matmuls": _matmuls(policy),
        "Parameters": _parameters(policy),
        "With Adam": describe_training(parse(str(policy))),
        "Results": _results(policy),
        "Loss scaling": _SCALED if policy.needs_loss_scaling else "not needed",
        "This device": _device(policy),
    }
    try:
        policy.check_usable()
    except ValueError as remedy:
        rows["Before use"] = str(remedy)
    grid = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for row in rows.items():
        grid.add_row(*row)
    Console(markup=False, highlight=False).print(policy.describe(), "", grid, sep="\n")


def _matmuls(policy: PrecisionPolicy) -> str:
    if policy.is_off:
        return "JAX's default: tf32 on recent NVIDIA GPUs, bf16 on TPUs, f32 elsewhere"
    others = " for weight matmuls" if policy.compute_precision.is_scaled else ""
    if policy.compute_precision is Precision.FP16:
        others = " under power-of-two scales, which give them f32's range"
    sums = "i32" if policy.compute_precision is Precision.INT8 else get_format(policy.wide_dtype())
    return f"{policy.compute_precision} operands{others}, summed in {sums}"


def _parameters(policy: PrecisionPolicy) -> str:
    store = policy.store_precision
    if store in FROZEN:
        return f"frozen matrices in {store}, {stored_bytes(store):.2f} bytes a value; others bf16"
    return f"{store}, {stored_bytes(store)} bytes a parameter"


def _results(policy: PrecisionPolicy) -> str:
    output = get_format(policy.output_dtype)
    wrapped = output if policy.has_output_part else get_format(policy.wide_dtype(output.dtype))
    if wrapped is output:
        return str(output)
    return f"{wrapped} from a wrapped model, {output} from autocast"


def _device(policy: PrecisionPolicy) -> str:
    device = jax.local_devices()[0]
    name, compute = device.device_kind, policy.compute_precision
    if policy.is_off or runs_natively(compute, device):
        return f"{name} runs {'it' if policy.is_off else compute} natively"
    return f"{name} does not run {compute} natively: it is emulated, and will not be faster"


def print_formats() -> None:
    """Prints every scalar format's size, range and dtype, within 80 columns."""
    numbers = ("bits", "exp", "man", "largest", "least normal", "epsilon")
    table = Table(
        Column("format", overflow="fold"),
        *(Column(header, justify="right", overflow="fold") for header in numbers),
        Column("dtype", overflow="fold"),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=(0, 1, 0, 0),
        pad_edge=False,
    )
    for format in Format:
        layout, small = ("", ""), ("", "")
        if format.is_float:
            layout = str(format.exponent_bits), str(format.mantissa_bits)
            small = f"{format.smallest_normal:.3g}", f"{format.eps:.3g}"
        largest = f"{format.max:.0f}" if format.max < 1e6 else f"{format.max:.3g}"
        table.add_row(str(format), str(format.bits), *layout, largest, *small, format.dtype.name)
    Console(highlight=False).print(table)
