"""`PrecisionPolicy`, and `get_policy`, through which every public function reads one."""

import dataclasses
import enum
import functools
import types
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Protocol, TypeAlias, TypeVar, final

import jax
import numpy as np

from mpjax._formats.precision import Precision
from mpjax._policy import description, spellings
from mpjax._policy.casts import cast_floats, cast_weights
from mpjax._policy.leaves import is_float_dtype
from mpjax._policy.parts import ALL_PARTS, Parts, make_parts
from mpjax._policy.roles import Fields

Tree = TypeVar("Tree")


class _Constants(type):
    """Gives the class what an Enum of its named constants would have."""

    @property
    def __members__(cls) -> Mapping[str, "PrecisionPolicy"]:
        return _MEMBERS

    def __getitem__(cls, name: str) -> "PrecisionPolicy":
        return _MEMBERS[name]

    def __iter__(cls) -> Iterator["PrecisionPolicy"]:
        return iter(_MEMBERS.values())

    def __reversed__(cls) -> Iterator["PrecisionPolicy"]:
        return reversed([*cls])

    def __len__(cls) -> int:
        return len(_MEMBERS)


@final
class PrecisionPolicy(metaclass=_Constants):
    """What is computed in what, and what parameters are stored in.

    A policy is frozen, hashable and picklable, and equal policies are one object. Get one from
    `get_policy`, or use a constant, whose name has compute first. As for an Enum, the class can be
    iterated and indexed by name, and has `__members__`.

    Example:
        >>> policy = get_policy("f32/f16")
        >>> policy is PrecisionPolicy.FP32FP16 is PrecisionPolicy["FP32FP16"]
        True
        >>> policy.compute_dtype, policy.param_dtype
        (dtype('float32'), dtype('float16'))

    Args:
        compute_precision: What matmuls and convolutions take their operands in.
        store_precision: What parameters are stored in: f64, f32, bf16 or f16, or int8 or nf4 for
            frozen matrices.
        output_precision: What results come back in, where that is set apart from storage.
    """

    __slots__ = ("__weakref__", "_parts")
    _parts: Parts

    FP64FP64: ClassVar["PrecisionPolicy"]
    FP64FP32: ClassVar["PrecisionPolicy"]
    FP64FP16: ClassVar["PrecisionPolicy"]
    FP32FP32: ClassVar["PrecisionPolicy"]
    FP32FP16: ClassVar["PrecisionPolicy"]
    FP32BF16: ClassVar["PrecisionPolicy"]
    TF32FP32: ClassVar["PrecisionPolicy"]
    BF16FP32: ClassVar["PrecisionPolicy"]
    BF16BF16: ClassVar["PrecisionPolicy"]
    FP16FP32: ClassVar["PrecisionPolicy"]
    FP16FP16: ClassVar["PrecisionPolicy"]

    def __new__(
        cls,
        compute_precision: Precision,
        store_precision: Precision,
        output_precision: Precision | None = None,
    ) -> "PrecisionPolicy":
        output = None if output_precision is None else Precision(output_precision)
        parts = make_parts(Precision(compute_precision), Precision(store_precision), output)
        return _policy_of(parts)

    @classmethod
    def from_string(cls, text: str | None, *, strict: bool = False) -> "PrecisionPolicy":
        """Reads a policy as `get_policy` does, but falls back on `FP32FP32`.

        Args:
            text: Any spelling. `None` gives `FP32FP32`, and so does an unknown string, with a
                warning.
            strict: Raise `ValueError` instead of falling back.
        """
        if text is None and not strict:
            return cls.FP32FP32
        try:
            return get_policy(text)  # type: ignore[arg-type]
        except ValueError as error:
            if strict:
                raise
            warnings.warn(f"{error} Using 'f32/f32' instead.", stacklevel=2)
            return cls.FP32FP32

    @property
    def name(self) -> str:
        """The constant-style name, such as `FP32FP16`, which parses back to this policy."""
        return self._parts.name

    @property
    def compute_precision(self) -> Precision:
        """The first part: the precision of the matmuls' operands."""
        return self._parts.compute

    @property
    def store_precision(self) -> Precision:
        """The second part: the precision of stored parameters."""
        return self._parts.store

    @property
    def compute_dtype(self) -> np.dtype:
        """The dtype of computation: f32 under tf32, and bf16 under a quantized format."""
        compute = self._parts.compute
        return (Precision.BF16 if compute.is_scaled else compute).jax_dtype

    @property
    def param_dtype(self) -> np.dtype:
        """The dtype of stored parameters. Under int8 and nf4, bf16: that of those not frozen."""
        return self._parts.unfrozen.jax_dtype

    @property
    def output_dtype(self) -> np.dtype:
        """The dtype of results: the third part's, or else the storage dtype."""
        return (self._parts.output or self._parts.unfrozen).jax_dtype

    @property
    def has_output_part(self) -> bool:
        """Whether a third part sets the results' dtype."""
        return self._parts.output is not None

    @property
    def is_off(self) -> bool:
        """Whether this is `off`: f32, with JAX's own matmul precision left alone."""
        return self._parts.is_off

    @property
    def options(self) -> Mapping[str, str]:
        """The options after the comma, but for those at their defaults.

        Example:
            >>> dict(get_policy("bf16/bf16, State=int8").options)
            {'state': 'int8'}
        """
        return types.MappingProxyType(dict(self._parts.options))

    @property
    def needs_loss_scaling(self) -> bool:
        """Whether any part is f16, in which small gradients underflow."""
        return Precision.FP16 in self._parts.precisions

    def wide_dtype(self, dtype: Any = np.float32) -> np.dtype:
        """The widest of f32, the compute dtype and the real floating `dtype`."""
        own = np.dtype(dtype)
        is_f64 = self.compute_precision is Precision.FP64 or (
            is_float_dtype(own) and own.itemsize > 4
        )
        return np.dtype(np.float64 if is_f64 else np.float32)

    def check_usable(self) -> None:
        """Raises `ValueError` if a part is f64 while JAX would silently make it f32."""
        if Precision.FP64 in self._parts.precisions and not jax.config.read("jax_enable_x64"):
            raise ValueError(
                f"The policy '{self}' needs 64-bit floats, and jax_enable_x64 is off. Call "
                "jax.config.update('jax_enable_x64', True) at start-up, or set JAX_ENABLE_X64=1."
            )

    def cast_to_compute(self, tree: Tree, *, fields: Fields | None = None) -> Tree:
        """Casts the real floating arrays of `tree` to the compute dtype.

        JAX arrays keep their devices and sharding, and NumPy arrays stay NumPy. Other leaves,
        and those already in the dtype, come back as the same objects.

        Example:
            >>> get_policy("f16/f32").cast_to_compute({"x": np.ones(2), "step": 3})
            {'step': 3, 'x': array([1., 1.], dtype=float16)}

        Args:
            tree: Any pytree.
            fields: The roles of named fields. One whose role forbids it is not narrowed.
        """
        self.check_usable()
        return cast_floats(tree, self.compute_dtype, fields)

    def cast_to_param(self, tree: Tree, *, fields: Fields | None = None) -> Tree:
        """Casts to `param_dtype`, in the manner of `cast_to_compute`. Only `convert` freezes.

        It narrows only weights: statistics, tables and an optimizer's state keep their dtypes.

        Raises:
            ValueError: Naming a weight that would become infinite. A traced one is filled with NaN.
        """
        self.check_usable()
        return cast_weights(tree, self.param_dtype, fields)

    def cast_to_output(self, tree: Tree, *, fields: Fields | None = None) -> Tree:
        """Casts to the output dtype, in the manner of `cast_to_compute`."""
        self.check_usable()
        return cast_floats(tree, self.output_dtype, fields)

    def with_output_dtype(self, output_dtype: Any) -> "PrecisionPolicy":
        """This policy with another third part, as jmp's method gives.

        Example:
            >>> get_policy("p=f32,c=bf16").with_output_dtype(np.float32)
            get_policy('bf16/f32')
        """
        old, output = self._parts, spellings.output_named(output_dtype)
        if old.is_off and output is not Precision.FP32:
            raise ValueError(f"'off' changes no dtype. Write 'f32/f32/{output}' for such results.")
        new = make_parts(old.compute, old.store, output)
        return _policy_of(old._replace(output=new.output))

    def describe(self) -> str:
        """Says the policy in words, since `"f32/f16"` is easy to read backwards.

        Example:
            >>> print(get_policy("bf16/f32").describe().replace(". ", ".\\n"))
            bf16/f32: computes in bf16 and stores parameters in f32.
            With Adam it trains in 12 bytes a parameter, or 6.1 with state=int8.
        """
        return description.describe(self._parts)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        """Lets a pydantic field read any spelling of a policy, and write it as its string."""
        from pydantic_core import core_schema

        written = core_schema.plain_serializer_function_ser_schema(str)
        return core_schema.no_info_plain_validator_function(get_policy, serialization=written)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, Any]:
        return {"type": "string", "examples": ["bf16/f32"]}

    def __str__(self) -> str:
        return str(self._parts)

    def __repr__(self) -> str:
        return f"get_policy('{self}')"

    def __eq__(self, other: object) -> bool:
        return self._parts == other._parts if isinstance(other, PrecisionPolicy) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return get_policy, (str(self),)

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot set {name}: use get_policy for a new policy")

    def __delattr__(self, name: str) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot delete {name}: a policy is frozen")


