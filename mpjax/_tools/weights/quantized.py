"""The weights that another tool has quantized, which a conversion cannot read."""

from collections.abc import Mapping

from mpjax._policy.frozen_trees import is_part
from mpjax._policy.non_weights import Name, path_of
from mpjax._tools.weights.tensors import Spec

_BITSANDBYTES = {"absmax", "quant_map", "quant_state"}


def find_quantized(specs: Mapping[Name, Spec]) -> dict[Name, str]:
    """The tensors of codes, each with the name of its format."""
    paths = {name: path_of(name) for name in specs}
    known = set(paths.values())
    # bitsandbytes may pack its 4-bit codes into a tensor of any dtype.
    packed = {path[:i] for path in known for i, word in enumerate(path) if word in _BITSANDBYTES}
    packed &= known

    def format_of(path: Name, spec: Spec) -> str | None:
        is_packed = any(path[:end] in packed for end in range(len(path) + 1))
        if is_packed or (path[-1] == "weight" and (*path[:-1], "SCB") in known):
            return "bitsandbytes"
        if path[-1] == "qweight":
            return "GPTQ or AWQ"
        if spec.dtype.name.startswith("float8"):
            return "fp8"
        is_weight = path[-1] in ("weight", "kernel") or path[-1].endswith(("_packed", "_blocks"))
        is_codes = spec.dtype.kind in "iu" or spec.dtype.itemsize == 1
        return "8-bit or 4-bit codes" if is_weight and is_codes else None

    formats = {
        name: format_of(path, specs[name])
        for name, path in paths.items()
        if path and not is_part(path[-1])
    }
    return {name: each for name, each in formats.items() if each}
