"""Judging one program."""

import contextlib
import itertools
import warnings
from collections import Counter

import jax
import numpy as np
import pytest

import mpjax
from mpjax._formats import tiles
from mpjax._ops import thresholds
from mpjax._ops.matmul import lowering
from tests import cuda_lowering
from tests.attention import kernel
from tests.frozen.reference import decoded, is_frozen
from tests.random_programs import containers, effects, reference, subject
from tests.random_programs.drawing import WIDTH
from tests.random_programs.entries import is_cache
from tests.random_programs.programs import generate

# An error may be this many times the root mean square of those of the rounded references.
SPREADS = 6
# A few runs clear most programs. Only many can convict one, as errors near a kink have long tails.
RUNS = (3, 8, 32, 256)


@contextlib.contextmanager
def small_thresholds(blocks, shapes):
    blocking, chunk = thresholds.Blocking(1, 4, blocks, shapes), thresholds.Chunk(1, 6)
    lowered = {
        "RECOMPUTED_ELEMENTS": 128,
        "INT8_ELEMENTS": 128,
        "LAYER_CHUNK": thresholds.LayerChunk(1, 0),
        "TABLE_ELEMENTS": 1024,
        **dict.fromkeys(["BOUNDED_FEATURES", "BOUNDED_CHANNELS"], WIDTH if blocks % 2 else 2**20),
        "OPENED_ELEMENTS": 1024,
        "ATTENTION_LENGTH": 8,
        "PICKED_LOGITS": 1024,
        "CHUNKED_LOGITS": 1024,
        "CHUNKED_CLASSES": 128,
        "TILE_ROWS": 1,
        "CPU_TILE_ROWS": 1,
        "TILE_LAUNCH_BYTES": 0,
        "TILE_ROUND_BYTES": 2**13,
        "CPU_BLOCKING": blocking,
        "BLOCKING": dict.fromkeys(thresholds.BLOCKING, blocking),
        "CPU_CHUNK": chunk,
        "CHUNKS": dict.fromkeys(thresholds.CHUNKS, chunk),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in lowered.items():
            patch.setattr(thresholds, name, value)
        patch.setattr(tiles, "BLOCK", WIDTH)  # Narrower matrices are not frozen.
        yield


@contextlib.contextmanager
def split_as_on_a_gpu():
    """JAX 0.10 would fold a transpose into a GPU's bf16 dot, and then have no CPU kernel for it."""
    native, hold = lowering._native, jax.lax.optimization_barrier

    def apart(spec, *operands, platform):
        return hold(native(spec, *hold(operands), platform=platform))

    with cuda_lowering.gpu_matmuls(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(lowering, "_native", apart)
        yield


def faults(program):
    """What is wrong with mpjax's answer, as a line for each leaf."""
    policy = mpjax.get_policy(program.policy)
    x, state, inputs = program.x, program.arrays("state"), program.arrays("inputs")
    calls = 2 if jax.tree.leaves(state) else 1

    def run(step, weights, state, **kwargs):
        results = []
        for _ in range(calls):
            results.append(step(weights, x, state, inputs, **kwargs))
            state = results[-1]["state"]
        leaves = jax.tree.leaves_with_path(results)
        return {"call " + jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in leaves}

    everywhere = containers.whole_on_each_device(program.containers)
    is_f64 = policy.compute_dtype == np.float64
    with small_thresholds(*program.blocks), jax.enable_x64(is_f64), warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".* matmuls are emulated")
        warnings.filterwarnings(
            "ignore", category=DeprecationWarning, module="flax|optax|equinox|haiku"
        )
        with effects.logging(everywhere) as log:
            step, stored, first_state = subject.under_mpjax(program)
            with (
                kernel.on_the_cpu() if program.takes_cudnn else contextlib.nullcontext(),
                split_as_on_a_gpu() if program.splits_layers else contextlib.nullcontext(),
            ):
                actual = run(step, stored, first_state)
            if found := list(_of_respelling(program, step, (stored, x, first_state, inputs))):
                return found
    weights = decoded(stored)
    if program.policy == "f32/f32" or effects.LOGGED & program.containers:
        with effects.logging(everywhere) as plain_log, jax.enable_x64(is_f64):
            plain = run(subject.without_mpjax(program), program.arrays("weights"), state)
        if found := effects.faults(log, plain_log):
            return found
    if program.policy == "f32/f32":
        changed = [k for k in plain if not np.array_equal(actual[k], plain[k], equal_nan=True)]
        if changed:
            return [f"{name}: f32/f32 changed a bit" for name in changed]

    if is_f64:  # In f32, a steep step would make the reference the one that errs.
        weights, x, state, inputs = jax.tree.map(_in_f64, (weights, x, state, inputs))
    step = reference.traced(program, weights, x, state, inputs)
    expected = run(step, weights, state, round=lambda _, x: x)
    for path, leaf in jax.tree.leaves_with_path(stored, is_leaf=is_frozen):
        for call in range(calls if is_frozen(leaf) else 0):  # It has no gradient.
            expected.pop(f"call [{call}]['derivatives'][0]{jax.tree_util.keystr(path)}", None)
    if found := list(_of_finiteness(actual, expected)):
        return found
    formats, rng = reference.roundings(program), np.random.default_rng(program.seed)
    rounded = (
        run(step, weights, state, round=lambda place, x: formats[place](x, rng))
        for _ in itertools.count()
    )
    samples = []
    for count in RUNS:
        samples += itertools.islice(rounded, count - len(samples))
        if not (found := list(_of_size(policy, actual, expected, samples))):
            break
    return found


def _of_respelling(program, step, args):
    """The same arithmetic in other words must have the same narrow matmuls."""
    other = generate(program.seed, spelling=1)
    if str(other) != str(program):
        steps = step, subject.under_mpjax(other)[0]
        traces = (each.trace(*args).jaxpr.jaxpr for each in steps)
        # What a budget recomputes goes by bytes, which a spelling may change.
        ours, theirs = (Counter(_narrow_matmuls(x, "budget" in program.policy)) for x in traces)
        if ours != theirs:
            yield f"its next spelling narrows {theirs - ours}, and not {ours - theirs}"


def _narrow_matmuls(jaxpr, skips_recomputed):
    for eqn in jaxpr.eqns:
        if skips_recomputed and "rematted_computation" in str(eqn.source_info.name_stack):
            continue
        is_default = eqn.primitive.name == "dot_general" and eqn.params["precision"] is None
        if eqn.primitive.name == "mpjax_matmul" or (
            is_default and eqn.invars[0].aval.dtype.itemsize < 4
        ):
            yield tuple(sorted(var.aval.size for var in (*eqn.invars, *eqn.outvars)))
        bodies = jax.extend.core.jaxprs_in_params(eqn.params)
        if eqn.primitive.name == "mpjax_delayed":  # It holds its steps as a function.
            bodies = [jax.make_jaxpr(eqn.params["call"])(*(x.aval for x in eqn.invars)).jaxpr]
        for inner in bodies:
            yield from _narrow_matmuls(inner, skips_recomputed)


def _in_f64(x):
    return np.asarray(x, np.float64) if x.dtype == np.float32 else x


def _of_finiteness(actual, expected):
    for name, wanted in expected.items():
        is_finite, should_be = np.isfinite(actual[name].astype(np.float64)), np.isfinite(wanted)
        if not np.array_equal(is_finite, should_be):
            yield (
                f"{name}: {(should_be & ~is_finite).sum()} of {wanted.size} values should be "
                f"finite and are not, and {(is_finite & ~should_be).sum()} the other way round"
            )


def _norms(x):
    """Of each row and each column, or else of each element."""
    x = np.where(np.isfinite(x), x, 0).astype(np.float64)
    if x.ndim < 2:
        return abs(x).ravel()
    return np.concatenate([np.linalg.norm(x, axis=axis).ravel() for axis in (-1, -2)])


def _of_size(policy, actual, expected, samples):
    for name, wanted in expected.items():
        with np.errstate(invalid="ignore"):
            errors = _norms(actual[name].astype(np.float64) - wanted)
            spread = np.sqrt(np.mean([_norms(each[name] - wanted) ** 2 for each in samples], 0))
        sizes = _norms(wanted)
        budget = SPREADS * spread + _own_rounding(policy, name, actual[name]) * sizes
        budget += 1e-6 * sizes.max() + 1e-7
        if actual[name].dtype == np.float16:  # As `jax.grad` gives for a weight stored in f16.
            budget += _norms(np.full(wanted.shape, 2.0**-24))
        if (errors > budget).any():
            worst = np.argmax(errors / budget)
            yield (
                f"{name}: {(errors > budget).sum()} of {errors.size} rows and columns are off. One "
                f"of norm {sizes[worst]:.3g} by {errors[worst]:.3g}, over {budget[worst]:.3g}"
            )


def _own_rounding(policy, name, leaf):
    """A leaf may be as coarse as its dtype, unless it is state that accumulates."""
    if "'state'" in name and not is_cache(name):
        return 0
    is_narrowed = "derivatives" in name and "grads" in policy.options
    return 2.0**-8 if is_narrowed else float(jax.numpy.finfo(leaf.dtype).eps)