class JmpPolicy(Protocol):
    """An object with the three dtypes of a `jmp.Policy`."""

    @property
    def param_dtype(self) -> Any: ...
    @property
    def compute_dtype(self) -> Any: ...
    @property
    def output_dtype(self) -> Any: ...


PolicyLike: TypeAlias = PrecisionPolicy | JmpPolicy | str | int | enum.Enum | Mapping[str, Any]


def get_policy(policy: PolicyLike) -> PrecisionPolicy:
    """Reads a policy from any of its spellings. Letter case and surrounding space do not matter.

    Example:
        >>> get_policy("bf16/f32") is get_policy("mixed_bfloat16") is get_policy("bf16-mixed")
        True
        >>> str(get_policy("p=f32,c=bfloat16"))
        'bf16/f32/bf16'

    Args:
        policy: A `PrecisionPolicy`; `"compute/storage[/output]"`; a constant's name, or an Enum's
            member of that name; a jmp, Keras or Lightning spelling; one wide name such as `"f32"`;
            `"off"`; a `jmp.Policy`; or a Keras policy, serialized or not.
            Any string may go on with options, as in `"bf16/bf16,state=int8"`.

    Raises:
        ValueError: For anything else, with the nearest valid spelling.
    """
    if isinstance(policy, PrecisionPolicy):
        return policy
    return _policy_of(spellings.parse(policy))


def variant_of(
    policy: PrecisionPolicy, store: Precision | None = None, /, **options: str | None
) -> PrecisionPolicy:
    """`policy` with other storage, or with some options set, or dropped where the value is None."""
    parts = policy._parts.with_options(**options)
    return get_policy(str(parts._replace(store=store or parts.store)))


@functools.cache
def _policy_of(parts: Parts) -> PrecisionPolicy:
    policy = object.__new__(PrecisionPolicy)
    object.__setattr__(policy, "_parts", parts)
    return policy


# All at once, so that no thread can make a second copy.
_MEMBERS = types.MappingProxyType(
    {each.name: each for each in map(_policy_of, ALL_PARTS) if not each.has_output_part}
)
for _name, _policy in _MEMBERS.items():
    setattr(PrecisionPolicy, _name, _policy)
