"""What differs between the JAX releases that mpjax supports, and what JAX does not document.

`tests/test_compat.py` has a test for each, which says what has gone if a release changes it.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal
from jax.extend import core, source_info_util
from jax.extend.core import primitives
from jax.extend.sharding import GSPMDSharding, get_op_sharding_from_serialized_proto
from jax.interpreters import mlir

# Whether the CPU back end computes a bf16 dot with a bf16 result in f32, and leaves it unrounded.
CPU_WIDENS_NARROW_RESULTS = jax.__version_info__ < (0, 11)
# Whether its bf16 kernel takes a left operand whose contracting axis is first.
CPU_TAKES_TRANSPOSED_BF16 = jax.__version_info__ >= (0, 12)
# Whether XLA's Triton matmuls let a Hopper card sum fp8 in fewer bits than f32, at any precision.
TRITON_SUMS_FP8_NARROW = jax.__version_info__ < (0, 12)


def scan_layout(params: Mapping[str, Any], operands: Sequence[Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:  # JAX 0.10
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].update(list(operands)).unpack()
    return len(list(consts)), len(list(carry))


def split_consts(body: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    """A jaxpr and its constants. Before JAX 0.12, only a `ClosedJaxpr` has any."""
    return (body.jaxpr, body.consts) if isinstance(body, core.ClosedJaxpr) else (body, ())


def same_kind(closed: core.ClosedJaxpr, original: Any) -> Any:
    """`closed` in the form, open or closed, in which a primitive held `original`."""
    return closed if isinstance(original, core.ClosedJaxpr) else closed.jaxpr


def is_scope(entry: Any) -> bool:
    """Whether an entry of a name stack is a `jax.named_scope`, and not a transformation."""
    return type(entry).__name__ == "Scope"


def is_transposition(entry: Any) -> bool:
    return entry.name == "transpose" and not is_scope(entry)


def is_recomputation(entry: Any) -> bool:
    return bool(entry.name == "rematted_computation")


def source_line(traceback: Any) -> str:
    """The innermost line outside JAX, for a message."""
    source = source_info_util.new_source_info().replace(traceback=traceback)
    return source_info_util.summarize(source)


@contextlib.contextmanager
def own_tracebacks() -> Iterator[None]:
    """Inside a replay, JAX would give each new equation the traceback of the one being replayed."""
    no_traceback: Any = ()  # None would keep the present one.
    context = source_info_util.user_context(no_traceback)
    context.__enter__()
    try:
        yield
    finally:
        context.__exit__(None, None, None)  # It would add that traceback to an error.


def frames_of(traceback: Any) -> list[tuple[CodeType, int]]:
    """The code and the instruction of each frame of an equation's traceback, innermost first."""
    return list(zip(*traceback.raw_frames(), strict=True)) if traceback else []


def lines_of(traceback: Any) -> Iterator[tuple[str, int]]:
    """The file and the line of each of those frames."""
    return ((frame.file_name, frame.line_num) for frame in (traceback.frames if traceback else ()))


def defined_at(body: Any) -> tuple[str, str]:
    """The file and the name of the function that a jaxpr was traced from."""
    info = split_consts(body)[0].debug_info
    return info.func_filename or "", info.func_name


def varying_axes(aval: Any) -> frozenset[Any]:
    """The axes of a `shard_map` over which a value differs."""
    return aval.mat.varying


def is_unreduced(aval: Any) -> bool:
    """Whether each device holds only its own term of a sum."""
    return bool(aval.sharding.spec.unreduced or aval.mat.unreduced)


def times(x: jax.Array, factor: jax.Array) -> jax.Array:
    """`x * factor` for a scalar, which JAX wants marked as reduced wherever `x` is unreduced."""
    if is_unreduced(aval := jax.typeof(x)):
        spec = jax.P(reduced=aval.sharding.spec.unreduced)
        factor = jax.reshard(factor, aval.sharding.update(spec=spec))
    if axes := aval.mat.unreduced:
        factor = jax.lax.pcast(factor, tuple(axes), to="reduced")
    return x * factor


def is_export(context: Any) -> bool:
    """Whether a lowering is for `jax.export`."""
    return bool(context.module_context.lowering_parameters.for_export)


def takes_custom_partitioning(context: Any) -> bool:
    """A lowering does not in a `shard_map` that leaves an axis automatic, nor without Shardy."""
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.ShardingContext):
        return axes.num_devices == 1 or getattr(jax.config, "jax_use_shardy_partitioner", True)
    return set(axes.manual_axes) == set(axes.mesh.axis_names)


