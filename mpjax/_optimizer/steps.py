"""The `init` and `update` of `optimizer`."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from mpjax._optimizer import guard, moments, noise
from mpjax._optimizer.dtype_watch import APPLY_WITH_OPTAX, WideningWatch
from mpjax._optimizer.grid import is_16_bit
from mpjax._optimizer.leafwise import take_or_skip
from mpjax._optimizer.scale import MOVE_IT, Scaling, check_scale, init_scale, is_trusted, next_scale
from mpjax._optimizer.sharding import StateSharding, visible_sharding
from mpjax._optimizer.state import (
    ABSENT,
    Blocks,
    OptimizerState,
    Tree,
    is_absent,
    is_ours,
    structure_of,
)
from mpjax._optimizer.trainable import Trainable
from mpjax._optimizer.verdict import Judged, judged_update, with_factors
from mpjax._optimizer.weights import (
    exact_weight,
    guessed_compensation,
    round_step,
    saturates,
    sparing_infinite,
    widen,
)
from mpjax._policy import PrecisionPolicy
from mpjax._policy.leaves import is_concrete, nodes_in

# These take their step size from how far the weights have moved. Nearest rounding drops their tiny
# first steps, and Mechanic divides the noise of stochastic rounding by a tiny scale.
_MISLED_BY = {
    "MechanicState": ("nearest", "stochastic"),
    "DoGState": ("nearest",),
    "DoWGState": ("nearest",),
    "ProdigyState": ("nearest",),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Steps:
    """The checked options of one `optimizer`."""

    inner: optax.GradientTransformationExtraArgs
    policy: PrecisionPolicy
    scaling: Scaling
    rounding: str
    moment_kind: str | None
    trainable: Trainable
    seed: int
    axis_name: Hashable
    watch: WideningWatch = dataclasses.field(default_factory=WideningWatch)

    def init(self, params: Tree) -> OptimizerState:
        self.policy.check_usable()
        weights = _only(self.trainable.flags(params), params)
        self.watch.at_init(weights)
        leaves = jax.tree.leaves(weights)
        placement = StateSharding(weights)
        # Run op by op, it would hold all the wide moments, and leave the scalars on one device.
        needs_jit = self.moment_kind is not None or any(map(visible_sharding, leaves))
        if not (needs_jit and leaves and all(map(is_concrete, leaves))):
            return self._init(weights, placement)
        build = jax.jit(lambda weights: self._init(weights, placement), keep_unused=True)
        shardings = placement.shardings(build.eval_shape(weights))
        return jax.jit(build, out_shardings=shardings, keep_unused=True)(weights)

    def _init(self, weights: Tree, placement: StateSharding) -> OptimizerState:
        compensation = self._first_compensation(weights)
        inner_state = self.inner.init(jax.tree.map(self._exact, weights, compensation))
        if nodes_in(inner_state, is_ours):
            raise ValueError(
                "mpjax.optimizer already scales the loss, so the transformation inside it must not "
                "hold mpjax.loss_scaling or another mpjax.optimizer. Remove the inner one."
            )
        inner_state = guard.cast_like(inner_state, inner_state)
        if _has_16_bit(weights):
            _refuse_misled(inner_state, self.rounding)
        step = jnp.zeros((), jnp.uint32)
        if self.moment_kind is not None:
            layout = moments.plan(inner_state, self.moment_kind, placement.shard_shape)
            self._warn_if_nothing_is_narrow(layout, weights)
            inner_state = moments.narrow(inner_state, layout, noise.step_key(self.seed, step))
        # optax.tree_map_params probes `init` with a tree that has no leaves.
        is_probe = not jax.tree.leaves(weights) and self._compensation_dtype(
            self.policy.param_dtype
        )
        return OptimizerState(
            scaling=init_scale(self.scaling, self.policy),
            rounding_step=step,
            saturated=jnp.zeros((), bool),
            residual=compensation if jax.tree.leaves(compensation) or is_probe else None,
            inner_state=inner_state,
        )

    def _warn_if_nothing_is_narrow(self, layout: Tree, weights: Tree) -> None:
        planned = (isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(layout))
        if jax.tree.leaves(weights) and not any(planned):
            warnings.warn(
                f"state={self.moment_kind!r} saves nothing on this optimizer's state: it holds no "
                f"known moment of {moments.SMALLEST_NARROWED} values or more that is wider.",
                stacklevel=2,
            )

    def _compensation_dtype(self, weight_dtype: Any) -> Any:
        if self.rounding != "compensated" or not is_16_bit(weight_dtype):
            return None
        return jnp.int8 if self.moment_kind == "int8" else jnp.int16

    def _first_compensation(self, weights: Tree) -> Tree:
        key, numbers = noise.step_key(self.seed, jnp.uint32(2**32 - 1)), itertools.count()

        def first(weight: Any) -> Any:
            if (dtype := self._compensation_dtype(jnp.result_type(weight))) is None:
                return ABSENT
            return guessed_compensation(weight, noise.fork(key, next(numbers)), dtype)

        return jax.tree.map(first, weights)

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, OptimizerState]:
        self._check_call(state, params)
        flags = self.trainable.flags(params)
        weights = _only(flags, params)
        compensation = self._checked_compensation(state.residual, weights)
        self.watch.at_update(weights)
        grads = updates if all(flags) else _only(flags, updates, params)

        unscaled, scaling = state._replace(scaling=None), state.scaling
        axes = guard.agreeing_axes(self.axis_name)
        may_go = is_trusted(scaling, axes)
        # A function among these, such as SAM's, may change NNX objects, which a trace forbids.
        may_trace = isinstance(may_go, jax.core.Tracer) and not any(
            map(callable, extra_args.values())
        )

        def step() -> tuple[Any, tuple[Tree, OptimizerState]]:
            judged, new = self._step(grads, unscaled, weights, compensation, extra_args, may_trace)
            finite = ~guard.any_anywhere(judged.faults, scaling.loss_scale, axes)
            return (finite, judged.factors), (judged.steps, new)

        (finite, factors), (steps, new) = take_or_skip(
            step,
            unscaled,
            lambda verdict: verdict[0] & may_go,
            may_trace=may_trace,
            in_turn=bool(self.scaling or self.moment_kind or _has_16_bit(weights)),
            moment_kind=self.moment_kind,
        )
        taken = finite & may_go
        steps = with_factors(steps, factors, taken, scaling.loss_scale)
        scaling = next_scale(scaling, self.scaling, finite, taken, axes)
        pairs = zip(
            jax.tree.leaves(weights), structure_of(weights).flatten_up_to(steps), strict=True
        )
        at_limit = (saturates(w, u) for w, u in pairs if jnp.result_type(w) == jnp.float16)
        saturated = guard.any_anywhere(at_limit, state.saturated, axes)
        steps = jax.tree.map(
            lambda param, step: guard.no_update(param) if is_absent(step) else step, params, steps
        )
        return steps, new._replace(scaling=scaling, saturated=saturated)

    def _step(
        self,
        grads: Tree,
        state: OptimizerState,
        weights: Tree,
        compensation: Tree,
        extra_args: Any,
        may_trace: bool,
    ) -> tuple[Judged, OptimizerState]:
        exact = jax.tree.map(self._exact, weights, compensation)
        judged = judged_update(
            functools.partial(self._inner_update, extra_args),
            widen(grads, self.policy.compute_dtype),
            self._wide_inner_state(state.inner_state, exact),
            exact,
            may_trace=may_trace,
            is_scaled=self.scaling is not None,
        )
        inner_state, key = judged.state, noise.step_key(self.seed, state.rounding_step)
        if self.moment_kind is not None:
            inner_state = moments.narrow(inner_state, state.inner_state, noise.fork(key, 0))
        judged, compensation = self._round(weights, compensation, exact, judged, noise.fork(key, 1))
        new = state._replace(
            rounding_step=state.rounding_step + jnp.uint32(1),
            residual=None if state.residual is None else compensation,
            inner_state=inner_state,
        )
        return judged, guard.cast_like(new, state)

    def _inner_update(self, extra_args: Any, grads: Tree, state: Tree, exact: Tree) -> Any:
        steps, new = self.inner.update(grads, state, exact, **extra_args)
        jax.tree.map_with_path(_refuse_truncation, new, state)
        return steps, new

    def _check_call(self, state: Any, params: Tree) -> None:
        if not isinstance(state, OptimizerState):
            raise TypeError(
                f"mpjax.optimizer was given a {type(state).__name__} as its state. Pass what its "
                "own init returned, and restore a checkpoint with that as the template. For a "
                "plain optax run's state, use mpjax.convert(params, policy, tx, opt_state)."
            )
        if params is None:
            raise ValueError(
                "mpjax.optimizer needs the parameters, to read their dtypes and round their "
                "updates. Write tx.update(grads, opt_state, params)."
            )
        self.policy.check_usable()
        check_scale(state.scaling, self.scaling, self.policy)
        has_blocks = nodes_in(state.inner_state, lambda node: isinstance(node, Blocks))
        if has_blocks and self.moment_kind != "int8":
            raise ValueError(
                f"This state has int8 moments, and the optimizer has state={self.moment_kind!r}. "
                + MOVE_IT
            )

    def _checked_compensation(self, compensation: Tree, weights: Tree) -> Tree:
        """`compensation` shaped like the weights, if it is what `init` would make for them."""

        def check(path: Any, weight: Any, kept: Any) -> Any:
            wanted = self._compensation_dtype(jnp.result_type(weight))
            held = getattr(kept, "dtype", None)
            if str(held) != str(wanted and jnp.dtype(wanted)):
                is_widened = held is not None and not is_16_bit(jnp.result_type(weight))
                raise ValueError(
                    f"The state does not suit the {jnp.result_type(weight)} parameter "
                    f"{jax.tree_util.keystr(path)}: it was made for another dtype, or with other "
                    f"rounding= or state= options. {MOVE_IT}"
                    + (f" {APPLY_WITH_OPTAX}" if is_widened else "")
                )
            return kept

        if compensation is None:
            compensation = jax.tree.map(lambda _: ABSENT, weights)
        return jax.tree.map_with_path(check, weights, compensation)

    def _exact(self, weight: Any, compensation: Any) -> jax.Array:
        if is_absent(compensation):
            return widen(weight, self.policy.compute_dtype)
        return exact_weight(weight, compensation, self.policy.wide_dtype(weight.dtype))

    def _wide_inner_state(self, stored: Tree, exact: Tree) -> Tree:
        if self.moment_kind is None and not _count_bf16(stored):
            return stored
        originals = jax.tree.leaves(jax.eval_shape(self.inner.init, exact))
        if self.moment_kind is None:
            # They would be rounded to nearest from here on, and a second moment would stall.
            if _count_bf16(stored) > _count_bf16(originals):
                raise ValueError(
                    "This state has bf16 moments, and the optimizer has state=None. " + MOVE_IT
                )
            return stored
        decoded = moments.decode(stored)
        return guard.cast_like(decoded, structure_of(decoded).unflatten(originals))

    def _round(
        self, weights: Tree, compensation: Tree, exact: Tree, judged: Judged, key: jax.Array
    ) -> tuple[Judged, Tree]:
        """The updates to emit, and the new compensation."""
        leaves, structure = jax.tree.leaves(weights), structure_of(weights)
        kept, values, emitted = map(structure.flatten_up_to, (compensation, exact, judged.steps))
        factors, given = [], iter(judged.factors)
        for index, (weight, step) in enumerate(zip(leaves, emitted, strict=True)):
            if step is None:
                continue
            factor = next(given)
            if is_16_bit(jnp.result_type(weight)):
                step, factor = step if factor is None else factor * step, None
                target = values[index] + step.astype(values[index].dtype)
                step, kept[index] = round_step(
                    weight, kept[index], target, noise.fork(key, index), self.rounding
                )
            emitted[index] = sparing_infinite(weight, step)
            factors.append(factor)
        judged = judged._replace(steps=structure.unflatten(emitted), factors=factors)
        return judged, structure.unflatten(kept)


def _refuse_misled(inner_state: Tree, rounding: str) -> None:
    def is_misled(node: object) -> bool:
        return moments.is_optax_state(node) and rounding in _MISLED_BY.get(type(node).__name__, ())

    for state in nodes_in(inner_state, is_misled):
        raise ValueError(
            f"{type(state).__name__.removesuffix('State')} takes its step size from how far the "
            f"weights have moved, which rounding={rounding} falsifies, so training would stall or "
            "diverge. Leave rounding at its default, compensated."
        )


def _has_16_bit(weights: Tree) -> bool:
    return any(is_16_bit(jnp.result_type(leaf)) for leaf in jax.tree.leaves(weights))


def _count_bf16(tree: Tree) -> int:
    return sum(getattr(leaf, "dtype", None) == jnp.bfloat16 for leaf in jax.tree.leaves(tree))


def _refuse_truncation(path: Any, new: Any, old: Any) -> None:
    if guard.is_inexact(new) and not guard.is_inexact(old):
        raise TypeError(
            f"The inner optimizer's state{jax.tree_util.keystr(path)} is {jnp.result_type(old)}, "
            f"and its update makes it {jnp.result_type(new)}. mpjax.optimizer keeps the state's "
            "dtypes, which would drop the fraction. Start it as a float: 0.0 and not 0."
        )


def _only(flags: list[bool], tree: Tree, like: Tree = None) -> Tree:
    """`tree`, which is shaped like the parameters `like`, without its frozen leaves."""
    structure = structure_of(tree if like is None else like)
    leaves = zip(flags, structure.flatten_up_to(tree), strict=True)
    return structure.unflatten(leaf if trains else ABSENT for trains, leaf in leaves)
