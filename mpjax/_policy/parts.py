"""The parts of a policy, and which combinations of them exist."""

import itertools
from typing import NamedTuple

from mpjax._formats.matrix_codes import FROZEN
from mpjax._formats.precision import Precision
from mpjax._policy.options import Options, read_options, spell

STORABLE = (Precision.FP64, Precision.FP32, Precision.BF16, Precision.FP16)


class Parts(NamedTuple):
    """What tells one policy from another."""

    compute: Precision
    store: Precision
    output: Precision | None = None
    is_off: bool = False
    options: Options = ()

    @property
    def precisions(self) -> tuple[Precision, ...]:
        """The two or three precisions, in the order in which they are written."""
        return tuple(part for part in (self.compute, self.store, self.output) if part is not None)

    @property
    def unfrozen(self) -> Precision:
        """What the parameters that are not frozen are stored in."""
        return Precision.BF16 if self.store in FROZEN else self.store

    @property
    def name(self) -> str:
        name = "OFF" if self.is_off else "".join(part.name for part in self.precisions)
        return name + spell(self.options)

    def with_options(self, **changes: str | None) -> "Parts":
        """These parts with some options set, or dropped where the value is None."""
        options = (dict(self.options) | changes).items()
        return self._replace(options=read_options(f"{k}={v}" for k, v in options if v))

    def __str__(self) -> str:
        text = "off" if self.is_off else "/".join(part.value for part in self.precisions)
        return text + spell(self.options)


OFF = Parts(Precision.FP32, Precision.FP32, is_off=True)


def make_parts(compute: Precision, store: Precision, output: Precision | None = None) -> Parts:
    """Checks a combination, and drops a third part that changes nothing."""
    if compute is Precision.NF4:
        raise ValueError(
            "nf4 is for storage only, which comes second. For frozen 4-bit matrices write "
            "'bf16/nf4', and for 4-bit matmuls 'nvfp4/f32'."
        )
    if store not in (*STORABLE, *FROZEN):
        bits = 4 if store.value.endswith("4") else 8
        frozen = f"{compute}/{Precision.NF4 if bits == 4 else Precision.INT8}"
        raise ValueError(
            f"{store} is for compute only: storage is f64, f32, bf16 or f16, or int8 or nf4 for "
            f"frozen matrices. Compute comes first, so for {store} matmuls on f32 parameters "
            f"write '{store}/f32'."
            + f" For frozen {bits}-bit matrices, write '{frozen}'."
            * store.is_scaled
        )
    if output is not None and output not in STORABLE:
        use = "storage" if output is Precision.NF4 else "compute"
        raise ValueError(
            f"{output} is for {use} only: results are f64, f32, bf16 or f16. "
            f"Leave the third part out, as in '{compute}/{store}'."
        )
    # Without a third part `autocast` returns the storage dtype and `wrap` a wide one, so it is
    # idle only where it names both: "f16/f16/f16" does narrow a wrapped model's results.
    is_wide = output is Precision.FP64 or (
        output is Precision.FP32 and compute is not Precision.FP64
    )
    return Parts(compute, store, None if output is store and is_wide else output)


_COMPUTED = (precision for precision in Precision if precision is not Precision.NF4)
_COMBINATIONS = itertools.product(_COMPUTED, (*STORABLE, *FROZEN), (None, *STORABLE))
ALL_PARTS = (OFF, *dict.fromkeys(itertools.starmap(make_parts, _COMBINATIONS)))