def takes_callbacks(context: Any) -> bool:
    """Whether each device of a lowering can call Python with no sharding on the call."""
    module = context.module_context
    if is_export(context) or set(module.platforms) - {"cpu", "cuda", "rocm"}:
        return False
    axes = module.axis_context
    is_whole_mesh = isinstance(axes, mlir.ShardingContext) or takes_custom_partitioning(context)
    try:
        return is_whole_mesh and bool(module.get_backend(optional=True))
    except RuntimeError:  # It is compiled for devices that this machine lacks.
        return False


def with_numbered_devices(context: Any) -> Any:
    """A lowering's context with numbers for the devices that `custom_partitioning` asks for.

    JAX would name them only by refusing programs with an abstract mesh or with several meshes.
    """
    axes = context.module_context.axis_context
    if not isinstance(axes, mlir.ShardingContext):
        return context
    numbered = mlir.ShardingContext(axes.num_devices, tuple(range(axes.num_devices)))  # type: ignore
    return context.replace(module_context=context.module_context.replace(axis_context=numbered))


def tiled_sharding(devices: np.ndarray) -> GSPMDSharding:
    """From devices' numbers, with an axis for each of an array's, and a last one for its copies."""
    *tiles, copies = devices.shape
    proto: Any = get_op_sharding_from_serialized_proto(b"")
    if copies < devices.size:
        proto.type, proto.replicate_on_last_tile_dim = proto.Type.OTHER, copies > 1
        proto.tile_assignment_dimensions = tiles + [copies] * (copies > 1)
        proto.tile_assignment_devices = devices.ravel().tolist()
    return GSPMDSharding(tuple(range(devices.size)), proto)  # type: ignore


def holds_numpy_array(x: Any) -> bool:
    """`vmap` holds a NumPy argument as it is."""
    return isinstance(x, jax.core.Tracer) and type(getattr(x, "val", None)) is np.ndarray


def is_wrapped_function(value: Any) -> bool:
    """Whether a parameter is the form in which JAX holds a derivative rule."""
    return hasattr(value, "call_wrapped")


class CheckedPrimitive(core.Primitive):
    """A primitive that stands for other steps, which `checkify` checks in its place.

    `checkify` has no public table of rules. But it checks any parameter named `call_jaxpr`, and
    binds the primitive again with the checked function, whose first results are the errors.
    """

    multiple_results = True

    def is_high(self, *avals: Any, **params: Any) -> bool:
        """The steps are only for `checkify`, so JAX's new custom derivatives may stay in them."""
        return False

    def bind_checked(self, steps: core.ClosedJaxpr, /, *operands: Any, **params: Any) -> Any:
        """`steps` has the primitive's operands and results. The rules ignore the new parameters."""
        arity = len(steps.in_avals), len(steps.out_avals)
        return self.bind(*operands, **params, call_jaxpr=steps, arity=arity)

    def bind(self, *args: Any, subfuns: Sequence[Any] = (), **params: Any) -> Any:
        if not subfuns:
            return super().bind(*args, **params)
        # The values are still the primitive's, so the compiler drops all that no check reads.
        taken, given = params.pop("arity")
        # The `jit` holds the checks' constants, on which the rule for a checkpoint would fail.
        checked = jax.jit(subfuns[0].call_wrapped)(*map(jax.lax.stop_gradient, args))
        return [*checked[: len(checked) - given], *super().bind(*args[-taken:], **params)]


def current_trace() -> Any:
    with core.take_current_trace() as trace:
        return trace


def _outwards(trace: Any) -> Iterator[Any]:
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def open_traces() -> Iterator[Any]:
    """The transformations that are running, innermost first, up to the nearest `jit`."""
    return itertools.takewhile(lambda t: not hasattr(t, "frame"), _outwards(current_trace()))


def is_known_in(trace: Any) -> Callable[[Any], bool]:
    """Returns a test for the values that are concrete, or of `trace` or a trace around it."""
    traces = set(_outwards(trace))
    return lambda x: not isinstance(x, jax.core.Tracer) or x._trace in traces


def is_traced_by(trace: Any, x: Any) -> bool:
    """Whether `x` is a value of `trace` itself, as a differentiated argument is of `jax.grad`'s."""
    return isinstance(x, jax.core.Tracer) and x._trace is trace


def is_pure(primitive: core.Primitive, operands: Sequence[Any], params: Mapping[str, Any]) -> bool:
    """Whether it has no effect. JAX counts the use of a mesh's axis as one, and this does not."""
    _, effects = primitive.abstract_eval(*map(jax.typeof, operands), **params)
    return all(type(effect).__name__ == "NamedAxisEffect" for effect in effects)


