"""Frozen matrices in a tree of parameters.

Each is a mapping of two arrays in the matrix's place. Their names give the format and its version,
so that a frozen matrix is known in any container, and in a checkpoint read with no template.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.core import meta

from mpjax._formats import matrix_codes
from mpjax._formats.precision import Precision
from mpjax._formats.tiles import BLOCK, Axes, scale_grid
from mpjax._policy.leaves import Name, is_concrete, is_float_dtype, names_of, names_on

FORMAT_VERSION = 1

Decode = Callable[[Any, Any], Any]  # From codes and scales to the matrix.

_PART = re.compile(r"(int8|nf4)_v(\d+)_(codes|scales)")


def is_part(name: Any) -> bool:
    """Whether `name` is that of a frozen matrix's codes or scales."""
    return isinstance(name, str) and _PART.fullmatch(name) is not None


def is_in_frozen(path: Iterable[Any]) -> bool:
    """Whether a JAX key path leads to a frozen matrix's codes or scales."""
    return any(map(is_part, names_on(path)))


def is_frozen(node: Any) -> bool:
    return isinstance(node, Mapping) and len(node) == 2 and all(map(is_part, node))


def holds_frozen(tree: Any) -> bool:
    return any(is_in_frozen(path) for path, _ in jax.tree.leaves_with_path(tree))


def precision_of(matrix: Mapping[str, Any]) -> Precision:
    name, version, _ = min(matrix).split("_")
    if version != f"v{FORMAT_VERSION}":
        raise ValueError(
            f"This frozen matrix has format {version}, and this release of mpjax reads "
            f"v{FORMAT_VERSION}. Upgrade mpjax to the release that wrote the checkpoint."
        )
    return Precision(name)


def parts_of(matrix: Mapping[str, Any]) -> tuple[Any, Any]:
    """The bare codes and scales."""
    codes, scales = (unboxed(matrix[name]) for name in sorted(matrix))
    matrix_codes.check_layout(codes, scales, precision_of(matrix))
    return codes, scales


def shape_of(parameter: Any) -> matrix_codes.Shape:
    """The shape of a parameter, frozen or not."""
    if is_frozen(parameter):
        return matrix_codes.matrix_shape(*parts_of(parameter))
    return getattr(unboxed(parameter), "shape", ())


def grid_for(
    value: Any, path: Sequence[str], precision: Precision, read_as: Sequence[Axes] = ()
) -> matrix_codes.Shape | None:
    """The shape of the scales with which `precision` stores a parameter, if it freezes it."""
    if not may_freeze(value, precision):
        return None
    return scale_grid(path, unboxed(value).shape, precision, read_as)


def may_freeze(value: Any, precision: Precision) -> bool:
    """Whether `precision` freezes matrices, and `value` is a floating array as large as one."""
    shape, dtype = (getattr(unboxed(value), name, None) for name in ("shape", "dtype"))
    if precision not in matrix_codes.FROZEN or shape is None or dtype is None:
        return False
    return is_float_dtype(dtype) and len(shape) > 1 and math.prod(shape) >= BLOCK**2


def freeze(value: Any, precision: Precision, grid: matrix_codes.Shape, name: str) -> dict[str, Any]:
    """A parameter as a frozen matrix. Each part takes the parameter's metadata."""
    codes, scales = matrix_codes.quantize(unboxed(value), precision, grid)
    with jax.ensure_compile_time_eval():
        if is_concrete(scales) and not jnp.isfinite(scales).all():
            raise ValueError(
                f"{name} holds an inf or a NaN, which {precision} cannot store. Give it a rule "
                "with other storage, such as 'bf16/bf16'."
            )
    prefix = f"{precision}_v{FORMAT_VERSION}"
    return {
        f"{prefix}_codes": boxed_like(codes, value),
        f"{prefix}_scales": _unsharded_where_single(boxed_like(scales, value), grid),
    }


def dequantize(matrix: Mapping[str, Any], decode: Decode = matrix_codes.dequantize) -> Any:
    """The parameter that a frozen matrix stands for, in the dtype of its scales."""
    codes, scales = parts_of(matrix)
    if isinstance(codes, jax.ShapeDtypeStruct):
        wide = jax.ShapeDtypeStruct(shape_of(matrix), scales.dtype, sharding=codes.sharding)
    else:
        wide = decode(codes, scales)
    return boxed_like(wide, matrix[min(matrix)])


def dequantize_all(tree: Any, decode: Decode = matrix_codes.dequantize) -> Any:
    return jax.tree.map(
        lambda x: dequantize(x, decode) if is_frozen(x) else x, tree, is_leaf=is_frozen
    )


def by_name(params: Any) -> dict[Name, Any]:
    """Each parameter of a tree, whole, under a name that is the same with and without its box."""
    return {name_of(path): node for path, node in jax.tree.leaves_with_path(params, is_parameter)}


def name_of(path: Sequence[Any]) -> Name:
    is_boxed = path and path[-1] == jax.tree_util.GetAttrKey("value")
    return names_of(path[:-1] if is_boxed else path)


def is_parameter(node: Any) -> bool:
    """Whether `node` is one parameter that JAX would take apart: frozen, or with metadata."""
    return is_frozen(node) or unboxed(node) is not node


def is_box(node: Any) -> bool:
    return isinstance(node, meta.AxisMetadata | nnx.Variable)


def unboxed(value: Any) -> Any:
    """Unlike Flax's `unbox`, it applies no sharding constraint."""
    leaves = jax.tree.leaves(value) if is_box(value) else [value]
    return leaves[0] if len(leaves) == 1 else value


def boxed_like(array: Any, like: Any) -> Any:
    return jax.tree.map(lambda _: array, like) if is_box(like) else array


def _unsharded_where_single(scales: Any, grid: matrix_codes.Shape) -> Any:
    def kept(names: Any) -> Any:
        return tuple(name if count > 1 else None for name, count in zip(names, grid, strict=False))

    if isinstance(scales, meta.Partitioned):
        return scales.replace(names=kept(scales.names))  # type: ignore[attr-defined]
    if isinstance(scales, nnx.Variable) and (names := scales.get_metadata().get("out_sharding")):
        if isinstance(names, jax.NamedSharding):
            scales.set_metadata(out_sharding=names.update(spec=jax.P(*kept(names.spec))))
        else:
            scales.set_metadata(
                out_sharding=jax.P(*kept(names)) if isinstance(names, jax.P) else kept(names)
            )
    return scales