def traced_so_far(arrays: Sequence[Any]) -> Iterator[tuple[list[int], core.ClosedJaxpr]]:
    """For each `jit` that traces some of `arrays`, their positions and a jaxpr of them."""
    by_trace: dict[Any, list[int]] = {}
    for position, x in enumerate(arrays):
        if isinstance(x, jax.core.Tracer) and hasattr(x._trace, "frame"):
            by_trace.setdefault(x._trace, []).append(position)
    for trace, positions in by_trace.items():
        tracers = [arrays[position] for position in positions]
        names = trace.frame.debug_info.with_unknown_names()
        jaxpr, consts = trace.to_jaxpr(tracers, names, source_info_util.current())
        yield positions, core.ClosedJaxpr(jaxpr, consts)


def is_vmap(trace: Any) -> bool:
    return type(trace).__name__ == "BatchTrace"


def mapped_examples() -> int:
    """The product of the sizes of the `vmap`s that are running, around a `jit` or a loop too."""
    sizes = (trace.axis_data.size for trace in _outwards(current_trace()) if is_vmap(trace))
    return math.prod(size for size in sizes if isinstance(size, int))


def mesh_axis_of(axis: Any) -> Any:
    """The `spmd_axis_name` of the `vmap` whose axis a batching rule is given."""
    return axis.spmd_name


def checkpoint(fn: Callable[..., Any], *, prevent_cse: bool) -> Callable[..., Any]:
    """`jax.checkpoint` for use in a derivative rule, where that of `jax_remat3` cannot be."""
    classic = jax.checkpoint(fn, prevent_cse=prevent_cse)

    def call(*args: Any) -> Any:
        if not jax.config.jax_remat3:
            return classic(*args)
        params = {"prevent_cse": prevent_cse, "differentiated": False, "policy": None}
        return bind_checkpoint(lambda: fn(*args), **params)

    return call


def define_vjp(call: Any, forward: Callable, backward: Callable, *, has_refs: bool = False) -> None:
    """Gives `call` its rules, with symbolic zeros if JAX can. If not, every float is perturbed.

    It cannot where a forward rule saves a ref, nor under `jax_custom_vjp3` before JAX 0.12.
    """
    if not has_refs and (jax.__version_info__ >= (0, 12) or not jax.config.jax_custom_vjp3):
        call.defvjp(forward, backward, symbolic_zeros=True)
        return

    def marked(x: Any) -> CustomVJPPrimal:
        is_float = jax.dtypes.issubdtype(jax.typeof(x).dtype, np.inexact)
        return CustomVJPPrimal(x, is_float and not isinstance(x, jax.Ref))

    call.defvjp(lambda *primals: forward(*map(marked, primals)), backward)


def bind_checkpoint(fn: Callable[[], Any], **params: Any) -> Any:
    """`fn()` under the classic primitive, whose operands are what it closes over."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)()
    jaxpr = traced.jaxpr.replace(constvars=[], invars=list(traced.jaxpr.constvars))
    results = primitives.remat_p.bind(*traced.consts, jaxpr=jaxpr, **params)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


@dataclasses.dataclass(frozen=True)
class _RuleCall:
    """A function with a derivative rule under `jax_custom_jvp3` or `jax_custom_vjp3`.

    It has the name of the classic primitive, and binds the new one.
    """

    name: str
    primitive: core.Primitive
    call: Any
    multiple_results = True

    def get_bind_params(self, _: Mapping[str, Any]) -> dict[str, Any]:
        return {"_prim": self.call}

    def bind(self, *operands: Any, **params: Any) -> Any:
        return self.primitive.bind(*operands, **params)


_RULE_CALLS = {"CustomJVPTraced": "custom_jvp_call", "CustomVJPTraced": "custom_vjp_call"}


def in_classic_form(eqn: core.JaxprEqn) -> tuple[Any, Mapping[str, Any]]:
    """The primitive and parameters of `eqn`, with JAX's coming defaults spelt as today's.

    Under those, a checkpoint or a custom derivative is an object in a parameter of one primitive.
    """
    call: Any = eqn.params.get("_prim")
    kind = type(call).__name__
    if kind == "RematTraced":
        return primitives.remat_p, {
            "jaxpr": split_consts(call.jaxpr)[0],
            "prevent_cse": getattr(call, "prevent_cse", True),
            "differentiated": False,
            "policy": call.policy,
        }
    if kind == "CheckpointName":
        return primitives.name_p, {"name": call.name}
    if kind in _RULE_CALLS and len((body := call.traced.jaxpr).in_avals) == len(eqn.invars):
        return _RuleCall(_RULE_CALLS[kind], eqn.primitive, call), {"call_jaxpr": body}
    return eqn.primitive, eqn.params
